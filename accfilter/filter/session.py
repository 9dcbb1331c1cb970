"""One client's dialogue with the filter, the same on every route. No sockets, and no policy.

A protocol passes each event to `handle`, and turns the response into its own reply. None means no
objection so far. After `Mail` and `End` the session may set `look_up` in place of a response: the
protocol then asks DNS, the opener or clamd, and passes the answer as the next event, which may lead
to another. Likewise it may set `to_keep` at the end, and the protocol then stores that copy and
passes `Kept`. Last it may set `to_sign`, which is answered with `Signed`.
"""

import enum
from collections.abc import Callable, Collection, Iterable
from typing import IO, Any

from accfilter.checks.findings import (
    NEEDS_DNS,
    NEEDS_ENVELOPE,
    Decision,
    Defer,
    Quarantine,
    Reject,
    Wants,
)
from accfilter.checks.site import Recipient
from accfilter.common.load import LoadState
from accfilter.common.verdict import (
    DELIVERIES,
    REFUSALS,
    Action,
    Reason,
    ScoredVerdict,
)
from accfilter.config.values import Mode
from accfilter.corpus.extracts import MOST_BYTES_READ
from accfilter.evidence.signals import LookupResults
from accfilter.filter import copies, fetching, forwarding, signing, verdicts
from accfilter.filter.decide import deliverable, joint_mode
from accfilter.filter.engine import Engine
from accfilter.filter.events import (
    Body,
    Connect,
    End,
    Event,
    Headers,
    Helo,
    Kept,
    Mail,
    Opened,
    Query,
    Rcpt,
    RcptAccepted,
    Relayed,
    Reset,
    Route,
    Signed,
)
from accfilter.filter.responses import Response
from accfilter.filter.transaction import Transaction
from accfilter.message.envelope import MAX_FACT_LENGTH
from accfilter.message.file_report import Scan


class Phase(enum.IntEnum):
    IDLE = enum.auto()
    CONNECTED = enum.auto()
    """The client has been scored, and its first message can go on from there."""
    ENVELOPE = enum.auto()
    CONTENT = enum.auto()
    ENDED = enum.auto()


class OutOfOrderError(Exception):
    """An event came in a phase that has no place for it."""


_UNKNOWN_CLIENT = Connect(None)
_NOT_KEPT = Defer(
    Reason.NOT_KEPT, "Its copy could not be stored, so the sender was asked to try again."
)


