"""The memory's hash, which is BLAKE2b with a digest of 8 bytes (RFC 7693), and a sieve of digests.

A search for look-alikes hashes some 500 spellings of each stranger's domain. By way of hashlib,
most of that time goes on making objects.
"""

from typing import NamedTuple

import cython


class Subject(NamedTuple):
    bucket: int
    key: bytes


_MASK = cython.declare(cython.ulonglong, 0xFF)
_BLOCK_BYTES = cython.declare(cython.Py_ssize_t, 128)
_PARAMETERS = cython.declare(cython.ulonglong, 0x0101_0008)
"""No tree, no key, and 8 bytes of digest."""
_IV = cython.declare("unsigned long long[8]")
_IV[:] = [
    0x6A09E667F3BCC908,
    0xBB67AE8584CAA73B,
    0x3C6EF372FE94F82B,
    0xA54FF53A5F1D36F1,
    0x510E527FADE682D1,
    0x9B05688C2B3E6C1F,
    0x1F83D9ABFB41BD6B,
    0x5BE0CD19137E2179,
]
_SIGMA = cython.declare("unsigned long long[10]")
"""The order in which each round takes a block's words, one in each hexadecimal digit."""
_SIGMA[:] = [
    0x0123456789ABCDEF,
    0xEA489FD61C02B753,
    0xB8C052FDAE367194,
    0x7931DCBE265A40F8,
    0x905724AFE1BC683D,
    0x2C6A0B834D75FE19,
    0xC51FED4A0763928B,
    0xDB7EC13950F4862A,
    0x6FE9B308C2D714A5,
    0xA2847615FB9E3CD0,
]


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _rotated(word: cython.ulonglong, bits: cython.int) -> cython.ulonglong:
    return word >> bits | word << (64 - bits)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _mixed(
    a: cython.ulonglong,
    b: cython.ulonglong,
    c: cython.ulonglong,
    d: cython.ulonglong,
    x: cython.ulonglong,
    y: cython.ulonglong,
) -> tuple[cython.ulonglong, cython.ulonglong, cython.ulonglong, cython.ulonglong]:
    a += b + x
    d = _rotated(d ^ a, 32)
    c += d
    b = _rotated(b ^ c, 24)
    a += b + y
    d = _rotated(d ^ a, 16)
    c += d
    return a, _rotated(b ^ c, 63), c, d


@cython.cfunc
@cython.wraparound(False)
def _blake2b(data: bytearray) -> cython.ulonglong:
    """Return the digest, with its first byte lowest. The short names are the RFC's."""
    h = cython.declare("unsigned long long[8]")
    v = cython.declare("unsigned long long[16]")
    m = cython.declare("unsigned long long[16]")
    i: cython.Py_ssize_t
    start: cython.Py_ssize_t = 0
    for i in range(8):
        h[i] = _IV[i]
    h[0] ^= _PARAMETERS
    while True:
        end: cython.Py_ssize_t = min(start + _BLOCK_BYTES, len(data))
        for i in range(16):
            m[i] = 0
        for i in range(end - start):
            byte: cython.uchar = data[start + i]
            m[i >> 3] |= (byte & _MASK) << 8 * (i & 7)
        for i in range(8):
            v[i], v[i + 8] = h[i], _IV[i]
        v[12] ^= end
        if end == len(data):
            v[14] = ~v[14]
        for i in range(12):
            s: cython.ulonglong = _SIGMA[i % 10]
            # fmt: off
            v[0], v[4], v[8], v[12] = _mixed(v[0], v[4], v[8], v[12], m[s >> 60], m[s >> 56 & 15])
            v[1], v[5], v[9], v[13] = _mixed(v[1], v[5], v[9], v[13], m[s >> 52 & 15], m[s >> 48 & 15])
            v[2], v[6], v[10], v[14] = _mixed(v[2], v[6], v[10], v[14], m[s >> 44 & 15], m[s >> 40 & 15])
            v[3], v[7], v[11], v[15] = _mixed(v[3], v[7], v[11], v[15], m[s >> 36 & 15], m[s >> 32 & 15])
            v[0], v[5], v[10], v[15] = _mixed(v[0], v[5], v[10], v[15], m[s >> 28 & 15], m[s >> 24 & 15])
            v[1], v[6], v[11], v[12] = _mixed(v[1], v[6], v[11], v[12], m[s >> 20 & 15], m[s >> 16 & 15])
            v[2], v[7], v[8], v[13] = _mixed(v[2], v[7], v[8], v[13], m[s >> 12 & 15], m[s >> 8 & 15])
            v[3], v[4], v[9], v[14] = _mixed(v[3], v[4], v[9], v[14], m[s >> 4 & 15], m[s & 15])
            # fmt: on
        for i in range(8):
            h[i] ^= v[i] ^ v[i + 8]
        if end == len(data):
            first: cython.ulonglong = h[0]
            return first
        start = end


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _number(word: cython.ulonglong) -> cython.Py_ssize_t:
    return (word & _MASK) << 8 | word >> 8 & _MASK


