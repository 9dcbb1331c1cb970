"""Reading a header block (RFC 5322, 2047, 2231) with bounded work. Never raises.

A *block* has LF line ends and a LF before every field, the first included, so that one literal
search finds any field.
"""

import binascii
import itertools
import re
from collections.abc import Iterable
from urllib.parse import unquote_to_bytes

from accfilter.mail import charsets
from accfilter.mail.envelope import domain_of
from accfilter.mail.transfer import decode_base64

# Postfix's own limit for one field is 100 kB. Fields beyond this are relayed but not read.
MAX_BLOCK_BYTES = 256 * 1024
MAX_VALUE_BYTES = 2048

FIELD_VALUE = rb".*+(?:\n[ \t].*+)*+"
# As in Postfix, the header ends at the first line that is not a field, blank or not.
BLOCK_END = re.compile(rb"\n(?![ \t]|[!-9;-~]++[ \t]*+:)")

_ENCODED_WORD = rb"=\?([^?\s]{1,40})\?([bBqQ])\?([^?]*)\?="
_ENCODED_WORDS = re.compile(_ENCODED_WORD)
_ENCODED_RUN = re.compile(rb"%b(?:\s*%b)*" % (_ENCODED_WORD, _ENCODED_WORD))
_PARAMETER = re.compile(
    rb'[;\s]([A-Za-z-]++)(\*\d{1,3})?(\*)?\s*+=\s*+(?:"((?:[^"\\]|\\.)*+)"?|([^;\s]*))'
)
_ANGLE_ADDRESS = re.compile(r"<([^<>]*)>[^<>]*$")
_BARE_ADDRESS = re.compile(r"""(?<![^\s<>(),;"])[^\s<>(),;"@]++@[^\s<>(),;"]+""")


def split_message(message: bytes) -> tuple[bytes, bytes]:
    """Split a message with LF line ends into its header block and its body."""
    marked = b"\n" + message[:MAX_BLOCK_BYTES]
    found = BLOCK_END.search(marked)
    end = found.start() if found else len(marked)
    return marked[:end], message[end + message.startswith(b"\n", end) :]


class FieldPicker:
    """Finds the named fields of a block in one pass."""

    def __init__(self, names: Iterable[str]) -> None:
        # `re` skips a choice by its first letter at once, unless that letter ignores case.
        choices = "|".join(
            f"[{initial}{initial.upper()}](?i:{'|'.join(name[1:] for name in group)})"
            for initial, group in itertools.groupby(sorted(names), lambda name: name[0])
        )
        self.pattern = re.compile(rb"\n(%b)[ \t]*+:(%b)" % (choices.encode(), FIELD_VALUE))

    def first(self, block: bytes) -> dict[bytes, bytes]:
        """Map each lower-case name to its first value, unfolded, in the order of the block."""
        fields: dict[bytes, bytes] = {}
        for name, value in self.pattern.findall(block):
            if (key := name.lower()) not in fields:
                fields[key] = b" ".join(value[:MAX_VALUE_BYTES].split())
        return fields


def decode_words(value: bytes) -> str:
    """Decode a field's value, with its RFC 2047 encoded words."""
    if value.find(b"=?") < 0:
        return value.decode() if value.isascii() else charsets.decode(value)
    pieces, position = [], 0
    for run in _ENCODED_RUN.finditer(value):
        pieces.append(charsets.decode(value[position : run.start()]))
        # A character may be cut between two words, so neighbours in one charset decode together.
        merged: list[tuple[bytes, bytearray]] = []
        for charset, scheme, text in _ENCODED_WORDS.findall(run[0]):
            if not merged or merged[-1][0] != charset:
                merged.append((charset, bytearray()))
            merged[-1][1].extend(
                decode_base64(text) if scheme in b"bB" else binascii.a2b_qp(text, header=True)
            )
        pieces += (
            charsets.decode(bytes(data), charset.partition(b"*")[0].decode("latin-1"))
            for charset, data in merged
        )
        position = run.end()
    return "".join(pieces) + charsets.decode(value[position:])


def parameters(value: bytes) -> dict[bytes, bytes]:
    """Return a MIME field's parameters, with RFC 2231 pieces joined and turned into UTF-8."""
    found: dict[bytes, bytes] = {}
    charset_of: dict[bytes, bytes] = {}
    for name, piece, extended, quoted, bare in _PARAMETER.findall(value):
        key, text = name.lower(), quoted or bare
        if extended:
            if text.count(b"'") >= 2 and key not in charset_of:
                charset_of[key], _, text = text.split(b"'", 2)
                found.pop(key, None)
            text = unquote_to_bytes(text)
        found[key] = found.get(key, b"") + text if piece else found.get(key, text)
    for key, charset in charset_of.items():
        found[key] = charsets.decode(found[key], charset.decode("latin-1")).encode()
    return found


def name_and_address(value: bytes) -> tuple[str, str]:
    """Split an originator field into its decoded display name and its lower-case address."""
    text = decode_words(value)
    if angled := _ANGLE_ADDRESS.search(text):
        return text[: angled.start()].strip(' "'), angled[1].strip().lower()
    if bare := _BARE_ADDRESS.search(text):
        return (text[: bare.start()] + text[bare.end() :]).strip(' "()'), bare[0].lower()
    return text, ""


_FROM = FieldPicker(["from"])


def author_domain(block: bytes) -> str:
    return domain_of(name_and_address(_FROM.first(block).get(b"from", b"")[:512])[1])
