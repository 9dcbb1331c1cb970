"""What the daemon does with its store besides recording: it takes in corrections and models, and
tests the model's guarantee.
"""

import contextlib
import itertools
import time
from collections.abc import Callable

from accfilter.common.errors import AccfilterError, MailboxError, StoreError
from accfilter.common.networks import NetworkSet
from accfilter.daemon.coordinator import Coordinator
from accfilter.daemon.messages import ConfigSnapshot
from accfilter.daemon.risk_monitor import RiskMonitor
from accfilter.filter.observer import Incident
from accfilter.state.memory import reports
from accfilter.state.store import correction_spool, models
from accfilter.state.store.contract import Batches, Store

_CORRECTIONS_A_ROUND = 50
_RISK_EVERY_SECONDS, _RISK_SECONDS_A_ROUND = 3600, 0.02


def take_correction(
    store: Store, snapshot: ConfigSnapshot, given: correction_spool.Dropped
) -> reports.Outcome:
    trusted = NetworkSet([*snapshot.model.trusted.networks, *snapshot.settings.trusted])
    return reports.take(store, snapshot.settings, given, trusted)


class BackgroundTasks:
    """Called on the store writer's thread."""

    def __init__(self, coordinator: Coordinator, ask_for_reload: Callable[[], None]) -> None:
        self._coordinator = coordinator
        self._ask_for_reload = ask_for_reload
        self._risk_monitor: RiskMonitor | None = None
        self._risk_store: Store | None = None
        self._risk_check: Batches = iter(())
        self._risk_checked_at: tuple[object, ...] = ()

    def __call__(self, store: Store) -> None:
        for task, kind in (
            (self._take_corrections, Incident.BAD_CORRECTION),
            (self._take_model, Incident.STORE_FAILED),
            (self._check_risk, Incident.STORE_FAILED),
        ):
            try:
                task(store)
            except StoreError:
                raise
            except (AccfilterError, OSError) as error:
                self._coordinator.from_thread(self._coordinator.incident, kind, str(error))

    def _take_corrections(self, store: Store) -> None:
        snapshot = self._coordinator.snapshot
        settings = snapshot.settings
        has_told = settings.spamd and settings.told_folder.is_dir()
        folders = settings.told_folder if has_told else None, settings.learning.spool
        waiting = (
            path for folder in folders if folder for path in correction_spool.finished(folder)
        )
        for path in itertools.islice(waiting, _CORRECTIONS_A_ROUND):
            try:
                take_correction(store, snapshot, dropped := correction_spool.read(path))
            except MailboxError as error:
                with contextlib.suppress(FileNotFoundError):
                    aside = path.rename(path.with_suffix(".bad"))
                    raise MailboxError(f"{aside}: {error}") from None
            else:
                path.unlink(missing_ok=True)
                self._coordinator.from_thread(
                    self._coordinator.metrics.add, "corrections_total", dropped.label
                )

    def _take_model(self, store: Store) -> None:
        snapshot = self._coordinator.snapshot
        if models.fetch_promoted(store, snapshot.settings.model, snapshot.model.identity):
            self._coordinator.from_thread(self._ask_for_reload)

    def _check_risk(self, store: Store) -> None:
        """Test again after a reload, a correction or an audit that found ham, and every hour."""
        coordinator, started = self._coordinator, time.monotonic()
        snapshot, monitor = coordinator.snapshot, self._risk_monitor
        if monitor and (monitor.model is not snapshot.model or store is not self._risk_store):
            monitor, self._risk_check, self._risk_checked_at = None, iter(()), ()
            coordinator.from_thread(coordinator.metrics.set, "risk_exceeded", 0)
        if monitor is None and snapshot.model.report.get("risk"):
            monitor = RiskMonitor(snapshot.model, snapshot.settings)
        self._risk_monitor, self._risk_store = monitor, store
        if monitor is None:
            return
        for _ in self._risk_check:
            if time.monotonic() - started > _RISK_SECONDS_A_ROUND:
                return
        audits = coordinator.metrics.values["audits_total"]["accept",]
        state = coordinator.corrections_heard, audits, started // _RISK_EVERY_SECONDS
        if state != self._risk_checked_at:
            self._risk_checked_at, self._risk_check = state, self._reporting(monitor, store)

    def _reporting(self, monitor: RiskMonitor, store: Store) -> Batches:
        yield from monitor.check(store)
        coordinator = self._coordinator
        coordinator.from_thread(coordinator.metrics.set, "risk_exceeded", bool(monitor.warning))
        if monitor.warning:
            coordinator.from_thread(coordinator.incident, Incident.RISK_EXCEEDED, monitor.warning)
