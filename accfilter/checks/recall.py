"""Looking one message up in the memory, once for all of its recipients."""

import weakref
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from accfilter.checks import campaigns
from accfilter.checks.site import Site
from accfilter.common.verdict import Reason
from accfilter.message.message import BODY, HEADERS, Message
from accfilter.model.features import senders
from accfilter.state.memory import subjects
from accfilter.state.memory.sender import organisation, sender_of
from accfilter.state.memory.subjects import AUTHENTICATED, Fact, Subject

Codes = Sequence[bytes]
"""Whose word acts on one recipient's mail."""


class _OfEnvelope(NamedTuple):
    subject: Subject
    counts: int
    """The facts that bear on this message."""
    spares_as: Reason | None = None
    """Without one it is only a reason to read on."""


class _OfAddress(NamedTuple):
    address: str
    subject: Subject
    counts: int = ~0


def recall_of(message: Message, site: Site) -> "Recall":
    """Its client may take minutes to send a message, and the memory may learn of it meanwhile."""
    recall = message.lasting(Recall, site)
    if recall.memory_version != site.memory.version:
        recall.look_up()
    return recall


class Recall:
    def __init__(self, message: Message, site: Site) -> None:
        # The message keeps the recall, and a cycle would keep both until a garbage collection.
        self._message: Message = weakref.proxy(message)
        self._site, self._index = site, site.memory
        self._sender = sender_of(message)
        self._subnet = senders.subnet(message.envelope)
        self.look_up()

    def look_up(self) -> None:
        message, sender, knows = self._message, self._sender, self._index.knows
        self.memory_version = self._index.version
        self._envelope = [known for known in self._envelope_candidates() if knows(known.subject)]
        self._addresses: list[_OfAddress] = []
        self._cited: list[bytes] = []
        """These three hold only what somebody knows something of."""
        if message.stage >= HEADERS or message.is_complete:
            self._addresses = [
                known for known in self._address_candidates() if knows(known.subject)
            ]
            self._cited = [name for name in sender.cited_messages() if knows(subjects.thread(name))]

    def _envelope_candidates(self) -> Iterator[_OfEnvelope]:
        envelope, knows = self._message.envelope, self._index.knows
        if envelope.sender is None:
            return
        address, domain = self._sender.return_address, senders.sender_domain(envelope)
        if knows(of_address := subjects.address(address)):
            yield _OfEnvelope(of_address, Fact.WRITTEN, Reason.CORRESPONDENT)
            yield _OfEnvelope(subjects.address_from(address, AUTHENTICATED), Fact.HAM)
        if knows(subjects.subnet(self._subnet)):
            source = subjects.address_from(address, self._subnet)
            yield _OfEnvelope(source, Fact.HAM | Fact.SPARED, Reason.CORRECTED)
        if knows(of_domain := subjects.domain(domain)) and organisation(address):
            yield _OfEnvelope(of_domain, Fact.WRITTEN)
        for origin in (self._subnet, AUTHENTICATED):
            if knows(of_bounces := subjects.bounce_domain(domain, origin)):
                yield _OfEnvelope(of_bounces, Fact.HAM)

    def _address_candidates(self) -> Iterator[_OfAddress]:
        for address in self._sender.addresses:
            name = self._sender.identity(address)
            yield _OfAddress(address, subjects.address(name))
            if (
                name != address
            ):  # A mark on a shared service's address says nothing of its customers.
                yield _OfAddress(address, subjects.address(address), Fact.WRITTEN)

    @property
    def knows_sender(self) -> bool:
        """Whether some recipient may have a reason to spare the envelope's sender."""
        return bool(self._envelope)

    def is_expected(self, codes: Codes) -> bool:
        """Whether the content should be read before any refusal."""
        return any(
            self._index.facts(subject, codes) & counts for subject, counts, _ in self._envelope
        )

    def hangs_on_authentication(self, codes: Codes) -> bool:
        """Whether SPF or DKIM could change what is remembered of the sender."""
        telling = Fact.WRITTEN | Fact.HAM | Fact.UNAUTHENTICATED_SPAM
        return any(held & telling for _, held in self._held(codes))

    def reason_to_spare(self, codes: Codes) -> Reason | None:
        facts = self._index.facts
        for subject, counts, reason in self._envelope:
            if reason and facts(subject, codes) & counts:
                return reason
        if any(facts(subjects.thread(cited), codes) & Fact.WRITTEN for cited in self._cited):
            return Reason.THREAD
        for address, held in self._held(codes):
            if held & Fact.WRITTEN:
                return Reason.CORRESPONDENT
            if held & Fact.HAM and self._may_be_from_known_source(address, codes):
                return Reason.CORRECTED
        return None

    def _held(self, codes: Codes) -> Iterator[tuple[str, int]]:
        for address, subject, counts in self._addresses:
            if held := self._index.facts(subject, codes) & counts:
                yield address, held

    def _of_source(self, address: str, source: str, codes: Codes) -> int:
        subject = subjects.address_from(self._sender.identity(address), source)
        return self._index.facts(subject, codes)

    def _may_be_from_known_source(self, address: str, codes: Codes) -> bool:
        if self._of_source(address, self._subnet, codes) & (Fact.HAM | Fact.SPARED):
            return True
        # A look-up that failed might have shown it to be the sender who was marked.
        sender = self._sender
        is_unknown = self._site.looks_up and not sender.may_be_forged(address)
        was_authenticated = self._of_source(address, AUTHENTICATED, codes) & Fact.HAM
        return bool(was_authenticated) and (is_unknown or sender.is_authenticated(address))

    def _is_marked_ham(self, address: str, codes: Codes) -> bool:
        """Whether the message can be shown to come from the sender of one that was marked as ham."""
        sender = self._sender
        was_authenticated = self._of_source(address, AUTHENTICATED, codes) & Fact.HAM
        if was_authenticated and sender.is_authenticated(address):
            return True
        # A subnet proves nothing if strangers share it, or if the real sender has better proof.
        if self._message.dmarc_failure or (
            sender.may_be_forged(address) and (was_authenticated or sender.is_from_shared_host)
        ):
            return False
        return bool(self._of_source(address, self._subnet, codes) & Fact.HAM)

    @cached_property
    def _has_sent_ham(self) -> bool:
        """Anybody can send through free mail or a bulk mailer, so its ham vouches for no one."""
        is_known = senders.fingerprint(self._message.envelope) in self._site.model.ham_senders
        return is_known and bool(organisation(self._sender.return_address))

    @property
    def may_be_campaign(self) -> bool:
        """A known sender's mail would match copies of its own template, or its list's footer."""
        return self._index.has_campaigns and not self._has_sent_ham

    @property
    def _campaign_markers(self) -> set[bytes]:
        message = self._message
        if message.stage < BODY or not self.may_be_campaign:
            return set()
        markers = campaigns.markers
        return message.once(markers, lambda: markers(self._site, self._sender, message))

    def word(self, codes: Codes) -> Reason | None:
        """Say why the message should be accepted or tagged, whatever its score."""
        return self._word_on_sender(codes) or (
            None if self._campaign_markers.isdisjoint(codes) else Reason.CAMPAIGN
        )

    def word_on_author(self, codes: Codes) -> Reason | None:
        """Leave out what is known only of the envelope's sender, who may name any author."""
        address, _ = next(self._held(codes), ("", 0))
        is_authors = address and address in self._sender.own_addresses
        return self._word_on_sender(codes) if is_authors else None

    def _word_on_sender(self, codes: Codes) -> Reason | None:
        sender = self._sender
        # The author comes first, and stands for the message if anything is known of them.
        address, facts = next(self._held(codes), ("", 0))
        of_subnet = 0
        if may_be_marked := facts & Fact.UNAUTHENTICATED_SPAM:
            of_subnet = self._of_source(address, self._subnet, codes)
        if (facts | of_subnet) & Fact.SPAM:
            return Reason.MARKED_SPAM
        is_authenticated = bool(facts) and sender.is_authenticated(address)
        # A list or a forwarder that a user writes to vouches for itself, and not for each author.
        if facts & Fact.WRITTEN and is_authenticated and address in sender.own_addresses:
            return Reason.CORRESPONDENT
        if any(self._answers_private_message(cited, codes) for cited in self._cited):
            return Reason.THREAD
        # What was marked may have been a forgery, which must not condemn the real sender.
        if may_be_marked and of_subnet != Fact.HAM and not sender.is_vouched_for(address):
            is_real = address == sender.return_address and self._has_sent_ham
            return None if is_real and not of_subnet else Reason.MARKED_SPAM
        if facts & Fact.HAM and self._is_marked_ham(address, codes):
            return Reason.CORRECTED
        return None

    def _answers_private_message(self, cited: bytes, codes: Codes) -> bool:
        address, index = self._sender.author or self._sender.return_address, self._index
        return (
            bool(address)
            and index.facts(subjects.thread(cited, address), codes) == Fact.WRITTEN
            and not index.facts(subjects.thread(cited), self._site.anyone.codes) & Fact.LIST
            and not index.knows(subjects.mailing_list(address))
        )
