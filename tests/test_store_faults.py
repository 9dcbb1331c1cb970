"""Damage, a wrong clock and a forgetful Redis cost no more than they must, and are named."""

import io
import time
from types import SimpleNamespace

import pytest
from redis import Redis as Client

from accfilter.config.loading import validated
from accfilter.daemon import store_writer
from accfilter.state.memory import buckets
from accfilter.state.store import connect, expiry, open_store
from accfilter.state.store.contract import Entry
from accfilter.state.store.quarantine_spool import QuarantineSpool
from accfilter.state.store.query import Query
from testbed.clock import Clock
from testbed.daemon import run
from testbed.format_1 import SqliteWriter, record
from testbed.processes import wait_until
from testbed.talk import play
from tests.samples import HAM, STOLEN
from tests.stores import Site, flip_a_bit, listed

DAY = 86_400


@pytest.fixture(params=["sqlite", "redis"])
def host(request, tmp_path, model_path):
    url = request.getfixturevalue("redis").url if request.param == "redis" else None
    return Site(tmp_path / "site", model_path, url)


def test_a_damaged_record_costs_that_record_and_is_named(host, tmp_path, model_path):
    bad_content, bad_json, bad_name, bad_text, whole = host.refuse(5)
    host.damage("quarantine", bad_content, "content", flip_a_bit)
    for table in ("quarantine", "history"):
        host.damage(table, bad_json, "record", lambda text: text.replace(b":", b";", 1))
        host.damage(table, bad_name, "record", lambda text: text.replace(b"sender", b"sendes"))
        host.damage(table, bad_text, "record", lambda text: text.replace(b"{", b"\xfb", 1))
    unreadable = bad_json, bad_name, bad_text

    for command in ("quarantine list", "history", "history example.net"):
        done = host.run(*command.split(), "--json")
        assert listed(done) == [bad_content, whole]
        assert all(name in done.stderr for name in unreadable)
    shown = host.run("quarantine", "show", bad_content, check=False)
    assert (shown.returncode, "damaged" in shown.stderr) == (1, True)
    doctor = host.run("doctor", check=False).stdout
    backup = host.run("backup", "-o", tmp_path / "b.zip").stderr
    for report in (doctor, backup):
        assert all(name in report for name in (bad_content, *unreadable))
        assert whole not in report

    other = Site(tmp_path / "other", model_path)
    place = "--config", other.config, "--state-dir", other.state_dir, "--store", "sqlite"
    run("restore", tmp_path / "b.zip", "--force", *place)
    assert other.held() == ([bad_content, whole], [whole])
    with host.store() as store:
        list(store.quarantine.purge(time.time() + 1, 0))
        assert store.quarantine.rows() == []


def test_a_damaged_correction_does_not_stop_retraining(tmp_path, model_path):
    host = Site(tmp_path / "site", model_path)
    host.run("learn", "--spam", input=STOLEN)
    host.run("learn", "--ham", input=HAM)
    [newest, _] = (label["id"] for label in host.json("corrections", "list"))
    host.damage("corrections", newest, "content", flip_a_bit)
    assert newest in host.run("corrections", "list").stderr
    assert newest in host.run("retrain", "--force").stderr


def test_a_damaged_entry_costs_its_bucket_nothing_else(redis, stack):
    client = stack.enter_context(Client.from_url(redis.url))
    store = stack.enter_context(open_store(validated({"store": {"url": redis.url}})))
    entry = Entry(5, b"key", "", "label", b"\1", 1.0, 2.0)
    store.memory.revise(5, lambda _: ([entry], b"summary"))
    client.sadd("accfilter:memory:5", b'["6b6x79", "", "label", "01", 1.0, 2.0]')
    assert store.memory.entries(5) == [entry]
    store.memory.revise(5, lambda entries: (entries, b"summary"))
    assert client.scard("accfilter:memory:5") == 1


def test_a_damaged_record_does_not_stop_a_migration(tmp_path, caplog):
    with SqliteWriter(tmp_path / "store.sqlite") as old:
        old.add([record(id="whole"), record(id="damaged")])
        old.db.execute("UPDATE verdicts SET record = substr(record, 2) WHERE id = 'damaged'")
        old.db.execute("UPDATE items SET facts = substr(facts, 2) WHERE shelf = 'quarantine'")
    with open_store(validated({"state_dir": tmp_path})) as store:
        assert "whole" in [found["id"] for found in store.history.search(Query())]
        assert len(store.labels.rows()) == 1
    assert [" damaged of history" in caplog.text, "of quarantine" in caplog.text] == [True, True]


def test_a_clock_that_is_far_ahead_deletes_nothing(host, tmp_path):
    ids, clock = host.refuse(3), Clock(tmp_path / "clock")
    host.run("learn", "--spam", input=HAM)
    clock.set_ahead(400 * DAY)
    for _ in range(2):  # By the second start, the newest record has the wrong date too.
        host.start(env=clock.env)
        try:
            assert play("milter", host.address("milter"), HAM).action == "tag"
        finally:
            host.stop()
    history, quarantine = host.held()
    assert (history[:3], quarantine, len(host.json("corrections", "list"))) == (ids, ids, 1)
    assert host.log().count("400 days ahead") == 2