class FilterSession:
    transaction: Transaction
    """The message under way, or the last one. It keeps its engine through a reload."""

    def __init__(self, route: Route, current_engine: Callable[[], Engine]) -> None:
        self.route = route
        self.phase = Phase.IDLE
        self.look_up: fetching.Request | None = None
        self.to_keep: tuple[dict[str, Any], IO[bytes] | None] | None = None
        """A verdict's record, and the message if the protocol had room for it."""
        self.to_sign: signing.Request | None = None
        self.wants_copy = False
        """From the header on, whether `End` may need the whole message: to check, keep or sign it."""
        self.held_forwards: forwarding.HeldForwards | None = None
        """After `End`, how the protocol must change the recipients of a message that it delivers."""
        self._live_engine = current_engine
        self._client = _UNKNOWN_CLIENT
        self._helo: str | None = None

    def handle(self, event: Event) -> Response | None:
        try:
            handler, self.phase = _TRANSITIONS[self.phase, type(event)]
        except KeyError:
            name = type(event).__name__
            raise OutOfOrderError(f"{name} is out of order in phase {self.phase.name}") from None
        return handler(self, event)

    @property
    def is_waiting(self) -> bool:
        return self.look_up is not None or self.to_keep is not None or self.to_sign is not None

    @property
    def is_mid_message(self) -> bool:
        return self.phase >= Phase.ENVELOPE

    def is_withheld_from(self, address: str) -> bool:
        """Whether the protocol must take a recipient, and then not deliver to it."""
        recipient = self.transaction.set_aside.get(address[-MAX_FACT_LENGTH:])
        return recipient is not None and recipient.mode.acts

    def _current_engine(self) -> Engine:
        engine = self._live_engine()
        return engine.for_replay if self._client.is_replay else engine

    def _begin(self, load: LoadState | None = None) -> Transaction:
        engine = self._current_engine()
        self._reported: tuple[Action, ...] = ()
        self._refused: tuple[str, ...] = ()
        self._offered: tuple[Recipient, Decision] | None = None
        """A recipient that we have no objection to, and the next hop is yet to answer."""
        self._body_start = b""
        load = load or engine.runtime.load_state
        self.transaction = Transaction(engine, self.route, self._client, load)
        return self.transaction

    def _connect(self, client: Connect) -> Response | None:
        self._client, self._helo = client, None
        transaction = self._begin(client.load)
        if Connect not in self.route.answers or transaction.load.is_late:
            return None
        return self._refusal(transaction.judge(transaction.site.anyone), transaction.site.modes)

    def _take_helo(self, helo: Helo) -> None:
        self._helo = helo.name

    def _first_mail(self, mail: Mail) -> Response | None:
        is_current = self.transaction.engine is self._current_engine()
        return self._take_mail(self.transaction if is_current else self._begin(), mail)

    def _later_mail(self, mail: Mail) -> Response | None:
        return self._take_mail(self._begin(), mail)

    def _take_mail(self, transaction: Transaction, mail: Mail) -> Response | None:
        transaction.take_sender(self._helo, *mail)
        # A route that cannot refuse before the end has all its look-ups made then, in one go.
        may_look_up = transaction.site.looks_up and self.route.answers
        return self._answer_mail() if Mail in self.route.answers or may_look_up else None

    def _answer_mail(self) -> Response | None:
        transaction, site = self.transaction, self.transaction.site
        decision = transaction.judge(site.anyone)
        if self._starts_look_up(decision) or Mail not in self.route.answers:
            return None
        if refusal := self._refusal(decision, site.modes):
            self.phase = Phase.IDLE
        return refusal

    def _starts_look_up(self, decision: Decision, copy: IO[bytes] | None = None) -> bool:
        message, site = self.transaction.message, self.transaction.site
        for fetch in fetching.FETCHES:
            if fetch.is_due(message, site) and self.transaction.calls_for(decision, fetch.needs):
                self.look_up = fetch.request(message, site, copy, self.route)
                return True
        return False

    def _looked_up(self, found: fetching.Answer) -> Response | None:
        self.look_up = None
        fetching.take(self.transaction.message, found)
        if self.phase is not Phase.ENVELOPE:
            return self._answer_end()
        return self._answer_mail() if Mail in self.route.answers else None

    def _refusal(self, decision: Decision, modes: Collection[Mode]) -> Response | None:
        """Refuse the client or the sender, if that holds in every mode that a recipient may have."""
        decision, action = self._deliverable(decision, modes)
        if action not in REFUSALS:
            return None
        return self._report(self._response(decision, action, self.transaction.site.mode))

    def _recipient(self, rcpt: Rcpt) -> Response | None:
        transaction = self.transaction
        recipient = transaction.site.recipient(address := rcpt.address[-MAX_FACT_LENGTH:])
        judged = transaction.judge_recipient(recipient)
        decision, action = self._deliverable(judged, [recipient.mode])
        if action in REFUSALS and Rcpt in self.route.answers:
            transaction.commit(decision, action)
            if address not in self._refused:
                self._refused = (*self._refused, address)[: verdicts.MOST_RECORDED_RECIPIENTS]
            return self._report(self._response(decision, action, recipient.mode, self._refused))
        transaction.commit(decision, Action.ACCEPT)
        self._offered = recipient, judged
        if not self.route.relays or (action is Action.QUARANTINE and judged.reason is Reason.TRAP):
            transaction.take_recipient(recipient, judged)
        return None

    def _recipient_accepted(self, rcpt: RcptAccepted) -> None:
        """Stored mail and spamd's have no RCPT step, and name their recipient only here."""
        transaction, address = self.transaction, rcpt.address[-MAX_FACT_LENGTH:]
        if self._offered is None or self._offered[0].address != address:
            recipient = transaction.site.recipient(address)
            self._offered = recipient, transaction.judge(recipient)
        transaction.take_recipient(*self._offered)

    def _query(self, query: Query) -> Response | None:
        transaction = self.transaction
        decision = transaction.judge_all()
        if not (transaction.recipients or transaction.set_aside or self._refused):
            # Before RCPT, no verdict is given if a recipient could still change it.
            may_change = NEEDS_ENVELOPE in decision.findings or decision.reason is Reason.EARLY_SPAM
            # After RCPT we have been shown no recipient, and one of them may be exempt.
            if may_change if query.is_before_recipients else transaction.expects_to_refuse:
                return None
        return self._report(self._for_all(decision, query.queue_id))

    def _headers(self, headers: Headers) -> None:
        transaction, engine = self.transaction, self.transaction.engine
        decision, mode = transaction.take_headers(headers), joint_mode(transaction.modes)
        may_look_up = transaction.site.looks_up and transaction.calls_for(decision, NEEDS_DNS)
        may_be_refused = mode is Mode.ENFORCE and (
            transaction.wants_content
            or may_look_up
            or any(isinstance(found, Reject | Quarantine | Wants) for found in decision.findings)
        )
        may_be_held = bool(transaction.set_aside) or (engine.settings.hold_spam and mode.acts)
        self._may_forward = bool(engine.settings.postfix and forwarding.forwarded(transaction))
        may_sign = engine.signing_keys and self.route.keeps_copies
        self._keys = signing.keys_for(transaction.message, engine) if may_sign else ()
        self.wants_copy = (
            bool(self._keys)
            or (engine.keeps_copies and (may_be_refused or may_be_held or self._may_forward))
            or transaction.wants_files
            or transaction.scoring.is_audited
            or (may_look_up and fetching.is_signed(transaction.message, transaction.site))
        )

    def _body(self, body: Body) -> None:
        self.transaction.take_body(body.piece)
        if self.route.keeps_copies and len(self._body_start) < MOST_BYTES_READ:
            self._body_start += body.piece

    def _end(self, end: End) -> Response | None:
        self._ending = end
        self.transaction.take_end()
        return self._answer_end()

    def _answer_end(self) -> Response | None:
        transaction, (queue_id, copy) = self.transaction, self._ending
        decision = transaction.judge_all()
        if self._starts_look_up(decision, copy):
            return None
        final = self._final = self._for_all(decision, queue_id)
        self._aside = self._verdict_for_set_aside() if final.verdict.action in DELIVERIES else None
        self.held_forwards = None
        if self._may_forward and final.verdict.action in DELIVERIES:
            self._hold_forwards()
            final = self._final
        if final.verdict.is_audited and copy is not None:
            copies.keep_sample(transaction, final.scored, copy)
        is_stopped = final.verdict.action in (Action.REJECT, Action.QUARANTINE)
        withheld = final.scored if is_stopped else self._aside
        if withheld and self.route.keeps_copies and transaction.engine.keeps_copies:
            record = copies.record_for(transaction, withheld)
            if held := self.held_forwards:
                record |= {"recipients": list(held.targets), "forward_to": held.targets}
            self.to_keep = record, copy
            return None
        return self._sign_or_finish()

    def _hold_forwards(self) -> None:
        """A message has one copy in quarantine, so a trap's gives way to this one."""
        transaction, verdict = self.transaction, self._final.verdict
        if (held := forwarding.held_forwards(transaction)) is None:
            return
        mode, queue_id = Mode(verdict.mode), verdict.queue_id
        names = (*held.targets, *filter(self.is_withheld_from, transaction.set_aside))
        holding = self._response(held.decision, Action.QUARANTINE, mode, names, queue_id)
        if all(map(held.reaches_nobody, transaction.recipients)):
            self._final, self._aside = holding, None
            return
        served = (name for name in verdict.recipients if not held.reaches_nobody(name))
        self._final = self._response(self._final.decision, verdict.action, mode, served, queue_id)
        self._aside, self.held_forwards = holding.scored, held

    def _kept(self, kept: Kept) -> Response | None:
        self.to_keep = None
        if not kept.is_safe:
            verdict, score = self._final.verdict, self._final.decision.score
            decision = Decision(Action.DEFER, _NOT_KEPT.name, None, (_NOT_KEPT,), (), score)
            facts = Mode(verdict.mode), verdict.recipients, verdict.queue_id
            self._final, self._aside = self._response(decision, Action.DEFER, *facts), None
        return self._sign_or_finish()

    def _sign_or_finish(self) -> Response | None:
        """A tag that is yet to be put in the subject would break the signature."""
        final = self._final
        if self._keys and final.verdict.action in DELIVERIES and not final.subject_tag:
            self.to_sign = signing.Request(self._keys, self._ending.copy)
            return None
        return self._finish()

    def _signed(self, signed: Signed) -> Response:
        self.to_sign, self._final = None, self._final._replace(signatures=signed.signatures)
        return self._finish()

    def _finish(self) -> Response:
        transaction, final = self.transaction, self._final
        if self._aside:
            transaction.engine.runtime.observer.decided(self._aside)
        is_delivered = final.verdict.action in DELIVERIES
        if is_delivered and final.verdict.score is not None and self.route.keeps_copies:
            copies.offer_start(transaction, final.scored, self._body_start)
        # Mail that is relayed is reported once the next hop has answered too.
        if self.route.relays and is_delivered:
            return final
        transaction.commit(final.decision, final.verdict.action)
        return self._report(final)

    def _relayed(self, relayed: Relayed) -> None:
        final = self._final
        if relayed.reply.startswith("2"):
            self.transaction.commit(final.decision, final.verdict.action)
        queue_id = final.verdict.queue_id or relayed.queue_id
        verdict = final.verdict._replace(queue_id=queue_id, next_hop=relayed.reply[:200])
        self._report(final._replace(scored=final.scored._replace(verdict=verdict)))

    def _deliverable(self, decision: Decision, modes: Collection[Mode]) -> tuple[Decision, Action]:
        transaction = self.transaction
        return deliverable(decision, transaction.message, self.route, modes, transaction.site)

    def _for_all(self, decision: Decision, queue_id: str | None) -> Response:
        transaction, modes = self.transaction, self.transaction.modes
        decision, action = self._deliverable(decision, modes)
        recipients: Iterable[str] = (*transaction.recipients, *transaction.set_aside)
        if transaction.set_aside and action in DELIVERIES:
            recipients = (name for name in recipients if not self.is_withheld_from(name))
        return self._response(decision, action, joint_mode(modes), recipients, queue_id)

    def _verdict_for_set_aside(self) -> ScoredVerdict | None:
        """Where others get the message and these do not, they have a record of their own."""
        transaction = self.transaction
        if not (withheld := list(filter(self.is_withheld_from, transaction.set_aside))):
            return None
        first = transaction.set_aside[withheld[0]]
        decision, queue_id = transaction.judge(first), self._ending.queue_id
        return self._response(decision, Action.QUARANTINE, first.mode, withheld, queue_id).scored

    def _response(
        self,
        decision: Decision,
        action: Action,
        mode: Mode,
        recipients: Iterable[str] = (),
        queue_id: str | None = None,
    ) -> Response:
        transaction = self.transaction
        decision = decision.scored(verdicts.score_of(transaction, decision), decision.shift)
        scored = verdicts.write_up(transaction, decision, action, mode, recipients, queue_id)
        results = fetching.authentication_results(transaction.message, transaction.site)
        follows_filter = transaction.message.arrival.follows_filter
        return Response(
            scored, decision, transaction.site, results, follows_filter, self.route.only_advises
        )

    def _report(self, response: Response) -> Response:
        observer, action = self.transaction.engine.runtime.observer, response.verdict.action
        if action in self._reported:
            scored, verdict = response.scored, response.verdict
            # This record replaces the one of those refused at RCPT, who must still find the message.
            if verdict.is_refusal and verdict.recipients != self._refused:
                everyone = tuple(dict.fromkeys((*verdict.recipients, *self._refused)))
                scored = scored._replace(verdict=verdict._replace(recipients=everyone))
            observer.amended(scored)
        else:
            self._reported += (action,)
            observer.decided(response.scored)
        return response

    def _ignore(self, event: Event) -> None:
        """The change of phase is all."""


