"""Reading a header block (RFC 5322, 2047, 2231) with bounded work. Never raises.

A *block* has LF line ends and a LF before every field, the first included, so that one literal
search finds any field.
"""

import binascii
import email.utils
import functools
import itertools
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote_to_bytes

from accfilter.common.patterns import compile_possessive
from accfilter.message.decoding import decode_base64, decode_text, decode_unlabelled
from accfilter.message.envelope import domain_of
from accfilter.message.fields import block_end, indexed, located
from accfilter.message.tags import any_of

# Postfix's own limit for one field is 100 kB. Fields beyond this are relayed but not read.
MAX_BLOCK_BYTES = 256 * 1024
MAX_VALUE_BYTES = 2048

FIELD_VALUE = rb".*+(?:\n[ \t].*+)*+"

_ENCODED_WORD = rb"=\?([^?\s]{1,40})\?([bBqQ])\?([^?]*)\?="
_ENCODED_WORDS = re.compile(_ENCODED_WORD)
_ENCODED_RUN = re.compile(rb"%b(?:\s*%b)*" % (_ENCODED_WORD, _ENCODED_WORD))
_PARAMETER = compile_possessive(
    rb'[;\s]([A-Za-z-]++)(\*\d{1,3})?(\*)?\s*+=\s*+(?:"([^"\\]*+(?:\\.[^"\\]*+)*+)"?|([^;\s]*))'
)

_NOT_FOR_HEADERS = ("utf-16", "utf-7", "unicode", "ucs-2", "iso-2022", "hz-")
_MAX_CACHED_BYTES = 256
_MAX_NAME_BYTES = 512
_MAX_AUTHORS = 10
_MAX_SIGNERS = 5
_MAX_ADDRESS_SIDE = 256
# Newer Pythons return nothing for a malformed field unless told to be as lenient as older ones.
_LENIENT: dict[str, Any] = (
    {"strict": False} if hasattr(email.utils, "supports_strict_parsing") else {}
)
_PLAIN_ADDRESS = rb"([\w.+=#-]{1,64}+@[\w.-]{1,200}+)"
_NAME_THEN_ADDRESS = re.compile(rb'("[^"\\]*+" ?|[^"\\()<>@]*+)<%b>' % _PLAIN_ADDRESS)
_ADDRESS_THEN_COMMENT = re.compile(rb"%b(?: \(([^()\\]*+)\))?" % _PLAIN_ADDRESS)
_DISPLAY_TEXT = compile_possessive(
    rb'\(|\\.|"(?:[^"\\]|\\.)*+"|=\?[^?\s]{1,40}\?[bBqQ]\?[^?\s]*+\?='
)
_COMMENT_MARK = re.compile(rb"\\.|[()]")
_BRACKETED_ID = re.compile(rb"<([^<>]++)")
_WITHOUT_SPECIALS = bytes.maketrans(b'()<>[]@,;:\\" ', b"_" * 13)
_STRAY_MARKS = bytes.maketrans(b'()"', b"   ")
# An @ that follows `<` or a comma begins a source route (RFC 5322 4.4), not an author's domain.
_FIRST_AUTHOR_END = re.compile(rb"@(?<![<,]@) *+[^ @,;<>.]++ *+\.[^,;]*+")
_AUTHOR_END = re.compile(rb"@(?<![<,]@) *+[^ @,;<>.]++ *+\.[^,;>]*+>?")
_ANGLE_ADDRESS = re.compile(rb"<[^<>]*+")
_SOURCE_ROUTE = re.compile(rb"<@[^:]*+:")
_BARE_ADDRESS = compile_possessive(
    rb"(?<![^ <>,;:])[^ <>,;:@]++ *+@ *+[^ <>,;]++(?: *+\. *+[^ <>,;]++)*+"
)
_MAILTO = re.compile(rb"<mailto:([^>?\s]+)", re.IGNORECASE)
_SIGNER = re.compile(rb";\s*+d\s*+=\s*+([\w.-]{3,253})")
_LIST_FIELDS = (b"list-id", b"list-post", b"mailing-list", b"x-mailing-list")
# SpamAssassin's, rspamd's and bogofilter's. `Unsure`, `greylist` and `soft reject` are neither.
_VERDICT_FIELDS = frozenset(
    b"x-spam-flag x-spam-status x-spam x-spamd-result x-rspamd-action x-bogosity".split()
)
_VERDICT = re.compile(
    rb"\s*(?:default:\s*)?"
    rb"(?:(?P<spam>yes|true|spam|reject|add.header|rewrite.subject)|no|false|ham)\b",
    re.IGNORECASE,
)


