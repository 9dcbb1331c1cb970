"""Features, one module a stage. Training and every protocol reach them through `extract`."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from accfilter.features import body, connect, headers, mail
from accfilter.features.hashing import Features, Hashed, hashed
from accfilter.mail.envelope import Envelope
from accfilter.mail.mime import BodyScanner

# Saved weights mean something only to the extractor that made them. Any change to what `extract`
# returns needs a new version, with the old extractor kept for old models.
FEATURE_VERSION = 1


class Stage(NamedTuple):
    name: str
    bits: int
    """Its table of weights has 2**bits slots."""
    token_value: float
    """What one token counts for, where the whole of the running text counts for 1."""


STAGES = (
    Stage("connect", 18, 0.3),
    Stage("mail", 17, 0.25),
    Stage("headers", 18, 0.1),
    Stage("body", 19, 0.04),
)
CONNECT, MAIL, HEADERS, BODY = range(len(STAGES))
STAGE_NAMES = tuple(stage.name for stage in STAGES)


@dataclass(slots=True)
class Arrival:
    """As much of a transaction as has arrived."""

    envelope: Envelope
    header_block: bytes = b""
    scanner: BodyScanner | None = None
    link_domains: tuple[str, ...] = ()
    """Known once the body's features are."""

    def feed(self, piece: bytes) -> None:
        if self.scanner is None:
            self.scanner = BodyScanner(self.header_block)
        self.scanner.feed(piece)


def extract(stage: int, arrival: Arrival) -> Features:
    if stage == CONNECT:
        return connect.extract(arrival.envelope)
    if stage == MAIL:
        return mail.extract(arrival.envelope)
    if stage == HEADERS:
        return headers.extract(arrival.envelope, arrival.header_block)
    scanner = arrival.scanner or BodyScanner(arrival.header_block)
    features, arrival.link_domains = body.extract(scanner.finish())
    return features


def acquire(stage: int, arrival: Arrival) -> Hashed:
    if stage <= MAIL:
        return _hashed_envelope(stage, arrival.envelope)
    return hashed(extract(stage, arrival), STAGES[stage].bits)


@functools.lru_cache(maxsize=512)
def _hashed_envelope(stage: int, envelope: Envelope) -> Hashed:
    """Lists and floods bring the same client again and again."""
    return hashed((mail if stage else connect).extract(envelope), STAGES[stage].bits)
