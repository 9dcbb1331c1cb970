"""One message's walk through the cascade: acquire a stage, score, and stop if the margin clears γ."""

import enum
import time

from accfilter.cascade.model import Model
from accfilter.cascade.table import Policy
from accfilter.features import BODY, STAGES, Arrival, extract
from accfilter.features.hashing import Hashed, hashed
from accfilter.features.views import view_of


class Exit(enum.Enum):
    CLEAR = enum.auto()
    SUSPECT = enum.auto()
    OVER_FLOOR = enum.auto()


class Reading:
    __slots__ = (
        "arrival",
        "exit",
        "features",
        "in_full",
        "margins",
        "model",
        "policy",
        "score",
        "seconds",
    )

    def __init__(self, model: Model, policy: Policy, arrival: Arrival, in_full: bool) -> None:
        self.model = model
        self.policy = policy
        self.arrival = arrival
        self.in_full = in_full
        self.features: list[Hashed] = []
        self.margins: list[float] = []
        self.seconds = [0.0] * len(STAGES)
        self.score = 0.0
        self.exit: Exit | None = None

    @property
    def stage(self) -> int:
        """The last stage read, or -1."""
        return len(self.margins) - 1

    def advance(self, through: int) -> None:
        """Read the stages up to `through`, unless one of them decides."""
        while self.exit is None and (stage := len(self.margins)) <= through:
            started = time.perf_counter()
            self.margins.append(self.model.classifiers[stage].margin(self.acquire(stage)))
            self.score = self.model.score(self.margins)
            self.exit = self._exit_at(stage)
            self.seconds[stage] += time.perf_counter() - started

    def acquire(self, stage: int) -> Hashed:
        """Return a stage's features. Those already acquired are free."""
        while (index := len(self.features)) <= stage:
            self.features.append(hashed(extract(index, self.arrival), STAGES[index].bits))
        return self.features[stage]

    def insist(self) -> None:
        """Take back any early exit, and let only the last stage decide."""
        self.in_full = True
        if self.stage < BODY:
            self.exit = None

    def floor(self, stage: int) -> float:
        return self.model.floors[view_of(self.arrival.envelope)][stage]

    def _exit_at(self, stage: int) -> Exit | None:
        if self.in_full and stage < BODY:
            return None
        if self.score >= self.floor(stage):
            return Exit.OVER_FLOOR
        if stage == BODY:
            return Exit.SUSPECT if self.score >= self.model.tag_threshold else Exit.CLEAR
        if self.score < self.policy.accept_below[stage]:
            return Exit.CLEAR
        # The idle policy's γ is the whole-client floor, which another view's floor may exceed.
        is_own_threshold = self.policy.suspect_from[stage] < self.model.floors[0][stage]
        is_last_affordable = self.policy.accept_below[stage] >= self.policy.suspect_from[stage]
        if self.score >= self.policy.suspect_from[stage] and (
            is_own_threshold or is_last_affordable
        ):
            return Exit.SUSPECT
        return None
