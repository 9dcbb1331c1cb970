"""A process's copy of the memory's summaries, so that no message waits for the store.

A summary is searched where it lies, with `bytes.find`. As Python objects, a million correspondents
would take ten times the room.
"""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence

from accfilter.state.memory.buckets import REPUTATION_STEPS
from accfilter.state.memory.choices import Choices
from accfilter.state.memory.digests import Sieve, keys_with
from accfilter.state.memory.fingerprints import (
    SIGNATURE_BYTES,
    SIGNATURE_KEY_BYTES,
    Fingerprint,
    signature_subject,
)
from accfilter.state.memory.subjects import (
    ANY_CORRESPONDENT,
    CAMPAIGN_BUCKETS,
    DOMAIN,
    FACT_BUCKETS,
    KEY_BYTES,
    REPUTATION_BUCKETS,
    Fact,
    Subject,
)
from accfilter.state.memory.users import CODE_BYTES

_FACT_BYTES = KEY_BYTES + CODE_BYTES + 1


class MemoryIndex:
    def __init__(self, is_complete: bool = True) -> None:
        self.summaries: dict[int, bytes] = {}
        self.is_complete = is_complete
        """Until it is, any sender may be a correspondent."""
        self.has_correspondents = self.has_reputations = self.has_campaigns = False
        self.choices = Choices()
        self._sieve = Sieve(len(FACT_BUCKETS))
        self.version = 0
        """It rises with each update, so that what was worked out from the last is known to be old."""
        self.written_version = 0
        """The same, but only when users have written to somebody new, or that has been forgotten."""

    def update(self, summaries: Mapping[int, bytes]) -> None:
        has_written = False
        for bucket, summary in summaries.items():
            if bucket in FACT_BUCKETS:
                self._sieve.replace(bucket, summary[::_FACT_BYTES])
                has_written = has_written or (
                    keys_with(Fact.WRITTEN, summary, _FACT_BYTES)
                    != keys_with(Fact.WRITTEN, self.summaries.get(bucket, b""), _FACT_BYTES)
                )
            if summary:
                self.summaries[bucket] = summary
                self.has_reputations |= bucket in REPUTATION_BUCKETS
                self.has_campaigns |= bucket in CAMPAIGN_BUCKETS
            else:
                self.summaries.pop(bucket, None)
        self.choices.update(summaries)
        self.version += bool(summaries)
        self.written_version += has_written
        self.has_correspondents = self.knows(ANY_CORRESPONDENT)

    def knows(self, subject: Subject) -> bool:
        """Whether anybody has an entry on it."""
        bucket, key = subject
        return self.summaries.get(bucket, b"").find(key) >= 0

    def known_domains(self, names: list[str], gapped: list[tuple[str, str]]) -> list[str]:
        """Each of `gapped` is a start and an end, with any letter between them."""
        return self._sieve.sift(DOMAIN, names, gapped, self.summaries)

    def facts(self, subject: Subject, codes: Sequence[bytes]) -> int:
        """Return the `Fact` bits of the first of these users who has any."""
        bucket, key = subject
        summary = self.summaries.get(bucket, b"")
        if (start := summary.find(key)) >= 0:
            for code in codes:
                if (place := summary.find(key + code, start)) >= 0:
                    return summary[place + KEY_BYTES + CODE_BYTES]
        return 0

    def anyones_facts(self, subject: Subject) -> int:
        if not self.knows(subject):
            return 0
        rests = self._rests(subject, CODE_BYTES + 1)
        return functools.reduce(operator.or_, (rest[-1] for rest in rests), 0)

    def reputation(self, subject: Subject, codes: Sequence[bytes]) -> float:
        byte = self.facts(subject, codes)
        return (byte - 256 if byte > 127 else byte) / REPUTATION_STEPS

    def near_copies(self, fingerprint: Fingerprint) -> Iterator[tuple[bytes, bytes]]:
        """Yield the user's code and the signature of each near copy."""
        bands = filter(self.knows, fingerprint.bands)
        keys = {key for band in bands for key in self._rests(band, SIGNATURE_KEY_BYTES)}
        for key in keys:
            for rest in self._rests(signature_subject(key), CODE_BYTES + SIGNATURE_BYTES):
                if fingerprint.is_near(rest[CODE_BYTES:]):
                    yield rest[:CODE_BYTES], rest[CODE_BYTES:]

    def _rests(self, subject: Subject, size: int) -> Iterator[bytes]:
        """Yield what follows the key in each of a subject's records."""
        bucket, key = subject
        summary, place = self.summaries.get(bucket, b""), -1
        while (place := summary.find(key, place + 1)) >= 0:
            if place % (len(key) + size) == 0:  # So short a key also occurs inside other records.
                yield summary[place + len(key) : place + len(key) + size]