def split_message(message: bytes) -> tuple[bytes, bytes]:
    """Split a message with LF line ends into its header block and its body."""
    marked = b"\n" + message[:MAX_BLOCK_BYTES]
    if (end := block_end(marked)) < 0:
        end = len(marked)
    return marked[:end], message[end + message.startswith(b"\n", end) :]


def unfolded(value: bytes) -> bytes:
    """Return the start of a value on one line, with single spaces."""
    return b" ".join(value[:MAX_VALUE_BYTES].split())


def first_lines(block: bytes, names: tuple[bytes, ...]) -> dict[bytes, bytes]:
    """Map each of these names to its first value, unfolded, in the order of the block."""
    lines: dict[bytes, bytes] = {}
    for name, value, _, _ in located(block, names):
        if name not in lines:
            lines[name] = unfolded(value)
    return lines


class FieldPicker:
    """Finds the named fields, in a block that is to be edited or read only once."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = tuple(map(str.encode, names))

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        choices = any_of(map(bytes.decode, self._names)).encode()
        return compile_possessive(rb"\n(%b)[ \t]*+:(%b)" % (choices, FIELD_VALUE))

    def first(self, block: bytes) -> dict[bytes, bytes]:
        return first_lines(block, self._names)


def decode_words(value: bytes, raw_charset: str = "") -> str:
    """Decode a field's value, with its RFC 2047 encoded words. The rest may be in `raw_charset`."""
    if value.find(b"=?") < 0:
        return decode_unlabelled(value, raw_charset)
    pieces, position = [], 0
    for run in _ENCODED_RUN.finditer(value):
        pieces.append(decode_unlabelled(value[position : run.start()], raw_charset))
        # A character may be cut between two words, so neighbours in one charset decode together.
        merged: list[tuple[bytes, bytearray]] = []
        for charset, scheme, text in _ENCODED_WORDS.findall(run[0]):
            if not merged or merged[-1][0] != charset:
                merged.append((charset, bytearray()))
            merged[-1][1].extend(
                decode_base64(text) if scheme in b"bB" else binascii.a2b_qp(text, header=True)
            )
        pieces += (
            decode_text(bytes(data), charset.partition(b"*")[0].decode("latin-1"))
            for charset, data in merged
        )
        position = run.end()
    return "".join(pieces) + decode_unlabelled(value[position:], raw_charset)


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
        found[key] = decode_text(found[key], charset.decode("latin-1")).encode()
    return found


class Mailbox(NamedTuple):
    name: str
    address: str
    """In lower case."""

    @property
    def domain(self) -> str:
        return domain_of(self.address)


def name_and_address(value: bytes, raw_charset: str = "") -> Mailbox:
    """Return the first mailbox as a mail client shows it. The value may be folded, and long."""
    read = _cached_mailbox if len(value) <= _MAX_CACHED_BYTES else _read_mailbox
    return read(value, raw_charset)


def _read_mailbox(value: bytes, raw_charset: str) -> Mailbox:
    value = b" ".join(value.split())
    # Nearly every field has one of two plain forms. Parsing those too would slow all scoring.
    if plain := _NAME_THEN_ADDRESS.fullmatch(value):
        name, address = plain[1], plain[2].decode()
    elif plain := _ADDRESS_THEN_COMMENT.fullmatch(value):
        name, address = plain[2] or b"", plain[1].decode()
    else:
        name, address = _parse_mailbox(value)
    return Mailbox(decode_words(name[:_MAX_NAME_BYTES], raw_charset).strip(' "'), address.lower())


