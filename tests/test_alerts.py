"""The postmaster is told of each trouble once, by a command that needs no daemon."""

import os
import subprocess

import pytest

from accfilter.config.loading import validated
from accfilter.daemon.troubles import Trouble, Troubles
from accfilter.setup import alerts, systemd, timers
from accfilter.state.store import retraining
from testbed import ROOT
from testbed.daemon import Daemon
from testbed.processes import free_port
from testbed.talk import play
from tests.test_file_threats import PROGRAM


@pytest.fixture
def stopped(tmp_path, sink):
    console = {"postmasters": ["ann@example.net", "alee"]}
    return Daemon(tmp_path / "site", milter=True, reinject=sink.address, console=console)


def subjects(sink):
    return [" ".join(d.message.decode().split()) for d in sink.deliveries]


def age(daemon, hours):
    for stamp in (daemon.state_dir / "alerts").glob("*.mailed"):
        os.utime(stamp, (stamp.stat().st_mtime - hours * 3600,) * 2)


def test_a_dead_daemon_is_told_once_a_day_and_when_postfix_is_back(stopped, sink):
    sink.fault = lambda step, line: "451 later" if step == "RCPT" else None
    assert "451" in stopped.run("alerts", "--failed", "accfilter-backup", check=False).stderr
    sink.fault = lambda step, line: None
    stopped.run("alerts")
    stopped.run("alerts", "--failed", "backup")
    [text] = subjects(sink)
    assert "The daemon is down" in text
    assert "The job backup failed" in text
    assert sink.deliveries[0].recipients == ["ann@example.net"]
    age(stopped, 25)
    stopped.run("alerts")
    assert ["backup" in text for text in subjects(sink)] == [True, False]

    stopped.config.write_text("http_token: [hunter2")
    stopped.run("alerts", env={"STATE_DIRECTORY": str(stopped.state_dir)})
    assert "The config is not valid" in subjects(sink)[2]
    assert "hunter2" not in subjects(sink)[2]


def test_an_incident_is_told_once_across_restarts_and_calm_is_silent(serve, sink):
    clamd = f"127.0.0.1:{free_port()}"
    daemon = serve(milter=True, reinject=sink.address, antivirus=clamd, threats={"program": "off"})
    retraining.record(daemon.state_dir, retraining.Result.DECLINED)
    daemon.run("alerts", "--failed", "retrain")
    assert not sink.deliveries
    for _ in range(2):
        play("milter", daemon.address("milter"), PROGRAM)
        assert daemon.metric("incidents_total", kind="antivirus_failed")
        daemon.run("alerts")
        daemon.stop()
        daemon.start()
    assert ["ClamAV failed" in text for text in subjects(sink)] == [True]
    assert sink.deliveries[0].recipients == ["postmaster"]


def test_each_account_is_news_and_its_text_stays_text(tmp_path, sink):
    troubles, hostile = Troubles(), "x\r\nBcc: eve@evil.example\r\n.\r\n\x1b[2J\udcff" + "y" * 5000
    for login in ("ann", "ann", hostile):
        troubles.note("outbound_limit", login)
    troubles.note("protocol_error", "any client can cause this")
    assert len(troubles.latest) == 2
    found = [Trouble(*fields) for fields in troubles.latest.values()]
    alerts.mail_news(validated({"state_dir": tmp_path, "reinject": sink.address}), found, print)
    [delivery] = sink.deliveries
    header, _, body = delivery.message.partition(b"\r\n\r\n")
    assert b"evil" not in header
    assert b"    x\\r\\nBcc: eve@evil.example" in body
    assert b"\x1b" not in body
    assert max(map(len, body.splitlines())) < 200


def test_doctor_names_a_timer_that_is_off_and_a_job_that_failed(monkeypatch, tmp_path):
    def systemctl(test, unit):
        is_true = "backup" in unit if test == "is-failed" else "digest" not in unit
        return subprocess.CompletedProcess([], 0 if is_true else 1)

    monkeypatch.setattr(systemd, "has_unit_for", lambda config: True)
    monkeypatch.setattr(timers, "systemctl", systemctl)
    assert [found.text for found in timers.check_timers(validated({}), tmp_path)] == [
        "accfilter-digest.timer is off, so no digests are sent",
        "the last run of accfilter-backup failed",
    ]


@pytest.mark.parametrize("job", timers.JOBS)
def test_each_job_has_a_timer_and_tells_of_its_failure(job):
    assert (ROOT / f"systemd/accfilter-{job}.timer").exists()
    unit = (ROOT / f"systemd/accfilter-{job}.service").read_text()
    assert f"/accfilter {job} --config" in unit
    assert ("OnFailure=accfilter-failed@%N.service" in unit) == (job != "alerts")
