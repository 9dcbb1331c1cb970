"""What the supervisor and a worker tell each other, whether or not they share a process."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from accfilter.cascade.model import Model
from accfilter.cascade.overlay import Overlay
from accfilter.config.settings import Settings
from accfilter.engine.events import Incident, Observer
from accfilter.engine.judge import Allowance
from accfilter.store.contract import Item, Mark
from accfilter.verdict import Verdict


class Edition(NamedTuple):
    """All that a reload replaces, already checked."""

    settings: Settings
    model: Model
    personal: dict[str, Overlay]
    faults: list[str]
    """About files that can be done without."""


class NewMarks(NamedTuple):
    marks: list[Mark]


class Drain(NamedTuple):
    """Stop listening, finish what is under way, and end."""


Order = Edition | Allowance | NewMarks | Drain


@dataclass
class Report:
    """What one worker has seen since its last report."""

    verdicts: list[Verdict] = field(default_factory=list)
    amendments: list[Verdict] = field(default_factory=list)
    incidents: list[tuple[Incident, str]] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    kept: list[tuple[Item, bytes]] = field(default_factory=list)
    backlog: float = 0.0
    at_next_hop: int = 0
    loop_lag: float = 0.0
    connections: int = 0
    dns_queries: int = 0
    lists_up: dict[str, bool] = field(default_factory=dict)
    model: str = ""
    """The identity of the model in use."""


class Recorder(Observer):
    """Only appends to lists, so that metrics, log and store cost a transaction no waiting."""

    def __init__(self, on_verdict: Callable[[], None] = lambda: None) -> None:
        self.report = Report()
        self._on_verdict = on_verdict

    def take(self) -> Report:
        report, self.report = self.report, Report()
        return report

    def decided(self, verdict: Verdict) -> None:
        self.report.verdicts.append(verdict)
        self._on_verdict()

    def amended(self, verdict: Verdict) -> None:
        self.report.amendments.append(verdict)

    def incident(self, kind: Incident, detail: str) -> None:
        self.report.incidents.append((kind, detail))

    def kept(self, item: Item, message: bytes) -> None:
        self.report.kept.append((item, message))

    def marked(self, key: str, expires: float) -> None:
        self.report.marks.append((key, expires))
