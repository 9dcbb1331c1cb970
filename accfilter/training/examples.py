"""A stored message reduced to what training needs."""

import re
import time
import zlib
from collections.abc import Collection
from dataclasses import dataclass

from accfilter.evidence.recorded import recorded_results
from accfilter.evidence.signals import Results
from accfilter.features import BODY, HEADERS, STAGES, Arrival, extract, senders
from accfilter.features.hashing import Hashed, hashed
from accfilter.mail.domains import registered_domain
from accfilter.mail.envelope import Envelope
from accfilter.mail.headers import author_domain
from accfilter.mail.sources import Source
from accfilter.mail.stored import StoredMail, subject_of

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
    key: str
    """The same for every copy of one message."""
    verdict_id: str | None
    evidence: Results
    """Look-ups' results, as recorded at delivery."""
    category: str = ""
    user: str = ""
    is_correction: bool = False
    weight: float = 1.0
    """Zero keeps it out of the fit. As ham it still guards the refusal floors."""

    @property
    def domain(self) -> str:
        return senders.sender_domain(self.envelope) or self.author_domain

    @property
    def sender(self) -> str:
        """Who sent it, as far as we can tell: its network, or else its domain."""
        return senders.neighbourhood(self.envelope) or self.domain


def example_of(
    source: Source, mail: StoredMail, is_spam: bool, trusted_servers: Collection[str] = ()
) -> Example:
    arrival = Arrival(mail.envelope, mail.header_block)
    features, seconds = [], []
    for index, stage in enumerate(STAGES):
        started = time.thread_time()
        if index == BODY:
            arrival.feed(mail.body)
        found = extract(index, arrival)
        features.append(hashed(found, stage.bits))
        seconds.append(time.thread_time() - started)
    receiver = _RECEIVER.search(mail.stored_block)
    return Example(
        source=source,
        is_spam=is_spam,
        envelope=mail.envelope,
        author_domain=registered_domain(author_domain(mail.header_block)),
        subject=subject_of(mail.header_block)[:80],
        arrived=mail.arrival_time(),
        is_list_mail=senders.is_list_mail(mail.header_block),
        features=features,
        checksum=zlib.crc32(features[BODY].grams.data, zlib.crc32(features[HEADERS].grams.data)),
        receiver=registered_domain(receiver[1].decode("latin-1").lower()) if receiver else "",
        seconds=seconds,
        key=mail.key(),
        verdict_id=mail.verdict_id(),
        evidence=recorded_results(mail, trusted_servers),
    )
