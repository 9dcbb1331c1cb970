"""The decision about one message, made as its SMTP dialogue goes on.

A protocol calls `connect`, `mail`, `recipient`, `headers`, `body` and `finish` in that order. The
first three return a verdict only when the client must be refused there and then. After `mail` and
before `finish` it asks for a `question`, and brings back what the look-ups found.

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
from collections.abc import Callable
from typing import TypeVar

from accfilter.config.values import Mode
from accfilter.engine import marks
from accfilter.engine.assessment import Assessment
from accfilter.engine.client import Client
from accfilter.engine.events import Incident
from accfilter.engine.judge import Allowance, Judge
from accfilter.engine.reading import Exit
from accfilter.engine.recipients import Recipients
from accfilter.engine.ruling import Ruling
from accfilter.evidence.signals import Findings, Question
from accfilter.features import BODY, CONNECT, HEADERS, MAIL, STAGE_NAMES, Arrival, senders
from accfilter.mail.envelope import MAX_FACT_LENGTH, Envelope, client_envelope
from accfilter.mail.stored import as_sent, subject_of
from accfilter.verdict import NO_STAGE, REFUSALS, UNSCORED, Action, Reason, Verdict

Input = TypeVar("Input")


class Transaction:
    def __init__(
        self, judge: Judge, protocol: str, client: Client, allowance: Allowance | None = None
    ) -> None:
        around = judge.around
        # The time comes first so that the history's index grows at its end.
        self.id = (int(around.clock()) << 40 | random.getrandbits(40)).to_bytes(9).hex()
        self.judge = judge
        self._protocol = protocol
        self._client = client
        self._allowance = allowance or around.allowance
        self.arrival = Arrival(client_envelope(client.address, client.name))
        self.assessment = Assessment(judge, self._allowance, self.arrival, client.shows_content)
        self.reading = self.assessment.reading
        self.recipients = Recipients(judge)
        self._is_relayed = judge.trusted.match(client.address) is not None
        self._settled: Ruling | None = None
        """A ruling that needs no reading."""
        self._denied: str | None = None
        self._shield: Ruling | None = None
        self._envelope_refusal: Verdict | None = None
        self._subject: str | None = None
        self._reported: tuple[Action, ...] = ()

    def connect(self) -> Verdict | None:
        self.take_client()
        if self._client.may_log_in:
            return None
        ruling = self._ruling()
        if not self._may_act_now(ruling) or self._is_pardoned(senders.pardoned_network_key):
            return None
        return self.report(self._verdict(ruling, self.judge.mode))

    def take_client(self) -> None:
        if self._client.is_local:
            self._settled = Ruling(Action.ACCEPT, Reason.LOCAL)
        elif self.judge.has_rules and self._client.address in self.judge.own_networks:
            self._settled = Ruling(Action.ACCEPT, Reason.OWN_NETWORK)
        elif self.judge.has_rules and not self._is_relayed:
            self._apply_client_rules(self._client.address)
        if self._allowance.is_shedding and self._settled is None and self._denied is None:
            self._fail(Reason.UNSCORED_OVERLOAD)
        self._read(CONNECT)

    def mail(self, helo: str | None, sender: str | None, logged_in: bool = False) -> Verdict | None:
        self.take_sender(helo, sender, logged_in)
        return self.refusal_of_sender()

    def take_sender(self, helo: str | None, sender: str | None, logged_in: bool = False) -> None:
        judge, (address, name, _, _) = self.judge, self.arrival.envelope
        helo = helo[:MAX_FACT_LENGTH] if helo and address else None
        sender = sender and sender[-MAX_FACT_LENGTH:]
        self.arrival.envelope = Envelope(address, name, helo, sender)
        if logged_in:
            self._settled = Ruling(Action.ACCEPT, Reason.LOGGED_IN)
        elif judge.has_rules and (rule := judge.allow.for_sender(sender)):
            self._protect(Ruling(Action.TAG, Reason.ALLOW_RULE, rule))
        else:
            if judge.has_rules:
                self._denied = self._denied or judge.deny.for_sender(sender)
            if self._denied is None and self._is_pardoned(senders.pardon_key):
                self._protect(Ruling(Action.TAG, Reason.CORRECTED))
        self._read(MAIL)

    def refusal_of_sender(self) -> Verdict | None:
        ruling = self._ruling()
        if ruling.action not in REFUSALS:
            return None
        refusal = self._envelope_refusal = self._verdict(ruling, Mode.ENFORCE)
        if not self._may_act_now(ruling):
            return None
        mode = self.judge.mode
        return self.report(refusal if refusal.mode is mode else refusal._replace(mode=mode))

    def question(self, stage: int) -> Question | None:
        """Return what to look up after MAIL or BODY, if anything."""
        if self.assessment.inquiry is None:
            return None
        self._read(stage)
        return self.assessment.question(stage) if self._is_up_to_the_model() else None

    def informed(self, findings: Findings) -> None:
        self._guarded(self.assessment.informed, findings)

    @property
    def client_name(self) -> str | None:
        inquiry = self.assessment.inquiry
        name = self.arrival.envelope.client_name
        return inquiry.client_name if inquiry and name is None else name

    @property
    def expects_to_refuse(self) -> bool:
        """Whether recipients will be refused, unless one has a reason to be spared."""
        return self._envelope_refusal is not None and self.judge.mode is Mode.ENFORCE

    @property
    def may_refuse_recipients(self) -> bool:
        return self.judge.waits_for_recipient or self.reading.exit is Exit.SUSPECT

    def recipient(self, address: str) -> Verdict | None:
        address = address[-MAX_FACT_LENGTH:]
        refusal = self._refusal_of(address, self.judge.mode_for(address))
        return refusal and self.report(refusal._replace(recipients=self.recipients.refuse(address)))

    def cannot_defer(self) -> None:
        """In place of `recipient`: mail that would be deferred, or be a retry, is read in full."""
        is_suspect = self.reading.exit is Exit.SUSPECT and self.judge.mode is Mode.ENFORCE
        if is_suspect or self._reason_to_defer() is Reason.NEW_SENDER:
            self.reading.insist()

    def recipient_accepted(self, address: str) -> None:
        """Note a recipient that neither we nor the MTA refused. Only those affect the message."""
        address = address[-MAX_FACT_LENGTH:]
        self.recipients.accept(address)
        if shield := self.recipients.shield(address):
            self._protect(shield)
            self._read(MAIL)

    def wants_content(self) -> bool:
        """Whether any more of the message could change the verdict."""
        return self.assessment.wants_content() and self._is_up_to_the_model()

    @property
    def wants_copy(self) -> bool:
        """Whether the whole message may be needed: to verify it, or to keep it."""
        if self.assessment.is_audited or (
            self.wants_content() and self.assessment.wants_signed_copy
        ):
            return True
        may_be_refused = self.recipients.mode is Mode.ENFORCE and (
            self.wants_content() or self._ruling().action is Action.REJECT
        )
        return may_be_refused and self.judge.settings.store.quarantine_days > 0

    def headers(self, block: bytes) -> None:
        self._guarded(self._take_header, block)
        self._read(HEADERS)

    def _take_header(self, block: bytes) -> None:
        self._subject = subject_of(block)[:200]
        if self._is_relayed and self._settled is None:
            # The relay's client is the one to judge, just as in training.
            envelope, block, _ = as_sent(block, self.judge.trusted)
            self.arrival.envelope = envelope._replace(sender=self.arrival.envelope.sender)
            self._apply_client_rules(envelope.client_ip)
        self.arrival.header_block = block or b"\n"
        # A list's host was spared until now, so with its content here that may as well decide.
        if self.reading.exit is Exit.OVER_FLOOR and self._is_from_list_host():
            self.reading.insist()

    def _is_from_list_host(self) -> bool:
        return senders.neighbourhood(self.arrival.envelope) in self.judge.model.list_hosts

    def body(self, piece: bytes) -> None:
        if piece and self.wants_content():
            started = time.perf_counter()
            self._guarded(self.arrival.feed, piece)
            self.reading.seconds[BODY] += time.perf_counter() - started

    def finish(self, queue_id: str | None = None) -> Verdict:
        """Return the verdict on the whole message. The protocol acts on it and then reports it."""
        self._read(BODY)
        if self._is_up_to_the_model():
            self._guarded(self.assessment.conclude, self.recipients.overlay())
        return self.verdict_so_far(queue_id)

    def verdict_so_far(self, queue_id: str | None = None) -> Verdict:
        return self._verdict(self._ruling(), self.recipients.mode, queue_id)

    def report(self, verdict: Verdict) -> Verdict:
        observer = self.judge.around.observer
        if verdict.action in self._reported:
            observer.amended(verdict)
        else:
            self._reported += (verdict.action,)
            observer.decided(verdict)
        return verdict

    def _apply_client_rules(self, address: str | None) -> None:
        if rule := self.judge.allow.for_client(address):
            self._settled = Ruling(Action.ACCEPT, Reason.ALLOW_RULE, rule)
        else:
            self._denied = self._denied or self.judge.deny.for_client(address)

    def _read(self, through: int) -> None:
        if self._is_up_to_the_model() and not (self._is_relayed and through < HEADERS):
            self._guarded(self.assessment.advance, through)

    def _guarded(self, step: Callable[[Input], None], given: Input) -> None:
        try:
            step(given)
        except Exception:  # noqa: BLE001 - Whatever our bug, the mail must go on.
            self._fail(Reason.UNSCORED_ERROR)
            self.judge.around.observer.incident(Incident.INTERNAL_ERROR, traceback.format_exc())

    def _fail(self, reason: Reason) -> None:
        self._settled = Ruling(
            Action.DEFER if self.judge.defers_on_failure else Action.ACCEPT, reason
        )

    def _protect(self, shield: Ruling) -> None:
        self._shield = self._shield or shield
        self.reading.insist()

    def _is_up_to_the_model(self) -> bool:
        is_denied = self._shield is None and (self._denied or self.recipients.denied)
        return self._settled is None and not is_denied

    def _is_pardoned(self, key_of: marks.KeyMaker) -> bool:
        around = self.judge.around
        if not around.marks.has_pardons:
            return False
        return around.marks.holds(key_of(self.arrival.envelope), around.clock())

    def _may_act_now(self, ruling: Ruling) -> bool:
        if ruling.action not in REFUSALS:
            return False
        if ruling.action is Action.DEFER:
            return True
        waits = self.judge.waits_for_recipient or self._client.is_answered_late
        return self.judge.mode is Mode.ENFORCE and not waits

    def _refusal_of(self, address: str, mode: Mode) -> Verdict | None:
        if self._settled is not None and self._settled.action is Action.DEFER:
            return self._verdict(self._settled, mode)
        if mode is not Mode.ENFORCE or self.recipients.shield(address):
            return None
        is_exempt = self._settled is not None and self._settled.reason not in UNSCORED
        if is_exempt or self._client.is_queued or self._is_relayed:
            return None
        if self.judge.allow.for_sender(self.arrival.envelope.sender):
            return None
        if rule := self.judge.deny.for_recipient(address):
            return self._verdict(Ruling(Action.REJECT, Reason.DENY_RULE, rule), mode)
        deferral = self._reason_to_defer()
        if self._denied or (deferral is None and self._allowance.budget >= 1):
            return self._envelope_refusal
        around, envelope = self.judge.around, self.arrival.envelope
        key, now = marks.retry_key(envelope.sender or "", address), around.clock()
        is_retry = around.marks.holds(key, now)
        if deferral is None and not is_retry:
            return self._envelope_refusal
        is_known = senders.fingerprint(envelope) in self.judge.model.ham_senders
        # With no room for a mark, we could not recognise the retry.
        if deferral and not (is_retry or is_known) and len(around.marks) < marks.MAX_MARKS:
            around.marks.update([(key, now + marks.RETRY_SECONDS)])
            around.observer.marked(key, now + marks.RETRY_SECONDS)
            return self._verdict(Ruling(Action.DEFER, deferral), mode)
        if is_retry or is_known or deferral is Reason.NEW_SENDER:
            self.reading.insist()
        return None

    def _reason_to_defer(self) -> Reason | None:
        if self._envelope_refusal is not None:
            return Reason.NEW_SENDER if self.judge.settings.defer_new_senders else None
        is_suspect = self.reading.exit is Exit.SUSPECT and not self.judge.model.fault
        return Reason.UNDER_LOAD if is_suspect and self._allowance.is_overloaded else None

    def _ruling(self) -> Ruling:
        if self._settled is not None:
            return self._settled
        rule = None if self._shield else self._denied or self.recipients.denied
        ruling = Ruling(Action.REJECT, Reason.DENY_RULE, rule) if rule else self.assessment.ruling()
        return self._instead_of_refusal(ruling) if ruling.action is Action.REJECT else ruling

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
        if self._is_from_list_host() and (not block or senders.is_list_mail(block)):
            return Ruling(Action.TAG, Reason.LIST_MAIL)
        return refusal

    def _verdict(self, ruling: Ruling, mode: Mode, queue_id: str | None = None) -> Verdict:
        action, reason, rule = ruling
        if mode is not Mode.ENFORCE and action in (Action.REJECT, Action.TAG):
            action = Action.TAG if mode is Mode.TAG else Action.ACCEPT
        judge, assessment, reading = self.judge, self.assessment, self.reading
        address, _, helo, sender = self.arrival.envelope
        stage, score, category = NO_STAGE, None, None
        if reading.stage >= 0 and self._settled is None:
            stage, score = STAGE_NAMES[reading.stage], round(assessment.score * 1000) / 1000
            category = assessment.category
        # By position, since naming this many fields takes as long as scoring a client.
        return Verdict(
            self.id,
            judge.around.clock(),
            self._protocol,
            action,
            ruling.action,
            reason,
            rule,
            stage,
            score,
            assessment.cost,
            category,
            mode,
            self._allowance.budget,
            judge.model.identity,
            address or self._client.address,
            helo,
            sender,
            self.recipients.recorded(),
            self._subject,
            tuple(reading.seconds[: len(reading.features)]),
            queue_id and queue_id[:64],
            None,
            dict(assessment.inquiry.results) if assessment.inquiry else None,
            assessment.is_audited,
        )
