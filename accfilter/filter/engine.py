"""A model and settings, ready to filter mail. A reload makes a new one; transactions keep theirs."""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from accfilter.checks.look_ups import Triage
from accfilter.checks.site import Site
from accfilter.common.load import LoadState
from accfilter.config.dns import Dns
from accfilter.config.settings import Settings
from accfilter.config.values import Mode
from accfilter.filter.decide import TABLE, Row
from accfilter.filter.events import Body, Connect, Event, Mail, Rcpt, Steps
from accfilter.filter.observer import Incident, Observer
from accfilter.message.envelope import Envelope
from accfilter.model.cascade import Model, Overlay
from accfilter.state import marks
from accfilter.state.marks import Marks
from accfilter.state.memory.index import MemoryIndex

if TYPE_CHECKING:
    from accfilter.evidence.signing_keys import SigningKey

# Even if half of all clients have no name, so many in a row happen by chance once in a million.
_NAMELESS_RUN = 20
_NO_ROOM_TO_DEFER = (
    f"{marks.MAX_DEFERRALS:,} deferrals of the last day are remembered, which is the limit; "
    "strangers are scored instead of deferred until some expire"
)


@dataclass
class RuntimeState:
    """What outlives a reload."""

    observer: Observer
    marks: Marks
    load_state: LoadState
    clock: Callable[[], float] = time.time
    triage: Triage = field(default_factory=Triage)
    memory: MemoryIndex = field(default_factory=MemoryIndex)
    has_room_for: Callable[[str], bool] = lambda subnet: True
    """Whether a stranger's message from this subnet could be read in good time."""
    missing_names_to_believe: float = math.inf
    """How many more clients in a row the MTA may report as having no name, and be believed."""

    def mark(self, key: str, expires: float) -> None:
        was_full = self.marks.is_full
        self.marks.update([(key, expires)])
        self.observer.marked(key, expires)
        if self.marks.is_full and not was_full:
            self.observer.incident(Incident.DEFERRAL_LIMIT, _NO_ROOM_TO_DEFER)


def pinned_runtime(settings: Settings) -> RuntimeState:
    budget = 1.0 if settings.budget is None else settings.budget
    return RuntimeState(Observer(), Marks(), LoadState(budget))


class Engine:
    def __init__(
        self,
        model: Model,
        settings: Settings,
        runtime: RuntimeState | None = None,
        personal: Mapping[str, Overlay] | None = None,
        is_for_replay: bool = False,
        signing_keys: Sequence["SigningKey"] = (),
    ) -> None:
        self.model, self.settings, self.signing_keys = model, settings, signing_keys
        self.runtime = runtime = runtime or pinned_runtime(settings)
        self.site = Site(model, settings, runtime.memory, runtime.marks, personal or {})
        self._acts_for_all = all(mode.acts for mode in self.site.modes)
        self.always_defers_on_failure = settings.on_failure == "defer" and self._acts_for_all
        """Whoever the recipients are, so that it can be done before they are known."""
        self.keeps_copies = settings.store.quarantine_days > 0 and not is_for_replay
        self._rows: tuple[Row, ...] = ()
        self._rows_hold_for: object = None

    @property
    def rows(self) -> tuple[Row, ...]:
        """Those of the table that are on. Only a change in the memory can switch one."""
        memory = self.site.memory
        if (state := (memory.version, memory.is_complete)) != self._rows_hold_for:
            self._rows = tuple(row for row in TABLE if row.is_on is None or row.is_on(self.site))
            self._rows_hold_for = state
        return self._rows

    @functools.cached_property
    def for_replay(self) -> "Engine":
        """The same judge, which tells nobody. It asks no DNS, whose answers are not about old mail."""
        learning = self.settings.learning.model_copy(update={"audit_share": 0})
        settings = self.settings.model_copy(update={"dns": Dns(), "learning": learning})
        runtime = replace(pinned_runtime(settings), memory=self.runtime.memory)
        return Engine(self.model, settings, runtime, self.site.personal, is_for_replay=True)

    def credible(self, envelope: Envelope) -> Envelope:
        """Take a client's missing name as unknown, unless the MTA is finding other clients' names.

        With look-ups switched off, or a resolver that denies every name, Postfix says of each client
        just what it says of one that has no name.
        """
        runtime = self.runtime
        if envelope.client_name:
            runtime.missing_names_to_believe = max(runtime.missing_names_to_believe, _NAMELESS_RUN)
        elif envelope.client_name == "":
            if runtime.missing_names_to_believe < 1 or self.settings.client_names == "hidden":
                return envelope._replace(client_name=None)
            runtime.missing_names_to_believe -= 1
        return envelope

    def steps_to_answer(self, load: LoadState) -> Steps:
        """Return the steps at which an answer may be needed, for a route that pays for each one.

        At `Body` the answer would be that no more of it is wanted.
        """
        site, settings = self.site, self.settings
        steps: set[type[Event]] = set()
        # At full budget with a quarantine, all mail is either read or kept, so none can be skipped.
        is_all_wanted = site.mode is Mode.ENFORCE and self.keeps_copies and load.budget >= 1
        if not (load.is_overloaded or is_all_wanted):
            steps.add(Body)
        acts = any(mode.acts for mode in site.modes)
        if acts and settings.on_failure == "defer":
            return frozenset({*steps, Connect, Mail, Rcpt})
        # Here only some recipients may be deferred.
        defers_some = acts and not self._acts_for_all and settings.load.when_full == "defer"
        if defers_some or (acts and site.limits_outgoing):
            steps.add(Rcpt)
        # Overloaded, a stranger is then deferred before Postfix has looked up any recipient.
        if site.looks_up and load.is_overloaded:
            steps.add(Mail)
        if Mode.ENFORCE in site.modes:
            # Overloaded, we object at RCPT, where deferrals go anyway.
            waits = site.waits_for_recipient or load.is_overloaded
            if not waits:
                steps |= {Connect, Mail}
            if waits or load.budget < 1:
                steps.add(Rcpt)
        return frozenset(steps)
