"""The folder between a worker and the store: whatever was answered for reaches the quarantine."""

import dataclasses
import errno
import io
import os
import random
import threading

import pytest

from accfilter.common.errors import AccfilterError
from accfilter.config.settings import Settings
from accfilter.state.store import connect, quarantine_spool
from accfilter.state.store.quarantine_spool import FOLDER, QuarantineSpool, move_into
from testbed.format_1 import record


@pytest.fixture
def spool(tmp_path, monkeypatch):
    """Its file stays open until `close`, however slow the machine is."""
    monkeypatch.setattr(quarantine_spool, "_OPEN_SECONDS", 60)
    yield (spool := QuarantineSpool(tmp_path))
    spool.close()


@pytest.fixture
def store(tmp_path):
    with connect(Settings(state_dir=tmp_path)) as store:
        yield store


def keep(spool, name, content):
    return spool.keep(record() | {"id": name}, io.BytesIO(content), 1 << 30)


def moved(store, folder):
    list(move_into(store, folder, patience=0))
    return {row.key: store.quarantine.content(row.key) for row in store.quarantine.rows()}


def one_file(spool, folder, copies):
    for name, content in copies.items():
        keep(spool, name, content).result()
    spool.close()
    [path] = (folder / FOLDER).iterdir()
    return path


def test_a_file_is_left_alone_while_copies_are_added_to_it(spool, store, tmp_path):
    keep(spool, "a", b"One\n").result()
    assert moved(store, tmp_path) == {}
    path = one_file(spool, tmp_path, {"b": b"", "c": b"[1, {}]\n\0"})
    assert moved(store, tmp_path) == {"a": b"One\n", "b": b"", "c": b"[1, {}]\n\0"}
    assert not path.exists()


def test_no_copy_is_lost_between_workers_and_a_reader(store, tmp_path, monkeypatch):
    monkeypatch.setattr(quarantine_spool, "_OPEN_SECONDS", 0.001)
    dice, spools = random.Random(0), [QuarantineSpool(tmp_path) for _ in range(3)]
    copies = {str(number): dice.randbytes(dice.choice((9, 90_000))) for number in range(300)}

    def write(spool, names):
        for start in range(0, len(names), 3):
            for done in [keep(spool, name, copies[name]) for name in names[start : start + 3]]:
                done.result()
        spool.close()

    threads = [
        threading.Thread(target=write, args=(spool, list(copies)[number::3]))
        for number, spool in enumerate(spools)
    ]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        list(move_into(store, tmp_path, patience=0))
    assert moved(store, tmp_path) == copies


@pytest.mark.parametrize("missing", [1, 3, 10])
def test_a_copy_that_a_crash_cut_short_is_left_out(missing, spool, store, tmp_path):
    path = one_file(spool, tmp_path, {"a": b"One", "b": b"Two"})
    path.write_bytes(path.read_bytes()[:-missing])
    assert moved(store, tmp_path) == {"a": b"One"}


def test_a_damaged_file_gives_up_what_is_sound_and_is_set_aside(spool, store, tmp_path):
    path = one_file(spool, tmp_path, {"a": b"One", "b": b"Two"})
    path.write_bytes(path.read_bytes().replace(b"One[", b"One?"))
    with pytest.raises(AccfilterError, match=r"\.bad is damaged"):
        moved(store, tmp_path)
    assert moved(store, tmp_path) == {"a": b"One"}
    assert path.with_suffix(".bad").read_bytes().endswith(b"Two")


def test_a_write_that_fails_harms_no_other_copy(spool, store, tmp_path, monkeypatch):
    real_write = os.write

    def fill_the_disk(file, data):
        real_write(file, data)
        if b"Two" in bytes(data):
            raise OSError(errno.ENOSPC, "No space left on device")
        return len(data)

    monkeypatch.setattr(os, "write", fill_the_disk)
    keep(spool, "a", b"One").result()
    assert keep(spool, "b", b"Two").exception().errno == errno.ENOSPC
    (closed := io.BytesIO()).close()  # As when Postfix has hung up meanwhile.
    assert spool.keep(record(), closed, 1 << 30).exception()
    keep(spool, "c", b"Three").result()
    spool.close()
    assert moved(store, tmp_path) == {"a": b"One", "c": b"Three"}


@pytest.mark.parametrize(("owner", "name"), [(threading.Thread, "start"), (os, "write")])
def test_after_a_lack_of_threads_or_memory_copies_are_kept_again(owner, name, spool, monkeypatch):
    def fail(*_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, fail)
        with pytest.raises(MemoryError):
            keep(spool, "a", b"One").result(5)
    assert keep(spool, "b", b"Two").result(5) is None


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_a_file_that_is_taken_twice_undoes_no_release(kind, spool, tmp_path, request):
    url = request.getfixturevalue("redis").url if kind == "redis" else None
    path = one_file(spool, tmp_path, {"a": b"One"})
    saved = path.read_bytes()
    with connect(Settings(state_dir=tmp_path, store={"url": url})) as store:
        moved(store, tmp_path)
        kept = store.quarantine.get("a")
        store.quarantine.update(kept, dataclasses.replace(kept, state="released"))
        path.write_bytes(saved)
        assert moved(store, tmp_path) == {"a": b"One"}
        assert store.quarantine.get("a").state == "released"