_cached_mailbox = functools.lru_cache(maxsize=1024)(_read_mailbox)


def _parse_mailbox(value: bytes) -> tuple[bytes, str]:
    """Give `getaddresses` only the address, as it is slow on long names and recurses on comments."""
    syntax = _blank_display_text(value)
    if first_author := _FIRST_AUTHOR_END.search(syntax):
        syntax = syntax[: first_author.end()]
    # In `ann@a.example <bob@b.example>`, all that precedes the last bracketed address is a name.
    bracketed = list(_ANGLE_ADDRESS.finditer(syntax))
    if complete := [found for found in bracketed if b"@" in found[0]]:
        found, name = complete[-1], value[: complete[-1].start()]
    elif bare := _BARE_ADDRESS.search(syntax):
        found, name = bare, (value[: bare.start()] + value[bare.end() :]).strip(b' "()')
    elif bracketed:
        found, name = bracketed[-1], value[: bracketed[-1].start()]
    else:
        return value, ""
    text = b" ".join(_SOURCE_ROUTE.sub(b"<", found[0]).split())
    at = max(text.rfind(b"@"), 0)
    return name, _parse_address(text[max(at - _MAX_ADDRESS_SIDE, 0) : at + _MAX_ADDRESS_SIDE])


def _parse_address(text: bytes) -> str:
    found = [
        address for _, address in email.utils.getaddresses([decode_unlabelled(text)], **_LENIENT)
    ]
    return max(found, key=lambda address: "@" in address, default="")


def _blank_display_text(value: bytes) -> bytes:
    """Overwrite comments, quoted names and encoded words with spaces: none can hold the author."""
    syntax, position = bytearray(value), 0
    while found := _DISPLAY_TEXT.search(value, position):
        start, position = found.span()
        if found[0] == b"(":
            end = _comment_end(value, start)
            if end is None and b"@" not in syntax[:start]:
                break  # In `Ann :( <ann@example.org>`, the parenthesis is part of the name.
            position = end or len(value)
        if found[0] != b"(" and value.startswith(b"@", position):  # It is a local part, not a name.
            syntax[start:position] = found[0].translate(_WITHOUT_SPECIALS)
        else:
            syntax[start:position] = b" " * (position - start)
    return bytes(syntax).translate(_STRAY_MARKS)


def _comment_end(value: bytes, start: int) -> int | None:
    depth = 0
    for mark in _COMMENT_MARK.finditer(value, start):
        depth += (mark[0] == b"(") - (mark[0] == b")")
        if depth == 0:
            return mark.end()
    return None


def message_ids(value: bytes) -> list[bytes]:
    """Return the ids in a field, without brackets, comments or folding (RFC 5322 3.6.4, 4.5.4)."""
    kept, position = b"", 0
    while (start := value.find(b"(", position)) >= 0 and (end := _comment_end(value, start)):
        kept, position = kept + value[position:start], end
    kept = b"".join((kept + value[position:]).split())
    # Some mailers leave out the brackets, and then the whole field is one id.
    return _BRACKETED_ID.findall(kept if b"<" in kept else b"<" + kept)


def message_id(value: bytes) -> bytes:
    """Return the id in a Message-ID field's value, or b"" if it has none."""
    return next(iter(message_ids(value[:MAX_VALUE_BYTES])), b"")


def may_be_cut(block: bytes) -> bool:
    """Whether a header may go on past what was read.

    A block that is cut ends at a field's start, and loses our own Received fields, so it is shorter
    than the limit. No real header comes near half of that.
    """
    return len(block) > MAX_BLOCK_BYTES // 2


