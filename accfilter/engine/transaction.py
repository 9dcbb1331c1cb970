"""The decision about one message, made as its SMTP dialogue goes on.

A protocol calls `connect`, `mail`, `recipient`, `headers`, `body` and `finish` in that order. The
first three return a verdict only when the client must be refused there and then.

The order of precedence:

1. Our own users' mail is not judged.
2. An allowed network is accepted unread.
3. An allowed sender or recipient, a pardoned sender and postmaster are never refused. Their mail is
   read in full and may be tagged.
4. Deny rules, then the model.
5. A refusal becomes a tag wherever it would cause a bounce: for queued mail, relays and lists.

A failure of ours never gives a permanent refusal.
"""

import random
import time
import traceback
from typing import NamedTuple

from accfilter.config.values import Mode
from accfilter.engine import marks
from accfilter.engine.events import Incident
from accfilter.engine.judge import Judge
from accfilter.engine.reading import Exit, Reading
from accfilter.features import BODY, CONNECT, HEADERS, MAIL, STAGE_NAMES, Arrival, senders
from accfilter.mail.envelope import client_envelope
from accfilter.mail.stored import as_sent, subject_of
from accfilter.verdict import NO_STAGE, UNSCORED, Action, Reason, Verdict

_SEVERITY = {mode: rank for rank, mode in enumerate(Mode)}
_RECORDED_RECIPIENTS = 100
_ADDRESS_LENGTH = 320


class Client(NamedTuple):
    address: str | None
    name: str | None = None
    """Its verified name, in the MTA's words, or None if we are not told."""
    may_log_in: bool = False
    is_local: bool = False
    """The `sendmail` command on this host."""
    is_queued: bool = False
    """The sender already has its 250."""
    has_named_recipient: bool = False
    """We hear of it only at RCPT, so that nothing is gained by refusing its sender."""
    shows_content: bool = True


class Ruling(NamedTuple):
    """What `enforce` does, and why."""

    action: Action
    reason: Reason
    rule: str | None = None


