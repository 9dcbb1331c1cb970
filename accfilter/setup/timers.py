"""The jobs that systemd runs for a site: switching them on and off, and checking them."""

from collections.abc import Iterator
from pathlib import Path

from accfilter.common.errors import AccfilterError
from accfilter.config.settings import Settings
from accfilter.setup import alerts, systemd
from accfilter.setup.postfix_checks import Finding, fail, ok, warn
from accfilter.setup.systemd import systemctl

JOBS = {
    "retrain": "nothing retrains",
    "digest": "no digests are sent",
    "backup": "no backups are made",
    "alerts": "nobody is told when mail passes unfiltered",
}
"""Each with what follows if it does not run."""
_TIMERS = [f"accfilter-{job}.timer" for job in JOBS]


def _switch(verb: str) -> None:
    if (done := systemctl(verb, "--now", *_TIMERS)).returncode:
        cause = systemd.cause_of(done)
        raise AccfilterError(f"cannot {verb} the timers: {cause}; see that all units are installed")


def enable(settings: Settings) -> str:
    """Return what to tell the postmaster."""
    _switch("enable")
    return (
        f"Retraining, digests and backups now run daily. Alerts go to {_whom(settings)}; "
        "try that with: accfilter alerts --test"
    )


def disable() -> str:
    _switch("disable")
    return "Stopped the timers for retraining, digests, backups and alerts."


def _whom(settings: Settings) -> str:
    return ", ".join(alerts.recipients_of(settings))


def check_timers(settings: Settings, config: Path | None) -> Iterator[Finding]:
    if config is None or not systemd.has_unit_for(config):
        return
    findings = []
    for job, otherwise in JOBS.items():
        unit = f"accfilter-{job}"
        if any(systemctl(test, f"{unit}.timer").returncode for test in ("is-enabled", "is-active")):
            fix = f"run: systemctl enable --now {unit}.timer"
            findings.append(warn(f"{unit}.timer is off, so {otherwise}", fix))
        # A retrain keeps its own record, which tells a failure from a model that was turned down.
        if job != "retrain" and systemctl("is-failed", f"{unit}.service").returncode == 0:
            fix = f"see 'journalctl -u {unit}', and then run: systemctl start {unit}"
            findings.append(fail(f"the last run of {unit} failed", fix))
    yield from findings or [
        ok(f"retraining, digests and backups run daily, and alerts go to {_whom(settings)}")
    ]