@cython.cfunc
def _key(word: cython.ulonglong) -> bytes:
    key: int = word >> 16
    return key.to_bytes(6, "little")


@cython.cfunc
def _encoded(text: str) -> bytearray:
    return bytearray(text.encode("utf-8", "replace"))


def subject_of(text: str, buckets: range) -> Subject:
    """The digest's first two bytes choose the bucket, and the rest is the key."""
    word = _blake2b(_encoded(text))
    # A named tuple's own constructor takes longer than the hash.
    return tuple.__new__(Subject, (buckets[_number(word) % len(buckets)], _key(word)))


def keys_with(fact: cython.int, summary: bytes, record_bytes: cython.Py_ssize_t) -> list[bytes]:
    """A record starts with its key, and ends with a byte of facts."""
    keys: list[bytes] = []
    for end in range(record_bytes, len(summary) + 1, record_bytes):
        if summary[end - 1] & fact:
            keys.append(summary[end - record_bytes : end - record_bytes + 6])
    return keys


@cython.final
@cython.cclass
class Sieve:
    """Which first bytes occur among each bucket's keys. That rules out most digests in one step."""

    _bits: bytearray
    _buckets: cython.Py_ssize_t

    def __init__(self, buckets: int) -> None:
        self._bits, self._buckets = bytearray(32 * buckets), buckets

    def replace(self, bucket: cython.Py_ssize_t, first_bytes: bytes) -> None:
        byte: cython.uchar
        self._bits[32 * bucket : 32 * (bucket + 1)] = bytes(32)
        for byte in first_bytes:
            self._bits[32 * bucket + (byte >> 3)] |= 1 << (byte & 7)

    @cython.cfunc
    def _holds(self, word: cython.ulonglong, summaries: dict[int, bytes]) -> cython.bint:
        byte: cython.uchar = word >> 16 & _MASK
        bucket: cython.Py_ssize_t = _number(word) % self._buckets
        bits: cython.uchar = self._bits[32 * bucket + (byte >> 3)]
        return bits & 1 << (byte & 7) != 0 and _key(word) in summaries[bucket]

    def sift(
        self,
        prefix: str,
        names: list[str],
        gapped: list[tuple[str, str]],
        summaries: dict[int, bytes],
    ) -> list[str]:
        """Return the names whose digests, with the prefix, are in the buckets' summaries.

        Each of `gapped` is a start and an end, and stands for the names with a letter between them.
        """
        words = cython.declare("unsigned long long[26]")
        letter: cython.int
        start: str
        end: str
        found = [
            name for name in names if self._holds(_blake2b(_encoded(prefix + name)), summaries)
        ]
        for start, end in gapped:
            text = _encoded(prefix + start)
            gap: cython.Py_ssize_t = len(text)
            text += _encoded(" " + end)
            for letter in range(26):
                text[gap] = ord("a") + letter
                words[letter] = _blake2b(text)
            # In a loop of their own, these reads wait for the RAM side by side.
            for letter in range(26):
                if self._holds(words[letter], summaries):
                    found.append(start + chr(ord("a") + letter) + end)
        return found