class Transaction:
    def __init__(self, judge: Judge, protocol: str, client: Client) -> None:
        # The time comes first so that the history's index grows at its end.
        self.id = f"{int(judge.around.clock()):08x}{random.getrandbits(40):010x}"
        self.judge = judge
        self._protocol = protocol
        self._client = client
        self._allowance = allowance = judge.around.allowance
        self.arrival = Arrival(client_envelope(client.address, client.name))
        policy = judge.model.table.policy(allowance.budget, allowance.delta)
        self.reading = Reading(judge.model, policy, self.arrival, judge.settings.all_stages)
        self._is_relayed = client.address in judge.trusted
        self._settled: Ruling | None = None
        """A ruling that needs no reading."""
        self._denied: str | None = None
        self._shield: Ruling | None = None
        self._envelope_refusal: Verdict | None = None
        self._mode: Mode | None = None
        self.recipients: dict[str, None] = {}
        self._refused: list[str] = []
        self._all_recipients_denied: str | None = None
        self._subject: str | None = None
        self._reported: set[Action] = set()

    def connect(self) -> Verdict | None:
        if self._client.is_local:
            self._settled = Ruling(Action.ACCEPT, Reason.LOCAL)
        elif self._client.address in self.judge.own_networks:
            self._settled = Ruling(Action.ACCEPT, Reason.OWN_NETWORK)
        elif not self._is_relayed:
            self._apply_client_rules(self._client.address)
        if self._allowance.is_shedding and self._settled is None and self._denied is None:
            self._fail(Reason.UNSCORED_OVERLOAD)
        self._read(CONNECT)
        if self._client.may_log_in or not self._may_refuse_now():
            return None
        if self._is_marked(marks.pardoned_network_key):
            return None
        return self.report(self._verdict(self._ruling(), self.judge.mode))

    def mail(self, helo: str | None, sender: str | None, logged_in: bool = False) -> Verdict | None:
        envelope = self.arrival.envelope
        helo = helo[:_ADDRESS_LENGTH] if helo and envelope.client_ip else None
        sender = sender and sender[-_ADDRESS_LENGTH:]
        self.arrival.envelope = envelope._replace(helo=helo, sender=sender)
        if logged_in:
            self._settled = Ruling(Action.ACCEPT, Reason.LOGGED_IN)
        elif rule := self.judge.allow.for_sender(sender):
            self._protect(Reason.ALLOW_RULE, rule)
        else:
            self._denied = self._denied or self.judge.deny.for_sender(sender)
            if self._denied is None and self._is_marked(marks.pardon_key):
                self._protect(Reason.CORRECTED)
        self._read(MAIL)
        if self._ruling().action in (Action.REJECT, Action.DEFER):
            self._envelope_refusal = self._verdict(self._ruling(), Mode.ENFORCE)
        if not self._may_refuse_now():
            return None
        return self.report(self._verdict(self._ruling(), self.judge.mode))

    @property
    def expects_to_refuse(self) -> bool:
        """Whether recipients will be refused, unless one has a reason to be spared."""
        return self._envelope_refusal is not None and self.judge.mode is Mode.ENFORCE

    @property
    def may_refuse_recipients(self) -> bool:
        return self.judge.waits_for_recipient or self.reading.exit is Exit.SUSPECT

    def recipient(self, address: str) -> Verdict | None:
        address = address[-_ADDRESS_LENGTH:]
        mode = self.judge.mode_for(address)
        refusal = self._refusal_of(address, mode)
        if refusal is None:
            return None
        if len(self._refused) < _RECORDED_RECIPIENTS and address not in self._refused:
            self._refused.append(address)
        return self.report(refusal._replace(recipients=tuple(self._refused)))

    def recipient_accepted(self, address: str) -> None:
        """Note a recipient that neither we nor the MTA refused. Only those affect the message."""
        address = address[-_ADDRESS_LENGTH:]
        mode = self.judge.mode_for(address)
        denied = self.judge.deny.for_recipient(address)
        if self._mode is None or denied is None:
            self._all_recipients_denied = denied
        if self._mode is None or _SEVERITY[mode] < _SEVERITY[self._mode]:
            self._mode = mode
        if len(self.recipients) < self.judge.settings.limits.recipients:
            self.recipients[address] = None
        if shield := self._recipient_shield(address):
            self._protect(shield.reason, shield.rule)
            self._read(MAIL)

    @property
    def wants_content(self) -> bool:
        """Whether any more of the message could change the verdict."""
        return self._settled is None and self.reading.exit is None and not self._is_denied()

    @property
    def wants_copy(self) -> bool:
        """Whether the whole message may be needed once it is judged."""
        may_be_refused = (self._mode or self.judge.mode) is Mode.ENFORCE and (
            self.wants_content or self._ruling().action is Action.REJECT
        )
        return may_be_refused and self.judge.settings.store.quarantine_days > 0

    def headers(self, block: bytes) -> None:
        self._subject = subject_of(block)[:200]
        if self._is_relayed and self._settled is None:
            # The relay's client is the one to judge, just as in training.
            envelope, block = as_sent(block, self.judge.trusted)
            self.arrival.envelope = envelope._replace(sender=self.arrival.envelope.sender)
            self._apply_client_rules(envelope.client_ip)
        self.arrival.header_block = block or b"\n"
        self._read(HEADERS)

    def body(self, piece: bytes) -> None:
        if self.wants_content:
            started = time.perf_counter()
            try:
                self.arrival.feed(piece)
            except Exception:  # noqa: BLE001 - Whatever our bug, the mail must go on.
                self._fail(Reason.UNSCORED_ERROR)
            self.reading.seconds[BODY] += time.perf_counter() - started

    def finish(self, queue_id: str | None = None) -> Verdict:
        """Return the verdict on the whole message. The protocol acts on it and then reports it."""
        self._read(BODY)
        return self.verdict_so_far(queue_id)

    def verdict_so_far(self, queue_id: str | None = None) -> Verdict:
        return self._verdict(self._ruling(), self._mode or self.judge.mode, queue_id)

    def report(self, verdict: Verdict) -> Verdict:
        observer = self.judge.around.observer
        if verdict.action in self._reported:
            observer.amended(verdict)
        else:
            self._reported.add(verdict.action)
            observer.decided(verdict)
        return verdict

    def _apply_client_rules(self, address: str | None) -> None:
        if rule := self.judge.allow.for_client(address):
            self._settled = Ruling(Action.ACCEPT, Reason.ALLOW_RULE, rule)
        else:
            self._denied = self._denied or self.judge.deny.for_client(address)

    def _read(self, through: int) -> None:
        if not self.wants_content or (self._is_relayed and through < HEADERS):
            return
        try:
            self.reading.advance(through)
        except Exception:  # noqa: BLE001 - Whatever our bug, the mail must go on.
            self._fail(Reason.UNSCORED_ERROR)

    def _fail(self, reason: Reason) -> None:
        defers = self.judge.settings.on_failure == "defer"
        self._settled = Ruling(Action.DEFER if defers else Action.ACCEPT, reason)
        if reason is Reason.UNSCORED_ERROR:
            self.judge.around.observer.incident(Incident.INTERNAL_ERROR, traceback.format_exc())

    def _protect(self, reason: Reason, rule: str | None = None) -> None:
        self._shield = self._shield or Ruling(Action.TAG, reason, rule)
        self.reading.insist()

    def _is_denied(self) -> bool:
        return self._shield is None and bool(self._denied or self._all_recipients_denied)

    def _is_marked(self, key_of: marks.KeyMaker) -> bool:
        around = self.judge.around
        return len(around.marks) > 0 and around.marks.holds(
            key_of(self.arrival.envelope), around.clock()
        )

    def _may_refuse_now(self) -> bool:
        action = self._ruling().action
        if action is Action.DEFER:
            return True
        judge = self.judge
        waits = judge.waits_for_recipient or self._client.has_named_recipient
        return action is Action.REJECT and judge.mode is Mode.ENFORCE and not waits

    def _recipient_shield(self, address: str) -> Ruling | None:
        if rule := self.judge.allow.for_recipient(address):
            return Ruling(Action.TAG, Reason.ALLOW_RULE, rule)
        if address.lower().partition("@")[0] == "postmaster":  # RFC 5321 4.5.1
            return Ruling(Action.TAG, Reason.POSTMASTER)
        return None

    def _refusal_of(self, address: str, mode: Mode) -> Verdict | None:
        if self._settled is not None and self._settled.action is Action.DEFER:
            return self._verdict(self._settled, mode)
        if mode is not Mode.ENFORCE or self._recipient_shield(address):
            return None
        is_exempt = self._settled is not None and self._settled.reason not in UNSCORED
        if is_exempt or self._client.is_queued or self._is_relayed:
            return None
        if self.judge.allow.for_sender(self.arrival.envelope.sender):
            return None
        if rule := self.judge.deny.for_recipient(address):
            return self._verdict(Ruling(Action.REJECT, Reason.DENY_RULE, rule), mode)
        around = self.judge.around
        deferral = self._reason_to_defer()
        if deferral is not None or self.reading.policy is not self.judge.model.table.idle:
            key, now = marks.retry_key(self.arrival.envelope.sender or "", address), around.clock()
            if around.marks.holds(key, now):
                self.reading.insist()
                return self._envelope_refusal if self._denied else None
            if deferral is not None and len(around.marks) < marks.MAX_MARKS:
                around.marks.update([(key, now + marks.RETRY_SECONDS)])
                around.observer.marked(key, now + marks.RETRY_SECONDS)
                return self._verdict(Ruling(Action.DEFER, deferral), mode)
            if deferral is Reason.NEW_SENDER:  # We could not recognise its retry.
                self.reading.insist()
                return None
        return self._envelope_refusal

    def _reason_to_defer(self) -> Reason | None:
        refusal = self._envelope_refusal
        if refusal is None:
            if self.reading.exit is not Exit.SUSPECT or not self._allowance.is_overloaded:
                return None
        elif refusal.reason is Reason.DENY_RULE or not self.judge.settings.defer_new_senders:
            return None
        model = self.judge.model
        if senders.fingerprint(self.arrival.envelope) in model.ham_senders or model.fault:
            return None
        return Reason.UNDER_LOAD if refusal is None else Reason.NEW_SENDER

    def _ruling(self) -> Ruling:
        if self._settled is not None:
            return self._settled
        if self._is_denied():
            ruling = Ruling(
                Action.REJECT, Reason.DENY_RULE, self._denied or self._all_recipients_denied
            )
        else:
            ruling = self._model_ruling()
        return self._instead_of_refusal(ruling) if ruling.action is Action.REJECT else ruling

    def _model_ruling(self) -> Ruling:
        exit_taken, is_early = self.reading.exit, self.reading.stage < BODY
        if exit_taken is None:
            return Ruling(Action.ACCEPT, Reason.NO_OBJECTION)
        if exit_taken is Exit.OVER_FLOOR:
            return Ruling(Action.REJECT, Reason.REFUSAL_FLOOR)
        if exit_taken is Exit.CLEAR:
            return Ruling(Action.ACCEPT, Reason.EARLY_HAM if is_early else Reason.HAM)
        if is_early and self.judge.settings.refuse_under_load:
            return Ruling(Action.REJECT, Reason.EARLY_SPAM)
        return Ruling(Action.TAG, Reason.EARLY_SPAM if is_early else Reason.SPAM)

    def _instead_of_refusal(self, refusal: Ruling) -> Ruling:
        if self._shield is not None:
            return self._shield
        if self._client.is_queued:
            return Ruling(Action.TAG, Reason.ALREADY_QUEUED, refusal.rule)
        if self._is_relayed:
            return Ruling(Action.TAG, Reason.TRUSTED_RELAY, refusal.rule)
        if refusal.reason is Reason.DENY_RULE:
            return refusal
        model, block = self.judge.model, self.arrival.header_block
        if model.fault:
            return Ruling(Action.TAG, Reason.MODEL_FAULT)
        # Until its header is here, anything from a list's host may be list mail.
        if senders.neighbourhood(self.arrival.envelope) in model.list_hosts and (
            not block or senders.is_list_mail(block)
        ):
            return Ruling(Action.TAG, Reason.LIST_MAIL)
        return refusal

    def _verdict(self, ruling: Ruling, mode: Mode, queue_id: str | None = None) -> Verdict:
        action = ruling.action
        if mode is not Mode.ENFORCE and action in (Action.REJECT, Action.TAG):
            action = Action.TAG if mode is Mode.TAG else Action.ACCEPT
        reading, envelope, model = self.reading, self.arrival.envelope, self.judge.model
        is_scored = reading.stage >= 0 and self._settled is None
        acquired = len(reading.features)
        return Verdict(
            id=self.id,
            time=self.judge.around.clock(),
            protocol=self._protocol,
            action=action,
            verdict=ruling.action,
            reason=ruling.reason,
            rule=ruling.rule,
            stage=STAGE_NAMES[reading.stage] if is_scored else NO_STAGE,
            score=round(reading.score, 3) if is_scored else None,
            cost=model.costs[acquired - 1] if acquired else 0.0,
            category=None,
            mode=mode,
            budget=self._allowance.budget,
            model=model.identity,
            client_ip=envelope.client_ip or self._client.address,
            helo=envelope.helo,
            sender=envelope.sender,
            recipients=tuple(self.recipients)[:_RECORDED_RECIPIENTS],
            subject=self._subject,
            stage_seconds=tuple(reading.seconds[:acquired]),
            queue_id=queue_id and queue_id[:64],
        )