class Header:
    """A message's fields and what they say, each read once and on demand. Names are in lower case."""

    def __init__(self, block: bytes) -> None:
        self.block = block
        self._repeats: dict[bytes, list[bytes]] = {}

    @cached_property
    def fields(self) -> dict[bytes, bytes]:
        """The first value of each name, still folded and of any length, in the block's order."""
        return indexed(self.block, self._repeats)

    def values(self, name: bytes) -> list[bytes]:
        return [self.fields[name], *self._repeats.get(name, ())] if name in self.fields else []

    def line(self, name: bytes) -> bytes:
        """Return the start of the first value, unfolded, or b"" if there is none."""
        return unfolded(self.fields.get(name, b""))

    def has_any(self, names: Iterable[bytes]) -> bool:
        return not self.fields.keys().isdisjoint(names)

    def mailbox(self, name: bytes, most_bytes: int | None = None) -> Mailbox:
        return name_and_address(self.fields.get(name, b"")[:most_bytes])

    @cached_property
    def charset(self) -> str:
        """That of 8-bit text here which is not UTF-8. Mailers write it as they do the body."""
        if self.block.isascii():
            return ""
        label = parameters(self.line(b"content-type").lower()).get(b"charset", b"")
        return header_charset(label.decode("latin-1"))

    @cached_property
    def author(self) -> Mailbox:
        return name_and_address(self.fields.get(b"from", b""), self.charset)

    @cached_property
    def author_domains(self) -> tuple[str, ...]:
        """The distinct domains of all the authors in all the From fields.

        "" stands for an author who has none, and for those past the limit.
        """
        authors, fields = [], self.values(b"from")
        if len(fields) == 1 and fields[0].count(b"@") <= 1:
            return (self.author.domain,)
        for folded in fields[: _MAX_AUTHORS + 1]:
            value = b" ".join(folded.split())
            syntax = _blank_display_text(value) if value.count(b"@") > 1 else b""
            ends = [found.end() for found in _AUTHOR_END.finditer(syntax)][:-1]
            authors += [value[start:end] for start, end in itertools.pairwise([0, *ends, None])]
        domains = [name_and_address(author).domain for author in authors[:_MAX_AUTHORS]]
        return tuple(dict.fromkeys(domains + [""] * (len(authors) > _MAX_AUTHORS)))

    @property
    def reply_to(self) -> Mailbox:
        return self.mailbox(b"reply-to")

    @cached_property
    def subject(self) -> str:
        return decode_words(self.line(b"subject"), self.charset)

    @cached_property
    def message_id(self) -> bytes:
        return message_id(self.fields.get(b"message-id", b""))

    @cached_property
    def cited_ids(self) -> list[bytes]:
        """The ids of the messages that this one answers, each once and the nearest first."""
        fields, cited = self.fields, []
        if b"in-reply-to" in fields:
            cited += message_ids(fields[b"in-reply-to"][:MAX_VALUE_BYTES])
        if b"references" in fields:
            cited += reversed(message_ids(fields[b"references"][-MAX_VALUE_BYTES:]))
        return list(dict.fromkeys(cited))

    @property
    def is_list_mail(self) -> bool:
        """Whether a discussion list passed it on. Bulk senders' List-Unsubscribe does not count."""
        return self.has_any(_LIST_FIELDS)

    @cached_property
    def posting_address(self) -> str:
        """Where to write to the discussion list that passed it on, if one did (RFC 2369 3.4)."""
        found = _MAILTO.search(self.line(b"list-post"))
        return found[1].decode("utf-8", "replace") if found else ""

    @cached_property
    def claimed_signers(self) -> list[str]:
        """The domains that the first DKIM signatures name. None of them has been checked."""
        named = (_SIGNER.search(b";" + value) for value in self.values(b"dkim-signature"))
        return [found[1].decode().lower() for found in named if found][:_MAX_SIGNERS]

    @property
    def other_verdict(self) -> Literal["spam", "ham"] | None:
        """What another filter said.

        If its fields differ, spam counts: rspamd says `False` of all that it does not reject.
        """
        values = map(self.fields.__getitem__, _VERDICT_FIELDS.intersection(self.fields))
        if not (said := list(filter(None, map(_VERDICT.match, values)))):
            return None
        return "spam" if any(found["spam"] for found in said) else "ham"


NO_HEADER = Header(b"")


def header_charset(body_charset: str) -> str:
    """A header's syntax is ASCII, so it cannot be in UTF-16 or in a 7-bit charset."""
    return "" if body_charset.startswith(_NOT_FOR_HEADERS) else body_charset
