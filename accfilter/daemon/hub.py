"""Where the workers' reports meet: one set of metrics, one log, one store and one budget."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable

import accfilter
from accfilter.daemon.governor import Governor
from accfilter.daemon.keeper import Keeper
from accfilter.daemon.log import Log
from accfilter.daemon.messages import Edition, NewMarks, Order, Report
from accfilter.daemon.metrics import Metrics
from accfilter.engine.events import Incident
from accfilter.engine.marks import MAX_MARKS, Marks
from accfilter.store.contract import Mark
from accfilter.verdict import Verdict

TIMELINE_SECONDS = 900
_RECENT_VERDICTS = 25
_SILENT_SECONDS = 5


class Hub:
    def __init__(self, edition: Edition, log: Log, tell: Callable[[Order], None]) -> None:
        loop = asyncio.get_running_loop()
        self.log = log
        self.metrics = Metrics()
        self.metrics.set("build_info", 1, accfilter.__version__)
        self.metrics.set("last_reload_successful", 1)
        self.governor = Governor(edition)
        self.keeper = Keeper(
            edition.settings,
            lambda marks: self.from_thread(self._spread, marks),
            lambda cause: self.from_thread(self.incident, Incident.STORE_FAILED, cause),
        )
        self.recent: deque[Verdict] = deque(maxlen=_RECENT_VERDICTS)
        self.timeline: deque[tuple[float, float, float]] = deque(maxlen=TIMELINE_SECONDS)
        """Budget, depth and realised cost, once a second."""
        self._sampled = 0.0
        self._loop = loop
        self._tell = tell
        self._marks = Marks()
        self._latest: dict[int, tuple[float, Report]] = {}
        self.allowance = self.governor.allowance(time.monotonic(), 0)
        self.adopt(edition)

    def from_thread(self, call: Callable[..., None], *arguments: object) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(call, *arguments)

    def adopt(self, edition: Edition) -> None:
        self.edition = self.governor.edition = edition
        self.keeper.settings = edition.settings
        self.log.as_json = edition.settings.log_format == "json"
        self.metrics.set("model_fault", edition.model.fault is not None)
        self.metrics.set(
            "model_trained_timestamp_seconds", edition.model.report.get("trained_at", 0)
        )
        self._tell(edition)
        self._govern()

    def briefing(self) -> list[Order]:
        return [self.edition, self.allowance, NewMarks(self._marks.items())]

    def answering(self) -> list[Report]:
        """Return the latest report of each worker whose loop is turning."""
        since = time.monotonic() - _SILENT_SECONDS
        return [report for heard, report in self._latest.values() if heard > since and report.model]

    def hear(self, worker: int, report: Report) -> None:
        self._latest[worker] = time.monotonic(), report
        if report.verdicts:
            self.metrics.count(report.verdicts)
            self.log.verdicts(report.verdicts)
            self.recent += report.verdicts[-_RECENT_VERDICTS:]
            self.governor.spent(report.verdicts)
        self.metrics.add("dns_queries_total", amount=report.dns_queries)
        for kind, detail in report.incidents:
            self.incident(kind, detail)
        if report.marks:
            self._spread(report.marks)
        if not self.keeper.take(report):
            self.incident(
                Incident.STORE_FAILED, "the store is too far behind; records were dropped"
            )
        self._govern()

    def incident(self, kind: Incident, detail: str) -> None:
        self.metrics.add("incidents_total", kind)
        self.log.warn_sparingly(kind, detail)

    def refresh_gauges(self) -> None:
        metrics, reports, queue = self.metrics, self.answering(), self.governor.postfix_queue
        delta = self.allowance.delta
        metrics.set("budget", self.allowance.budget)
        metrics.set("delta", self.edition.model.table.default_delta if delta is None else delta)
        metrics.set("overloaded", self.allowance.is_overloaded)
        metrics.set("depth", self.governor.monitor.depth)
        metrics.set("postfix_queue", math.nan if queue is None else queue)
        metrics.set("workers", len(reports))
        metrics.set("connections", sum(report.connections for report in reports))
        metrics.set("loop_lag_seconds", max((report.loop_lag for report in reports), default=0))
        metrics.set("log_lines_dropped_total", self.log.dropped)
        metrics.values["model_info"].clear()
        metrics.values["dns_list_up"].clear()
        for report in reports:
            metrics.set("model_info", 1, report.model)
            for name in report.lists_up:
                metrics.set(
                    "dns_list_up", all(own.lists_up.get(name, True) for own in reports), name
                )

    def _govern(self) -> None:
        reports = self.answering() or [Report()]
        backlog = sum(report.backlog for report in reports) / len(reports)
        at_next_hop = sum(report.at_next_hop for report in reports)
        allowance = self.governor.allowance(time.monotonic(), backlog, at_next_hop)
        if time.monotonic() - self._sampled >= 1:
            self._sampled = time.monotonic()
            self.timeline.append(
                (allowance.budget, self.governor.monitor.depth, self.metrics.get("realised_cost"))
            )
        if allowance != self.allowance:
            self.allowance = allowance
            self._tell(allowance)

    def _spread(self, marks: list[Mark]) -> None:
        if len(self._marks) > 2 * MAX_MARKS:
            self._marks.forget_expired(time.time())
        self._marks.update(marks)
        self._tell(NewMarks(marks))
