"""DKIM's canonical forms (RFC 6376 3.4), and hashing a body a block at a time. Compiled."""

import hashlib

import cython

from accfilter.message.fields import has_lone_lf


@cython.ccall
@cython.wraparound(False)
def canonical(data: bytes, is_relaxed: cython.bint = False) -> bytes:
    """End each line with CRLF. If relaxed, make each run of blanks one space, or none at a line's end."""
    # Most of the bytes are base64 and the like, which need not be copied.
    if not ((is_relaxed and (b" " in data or b"\t" in data)) or has_lone_lf(data)):
        return data
    lines: bytearray = bytearray(2 * len(data))
    size: cython.Py_ssize_t = 0
    last: cython.uchar = 0
    place: cython.Py_ssize_t
    for place in range(len(data)):
        byte: cython.uchar = data[place]
        if byte <= ord(" "):
            if byte == ord("\n"):
                size -= last == ord("\r")
                if is_relaxed and size:
                    last = lines[size - 1]
                    size -= last == ord(" ")
                lines[size] = ord("\r")
                size += 1
            elif is_relaxed and byte in (ord(" "), ord("\t")):
                byte = ord(" ")
                size -= last == byte
        lines[size] = last = byte
        size += 1
    return bytes(memoryview(lines)[:size])


def relaxed_field(field: bytes) -> bytes:
    name, _, value = field.partition(b":")
    return name.rstrip().lower() + b":" + canonical(value.replace(b"\r\n", b""), True).strip(b" ")


@cython.cfunc
@cython.wraparound(False)
def _text_end(lines: bytes) -> cython.Py_ssize_t:
    end: cython.Py_ssize_t = len(lines)
    while lines.endswith(b"\r\n", 0, end):
        end -= 2
    return end


class BodyHash:
    def __init__(self, is_relaxed: bool) -> None:
        self._is_relaxed = is_relaxed
        self._held = b""
        """A last space or CR, whose meaning depends on what follows."""
        self._hash, self._length = hashlib.sha256(), 0
        self._through_text = self._hash.copy(), 0
        """The hash and length before the last line ends, which count only if text follows them."""

    def update(self, block: bytes) -> None:
        lines = canonical(self._held + block, self._is_relaxed)
        settled = lines.removesuffix(b"\r").removesuffix(b" ")
        self._held = lines[len(settled) :]
        self._add(settled)

    def _add(self, lines: bytes) -> None:
        if end := _text_end(lines):
            self._hash.update(memoryview(lines)[:end])
            self._through_text = self._hash.copy(), self._length + end
        self._hash.update(lines[end:])
        self._length += len(lines)

    def finish(self) -> tuple[bytes, int]:
        """Return the digest, and the length of the canonical body."""
        self._add(self._held)
        digest, length = self._through_text
        last_line_end = b"\r\n" if length or not self._is_relaxed else b""
        digest.update(last_line_end)
        return digest.digest(), length + len(last_line_end)
