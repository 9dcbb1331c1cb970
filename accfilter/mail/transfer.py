"""Lenient decoding of line ends and of base64 (RFC 2045 6.8). Never raises."""

import binascii
import re
import string

_NOT_BASE64 = bytes(set(range(256)) - set((string.ascii_letters + string.digits + "+/=").encode()))
_CR = ord("\r")
_LINE_END = re.compile(rb"\r\r?\n|\r")


def with_lf(data: bytes) -> bytes:
    """Return `data` with LF for every line end. CR CR LF is one, as it is for Postfix."""
    if _CR not in data:
        return data
    plain = data.replace(b"\r", b"")
    return plain if len(data) - len(plain) == data.count(b"\r\n") else _LINE_END.sub(b"\n", data)


def decode_base64(data: bytes) -> bytes:
    """Decode what can be decoded, despite stray characters, lost padding or joined streams."""
    runs = data.translate(None, _NOT_BASE64).split(b"=")
    return b"".join(
        binascii.a2b_base64((run[:-1] if len(run) % 4 == 1 else run) + b"==") for run in runs if run
    )