def test_expiry_goes_by_the_time_that_passes_until_a_step_has_held_for_a_week(
    tmp_path, stack, monkeypatch
):
    store, warnings = stack.enter_context(open_store(validated({"state_dir": tmp_path}))), []
    start, passed, ahead = 2e9, 0, 0
    clocks = SimpleNamespace(time=lambda: start + passed + ahead, monotonic=lambda: passed)
    monkeypatch.setattr(expiry, "time", clocks)
    clock, days = expiry.ExpiryClock(tmp_path, warnings.append), []
    for passed, ahead in (  # noqa: B007 - The clocks read both.
        (0, 0),
        (1 * DAY, 400 * DAY),
        (2 * DAY, -400 * DAY),
        (3 * DAY, 0),
        (4 * DAY, 30 * DAY),
        (10 * DAY, 30 * DAY),
        (11 * DAY, 30 * DAY),
    ):
        days.append((clock.now(store) - start) / DAY)
    assert (days, len(warnings)) == ([0, 1, -398, 3, 4, 10, 41], 2)


def test_a_correction_under_a_wrong_clock_leaves_the_rest_of_the_memory(tmp_path, stack):
    memory = stack.enter_context(open_store(validated({"state_dir": tmp_path}))).memory
    old = Entry(5, b"sender", "", "label", b"\4", 0.0, 365.0 * DAY)
    new = Entry(5, b"others", "", "label", b"\4", 400.0 * DAY, 765.0 * DAY)
    for entry in (old, new):
        buckets.remember(memory, [entry], entry.time)
    assert set(memory.entries(5)) == {old, new}


def test_a_backup_names_a_message_whose_content_is_gone(redis, tmp_path, model_path):
    host = Site(tmp_path / "site", model_path, redis.url)
    [gone] = host.refuse(1)
    with Client.from_url(redis.url) as client:
        client.delete("accfilter:quarantine:contents")
    assert gone in host.run("backup", "-o", tmp_path / "b.zip").stderr


def test_a_redis_that_evicts_is_declined(redis, tmp_path, model_path):
    host = Site(tmp_path / "site", model_path, redis.url)
    with Client.from_url(redis.url) as client:
        client.config_set("maxmemory", "20mb", "maxmemory-policy", "allkeys-lru")
    with pytest.raises(RuntimeError, match="maxmemory-policy noeviction"), host:
        pass
    assert "maxmemory-policy noeviction" in host.run("doctor", check=False).stdout
    # A backup is the way to leave it, so that must still work.
    assert "evicts" in host.run("backup", "-o", tmp_path / "b.zip").stderr


def test_a_full_redis_can_still_be_purged(redis, tmp_path, model_path):
    host = Site(tmp_path / "site", model_path, redis.url)
    host.refuse(3)
    with Client.from_url(redis.url) as client, host.store() as store:
        client.config_set("maxmemory", 1)
        list(store.quarantine.purge(0, 0))
        assert store.quarantine.rows() == []


def test_a_copy_that_does_not_fit_holds_up_no_job(tmp_path, monkeypatch):
    def connect_to_full_store(settings):
        (store := connect(settings))._db.run("PRAGMA max_page_count = 200")
        return store

    spool, failures = QuarantineSpool(tmp_path), []
    spool.keep(record(), io.BytesIO(bytes(3_000_000)), 1 << 30).result()
    spool.close()
    monkeypatch.setattr(store_writer, "connect", connect_to_full_store)
    writer = store_writer.StoreWriter(validated({"state_dir": tmp_path}), id, failures.append)
    writer.start(id)
    try:
        assert "full" in wait_until(lambda: failures)[0]
        assert writer.submit(lambda store: "done").result(20) == "done"
    finally:
        writer.close()


def test_after_redis_goes_back_to_an_older_dump_the_daemon_knows_what_redis_knows(
    redis, tmp_path, model_path
):
    host = Site(tmp_path / "site", model_path, redis.url)
    lost, later, partner = (
        message.replace(b".example", f".{name}.example".encode())
        for message, name in ((HAM, "lost"), (HAM, "later"), (STOLEN, "partner"))
    )
    # Texts this short have no fingerprint, so each mark is about its own sender alone.
    lost, later = (message.partition(b"\n\n")[0] + b"\n\nHello\n" for message in (lost, later))

    def action(message):
        return play("milter", host.address("milter"), message, recipient="ann@example.net").action

    with host:
        host.run("learn", "--spam", input=lost.replace(b"lost", b"first"))
        with Client.from_url(redis.url) as client:
            client.save()
            client.incrby("accfilter:last-turn", 1000)  # As many more corrections would.
        host.run("learn", "--spam", input=lost)
        assert [action(lost), action(later), action(partner)] == ["tag", "accept", "reject"]
        redis.process.kill()
        redis.process.wait()
        redis.start()
        host.run("learn", "--spam", input=later)
        author = partner.partition(b"\nFrom: ")[2].partition(b"\n")[0]
        (tmp_path / "sent").write_bytes(b"From: ann@example.net\nTo: %b\n\nHello\n" % author)
        host.run("memory", "--sent", tmp_path / "sent")
        wait_until(
            lambda: [action(lost), action(later), action(partner)] == ["accept", "tag", "tag"], 10
        )
