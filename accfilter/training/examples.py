"""A stored message reduced to what training needs."""

import re
import time
import zlib
from dataclasses import dataclass

from accfilter.features import BODY, HEADERS, STAGES, Arrival, extract, senders
from accfilter.features.hashing import Hashed, hashed
from accfilter.features.names import registered_domain
from accfilter.mail.envelope import Envelope, domain_of
from accfilter.mail.headers import FieldPicker, name_and_address
from accfilter.mail.sources import Source
from accfilter.mail.stored import StoredMail, subject_of

_FROM = FieldPicker(["from"])
_RECEIVER = re.compile(rb"\nReceived:(?:[^\n]|\n[ \t]){0,300}?(?<=\s)by\s+([\w-]+\.[\w.-]+)")


@dataclass(slots=True)
class Example:
    source: Source
    is_spam: bool
    envelope: Envelope
    author_domain: str
    subject: str
    arrived: float | None
    is_list_mail: bool
    features: list[Hashed]
    checksum: int
    """Equal for duplicates."""
    receiver: str
    """The domain of the server that stored it."""
    seconds: list[float]
    """CPU time spent on each stage's features."""
    weight: float = 1.0
    """Zero keeps it out of the fit. As ham it still guards the refusal floors."""

    @property
    def domain(self) -> str:
        return senders.sender_domain(self.envelope) or self.author_domain

    @property
    def sender(self) -> str:
        """Who sent it, as far as we can tell: its network, or else its domain."""
        return senders.neighbourhood(self.envelope) or self.domain


def example_of(source: Source, mail: StoredMail, is_spam: bool) -> Example:
    arrival = Arrival(mail.envelope, mail.header_block)
    features, seconds = [], []
    for index, stage in enumerate(STAGES):
        started = time.thread_time()
        if index == BODY:
            arrival.feed(mail.body)
        found = extract(index, arrival)
        features.append(hashed(found, stage.bits))
        seconds.append(time.thread_time() - started)
    author = name_and_address(_FROM.first(mail.header_block).get(b"from", b"")[:512])[1]
    receiver = _RECEIVER.search(mail.stored_block)
    return Example(
        source=source,
        is_spam=is_spam,
        envelope=mail.envelope,
        author_domain=registered_domain(domain_of(author)),
        subject=subject_of(mail.header_block)[:80],
        arrived=mail.arrival_time(),
        is_list_mail=senders.is_list_mail(mail.header_block),
        features=features,
        checksum=zlib.crc32(features[BODY].grams.data, zlib.crc32(features[HEADERS].grams.data)),
        receiver=registered_domain(receiver[1].decode("latin-1").lower()) if receiver else "",
        seconds=seconds,
    )
