"""Lenient decoding of line ends, base64 (RFC 2045 6.8) and charsets. Never raises."""

import binascii
import codecs
import contextlib
import functools
import logging
import re
import string

import webencodings

from accfilter.message.fields import has_lone_cr

_NOT_BASE64 = bytes(set(range(256)) - set((string.ascii_letters + string.digits + "+/=").encode()))
_CR = ord("\r")
_LINE_END = re.compile(rb"\r\r?\n|\r")
_ASCII_LABELS = frozenset({"ansi_x3.4-1968", "ascii", "us-ascii"})
_COMMONEST_LABELS = frozenset({"", "us-ascii", "utf-8", "iso-8859-1", "windows-1252"})
# Labels that mail uses, but that the WHATWG Encoding Standard lacks or reads in another way.
_MAIL_ONLY_CODECS = {
    "utf-7": "utf-7",
    "unicode-1-1-utf-7": "utf-7",
    "iso-2022-kr": "iso2022_kr",
    "hz-gb-2312": "hz",
    **{page: page for page in ("cp850", "cp932", "cp936", "cp949", "cp950")},
    "iso-2022-jp": "iso2022_jp_ext",  # Python's plain codec lacks half-width katakana.
}

# It warns of a text that is only a byte-order mark, which is no concern of an operator.
logging.getLogger("bs4.dammit").setLevel(logging.ERROR)


def with_lf(data: bytes) -> bytes:
    """Return `data` with LF for every line end. CR CR LF is one, as it is for Postfix."""
    if _CR not in data:
        return data
    return _LINE_END.sub(b"\n", data) if has_lone_cr(data) else data.replace(b"\r", b"")


def decode_base64(data: bytes) -> bytes:
    """Decode what can be decoded, despite stray characters, lost padding or joined streams."""
    text, _, rest = data.partition(b"=")
    if not rest.strip(b"=\r\n"):  # Nearly all is one sound stream, which needs no cleaning.
        with contextlib.suppress(binascii.Error):
            return binascii.a2b_base64(text + b"==")
    runs = data.translate(None, _NOT_BASE64).split(b"=")
    return b"".join(
        binascii.a2b_base64((run[:-1] if len(run) % 4 == 1 else run) + b"==") for run in runs if run
    )


@functools.lru_cache(maxsize=64)
def _encoding_for(label: str) -> webencodings.Encoding | None:
    """Return None for a label that says nothing of 8-bit text."""
    label = label.strip("\"' ").lower()
    if codec := _MAIL_ONLY_CODECS.get(label):
        return webencodings.Encoding(codec, codecs.lookup(codec))
    encoding = None if label in _ASCII_LABELS else webencodings.lookup(label)
    # The "replacement" encoding discards the text, which would let a sender hide it from us.
    return encoding if encoding and encoding.name != "replacement" else None


def is_usable_label(charset: str) -> bool:
    return _encoding_for(charset) is not None


def decode_text(data: bytes, charset: str = "") -> str:
    """Decode by the charset's label, if that is of any use."""
    if charset in _COMMONEST_LABELS and data.isascii():
        return data.decode()
    encoding = _encoding_for(charset)
    if encoding is None:
        return decode_unlabelled(data)
    text: str
    text, encoding = webencodings.decode(data, encoding)
    # UTF-7 can spell half of a surrogate pair, which no log or store could write.
    return text.encode("utf-8", "replace").decode() if encoding.name == "utf-7" else text


def without_utf16(data: bytes) -> bytes:
    """Return a file that Windows saved as UTF-16 in UTF-8, and any other file as it is."""
    text, encoding = webencodings.decode(data, webencodings.UTF8)
    return data if encoding is webencodings.UTF8 else bytes(text, "utf-8")


def decode_unlabelled(data: bytes, nearby_charset: str = "") -> str:
    """Decode by the first that fits of UTF-8, the charset of other text, and Windows-1252."""
    if data.isascii():
        return data.decode()
    from bs4.dammit import UnicodeDammit  # noqa: PLC0415 - Slow to import, and seldom needed.

    nearby = _encoding_for(nearby_charset)
    # Latin-1 fits any bytes, so the library never goes on to guess from their statistics.
    candidates = ["utf-8", nearby.codec_info.name if nearby else "utf-8", "cp1252", "latin-1"]
    return UnicodeDammit(data, user_encodings=candidates).unicode_markup or ""
