"""A trained model, as the daemon uses it."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from accfilter.cascade.hierarchy import Level
from accfilter.cascade.linear import Linear
from accfilter.cascade.overlay import Overlay
from accfilter.cascade.table import BudgetTable
from accfilter.networks import NetworkSet


class EvidenceStep(NamedTuple):
    weights: Mapping[str, float]
    """For the signals that the training mail had enough of."""
    floor: float


NO_EVIDENCE = EvidenceStep({}, math.inf)


@dataclass(frozen=True)
class Model:
    classifiers: Sequence[Linear]
    """One a stage, each on that stage's features alone."""
    blend: Sequence[Sequence[float]]
    """A stage's score is the sum of the classifiers' margins so far, weighted by its row here."""
    costs: Sequence[float]
    """Of reaching each stage, the last being 1."""
    floors: Sequence[Sequence[float]]
    """The score from which a message is refused, by view and stage. Infinite means never."""
    tag_threshold: float
    table: BudgetTable
    trusted: NetworkSet
    list_hosts: frozenset[str]
    """Neighbourhoods from which mailing lists have sent ham."""
    ham_senders: frozenset[int]
    """Fingerprints of the senders of the training ham."""
    levels: Mapping[str, Level] = field(default_factory=dict)
    """The label hierarchy, each level under the category that it divides."""
    overlay: Overlay | None = None
    evidence: tuple[EvidenceStep, EvidenceStep] = (NO_EVIDENCE, NO_EVIDENCE)
    report: dict[str, Any] = field(default_factory=dict)
    is_starter: bool = False
    identity: str = "unsaved"
    """The start of the file's checksum."""
    fault: str | None = None
    """Why its scores cannot be trusted on this installation. If set, it refuses nothing."""

    def score(self, margins: Sequence[float]) -> float:
        """Return the log-odds of spam after the stages that `margins` covers."""
        return float(sum(map(operator.mul, self.blend[len(margins) - 1], margins)))
