"""Who a message says that it is from, and how much of that a forger could not have arranged."""

import re
import weakref
from functools import cached_property

from accfilter.evidence.signals import UNKNOWN
from accfilter.message.domains import is_aligned, is_signed_by_all
from accfilter.message.envelope import MAX_FACT_LENGTH, domain_of
from accfilter.message.headers import Mailbox
from accfilter.message.message import Message
from accfilter.model.features import senders
from accfilter.model.traits.standing import MAX_HOST_LENGTH, Standing, standing, standing_of
from accfilter.state.memory import subjects
from accfilter.state.memory.subjects import Subject, outside_address

_VIA = re.compile(r"\S[\s(]+(?:via|on behalf of)\s", re.IGNORECASE)
_NO_REPLY = re.compile(r"(?:no|not|dont)[-_.]?reply[^@]*@")
_MOST_CITED = 8


def organisation(address: str) -> str:
    """Return an address's registered domain, or "" if strangers to each other share it."""
    known = standing_of(address)
    is_shared = known.free_mail or known.service or known.free_subdomain
    return "" if is_shared else known.domain


def _remembered_as(mailbox: Mailbox) -> str:
    address = mailbox.address[-MAX_FACT_LENGTH:]
    return outside_address(address) if "@" in address else ""


class Sender:
    """Its addresses are in the form in which the memory keeps them."""

    def __init__(self, message: Message) -> None:
        self._message = message
        self.envelope, self.header = message.envelope, message.header
        self.return_address = outside_address(self.envelope.sender or "")

    @cached_property
    def author(self) -> str:
        return _remembered_as(self.header.author)

    @property
    def reply_address(self) -> str:
        return _remembered_as(self.header.reply_to)

    @property
    def author_standing(self) -> Standing:
        return standing_of(self.author)

    @property
    def owner(self) -> str:
        """The author's organisation, or else the author's address, where strangers share a domain."""
        return organisation(self.author) or self.author

    @cached_property
    def customer(self) -> str:
        """For whom a shared service wrote it, as with a file share or a signing request, or "".

        All such mail has one From address. The customer is in Reply-To, or else in From's name.
        """
        known = self.author_standing
        if not self.author or known.free_mail:
            return ""
        # Stored marks have the name as it reads without the body's charset.
        name = self.header.mailbox(b"from").name
        names_customer = known.service or _VIA.search(name)
        if reply_to := self.reply_address:
            # A reply address at the service itself, or at a bulk mailer, is new in each message.
            theirs = standing_of(reply_to)
            is_elsewhere = theirs.domain != known.domain and not theirs.service
            if is_elsewhere and (
                names_customer or known.well_known or _NO_REPLY.search(self.author)
            ):
                return reply_to
        return name.casefold() if names_customer else ""

    def identity(self, address: str) -> str:
        """Return the name under which people's marks on one of `addresses` are kept."""
        is_shared = address == self.author and self.customer
        return f"{address} for {self.customer}" if is_shared else address

    @cached_property
    def addresses(self) -> list[str]:
        """The author and the envelope's sender."""
        return list(filter(None, dict.fromkeys((self.author, self.return_address))))

    @property
    def own_addresses(self) -> list[str]:
        """Leave out the envelope's sender if it is a list or a service, which carries others' mail."""
        is_at_author = is_aligned(domain_of(self.author), domain_of(self.return_address))
        is_authors = is_at_author and not (self.posting_address or self.customer)
        return self.addresses if is_authors or not self.author else [self.author]

    @property
    def posting_address(self) -> str:
        return outside_address(self.header.posting_address)

    def is_authenticated(self, address: str) -> bool:
        """Whether SPF or DKIM vouches for one of `addresses`."""
        if address == self.return_address and self._message.passes_spf:
            return True
        return address == self.author and self._message.is_author_authenticated

    def may_be_forged(self, address: str) -> bool:
        """Whether both checks were made, and neither vouched for the address."""
        results = (self._message.evidence.get(check, UNKNOWN) for check in ("spf", "dkim"))
        return UNKNOWN not in results and not self.is_authenticated(address)

    @property
    def author_domain(self) -> str:
        return self.author_standing.domain

    def is_vouched_for(self, address: str) -> bool:
        """A client's name counts too, since the MTA has checked that it leads back to the client."""
        name = self.envelope.client_name
        return bool(name and is_aligned(name, domain_of(address))) or self.is_authenticated(address)

    @property
    def has_unchecked_signature(self) -> bool:
        """Whether it claims a signature of its author's that nobody has tried to verify."""
        if self._message.signers or self._message.evidence.get("dkim", UNKNOWN) != UNKNOWN:
            return False
        return is_signed_by_all(self.header.claimed_signers, [domain_of(self.author)])

    def reputation_subjects(self) -> dict[str, Subject]:
        """The most telling comes first. Shared hosts, services, free mail and lists earn none."""
        if b"list-post" in self.header.fields or self.customer:
            return {}
        names = {
            "dkim": self._message.is_signed_by_author and organisation(self.author),
            "spf": self._message.passes_spf and organisation(self.return_address),
            "subnet": not self.is_from_shared_host and senders.subnet(self.envelope),
        }
        return {kind: subjects.reputation(kind, name) for kind, name in names.items() if name}

    def cited_messages(self) -> list[bytes]:
        """Return the Message-IDs that it answers, the nearest first."""
        return self.header.cited_ids[:_MOST_CITED]

    @property
    def message_id(self) -> bytes:
        return self.header.message_id

    @property
    def is_from_shared_host(self) -> bool:
        host = standing((self.envelope.client_name or "")[-MAX_HOST_LENGTH:])
        if host.service or host.well_known or standing(host.domain).free_mail:
            return True
        return self._message.passes_spf and not organisation(self.return_address)


def sender_of(message: Message) -> Sender:
    return message.lasting(_new_sender)


def _new_sender(message: Message) -> Sender:
    # The message keeps the sender, and a cycle would keep both until the next garbage collection.
    return Sender(weakref.proxy(message))