_Handler = Callable[[FilterSession, Any], Response | None]
_ALL_BUT_CONNECTED = [Phase.IDLE, Phase.ENVELOPE, Phase.CONTENT, Phase.ENDED]
# The event, the phases that it may come in, its handler, and the next phase (None for the same).
_RULES: list[tuple[type[Event], list[Phase], _Handler, Phase | None]] = [
    (Connect, list(Phase), FilterSession._connect, Phase.CONNECTED),
    (Helo, list(Phase), FilterSession._take_helo, None),
    (Mail, [Phase.CONNECTED], FilterSession._first_mail, Phase.ENVELOPE),
    (Mail, _ALL_BUT_CONNECTED, FilterSession._later_mail, Phase.ENVELOPE),
    (LookupResults, [Phase.ENVELOPE, Phase.ENDED], FilterSession._looked_up, None),
    (Opened, [Phase.ENDED], FilterSession._looked_up, None),
    (Scan, [Phase.ENDED], FilterSession._looked_up, None),
    (Rcpt, [Phase.ENVELOPE], FilterSession._recipient, None),
    (RcptAccepted, [Phase.ENVELOPE], FilterSession._recipient_accepted, None),
    (Query, [Phase.ENVELOPE], FilterSession._query, None),
    (Headers, [Phase.ENVELOPE], FilterSession._headers, Phase.CONTENT),
    (Body, [Phase.CONTENT], FilterSession._body, None),
    (End, [Phase.CONTENT], FilterSession._end, Phase.ENDED),
    (Kept, [Phase.ENDED], FilterSession._kept, None),
    (Signed, [Phase.ENDED], FilterSession._signed, None),
    (Relayed, [Phase.ENDED], FilterSession._relayed, None),
    (Reset, [Phase.CONNECTED], FilterSession._ignore, None),
    (Reset, _ALL_BUT_CONNECTED, FilterSession._ignore, Phase.IDLE),
]
_TRANSITIONS = {
    (phase, event): (handler, following or phase)
    for event, phases, handler, following in _RULES
    for phase in phases
}
