"""Milter packets: a 32-bit length, a command byte, then data whose strings end in NUL. No I/O."""

import struct
from collections.abc import Mapping
from typing import NamedTuple

import cython

from accfilter.protocols.adapter import ProtocolError

VERSION = 6
# A body chunk has 64 kB at most, and Postfix cuts a header field at 100 kB unless told otherwise.
MAX_PACKET_BYTES = 1024 * 1024

OPTIONS, MACROS, CONNECT, HELO, MAIL, RCPT, DATA = b"ODCHMRT"
HEADER, END_OF_HEADERS, BODY, END, UNKNOWN, ABORT, QUIT, NEXT_CLIENT = b"LNBEUAQK"
CONTINUE, ACCEPT, SKIP, TEMPFAIL, REPLY, INSERT_FIELD, CHANGE_FIELD, HOLD = b"castyimq"
DISCARD, ADD_RECIPIENT, REMOVE_RECIPIENT = b"d+-"
MAY_ADD_RECIPIENTS, MAY_REMOVE_RECIPIENTS = 0x04, 0x08

MAY_ADD_FIELDS, MAY_CHANGE_FIELDS, MAY_HOLD, MAY_CHOOSE_MACROS = 0x01, 0x10, 0x20, 0x100
CAN_SKIP, KEEPS_LEADING_SPACE = 0x400, 0x100000
NOT_SENT = {HELO: 0x02, BODY: 0x10, END_OF_HEADERS: 0x40, UNKNOWN: 0x100, DATA: 0x200}
NOT_ANSWERED = {
    HEADER: 0x80,
    CONNECT: 0x1000,
    HELO: 0x2000,
    MAIL: 0x4000,
    RCPT: 0x8000,
    DATA: 0x10000,
    UNKNOWN: 0x20000,
    END_OF_HEADERS: 0x40000,
    BODY: 0x80000,
}
MACRO_STAGES = {CONNECT: 0, HELO: 1, MAIL: 2, RCPT: 3, DATA: 4, END: 5, END_OF_HEADERS: 6}

_HEAD = struct.Struct(">IB")
_OPTIONS = struct.Struct(">III")

Packet = tuple[int, bytes]


class Options(NamedTuple):
    version: int
    actions: int
    flags: int


class Peer(NamedTuple):
    name: str
    address: str | None
    port: int


class Decoder:
    """Cuts a byte stream into packets."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._missing = 0

    def packets(self, data: bytes) -> list[Packet]:
        """Return the packets that are now whole."""
        if self._pieces:
            self._pieces.append(data)
            self._missing -= len(data)
            if self._missing > 0:  # Joining for every piece of a large packet would be quadratic.
                return []
            data, self._pieces = b"".join(self._pieces), []
        found: list[Packet] = []
        position: cython.Py_ssize_t = 0
        size: cython.Py_ssize_t = len(data)
        self._missing = 0
        while position + 5 <= size:
            length: cython.longlong = 0
            for place in range(position, position + 4):
                byte: cython.uchar = data[place]
                length = length << 8 | byte
            if not 0 < length <= MAX_PACKET_BYTES:
                raise ProtocolError(
                    f"a milter packet of {length} bytes; is the peer a mail server?"
                )
            end: cython.Py_ssize_t = position + 4 + length
            if end > size:
                self._missing = end - size
                break
            found.append((data[position + 4], data[position + 5 : end]))
            position = end
        if position < size:
            self._pieces.append(data[position:])
        return found


def packet(command: int, data: bytes = b"") -> bytes:
    return _HEAD.pack(len(data) + 1, command) + data


def strings(*values: str) -> bytes:
    return ("\0".join(values) + "\0").encode("utf-8", "replace")


def first_string(data: bytes) -> str:
    return data.partition(b"\0")[0].decode("utf-8", "replace")


def options(chosen: Options, macros: Mapping[int, str] | None = None) -> bytes:
    lists = [
        MACRO_STAGES[event].to_bytes(4) + strings(names) for event, names in (macros or {}).items()
    ]
    return packet(OPTIONS, _OPTIONS.pack(*chosen) + b"".join(lists))


def parse_options(data: bytes) -> Options:
    if len(data) < _OPTIONS.size:
        raise ProtocolError("a milter negotiation that is too short")
    return Options(*_OPTIONS.unpack_from(data))


def parse_macros(data: bytes) -> dict[str, str]:
    """Read the pairs after the event's letter. Braces are optional, and a stray value is dropped."""
    words = iter(data[1:].translate(None, b"{}").decode("utf-8", "replace").split("\0"))
    return dict(zip(words, words, strict=False))


def header_lines(payloads: list[bytes], colon: bytes) -> bytes:
    return b"\n".join([data[:-1].replace(b"\0", colon, 1) for data in payloads])


def fields_named(names: frozenset[bytes], payloads: list[bytes]) -> list[bytes]:
    """The names are in lower case."""
    return [data for data in payloads if data.partition(b"\0")[0].lower() in names]


def connect(peer: Peer) -> bytes:
    if peer.address is None:
        return packet(CONNECT, strings(peer.name) + b"U")
    family = b"6" if ":" in peer.address else b"4"
    return packet(
        CONNECT, strings(peer.name) + family + peer.port.to_bytes(2) + strings(peer.address)
    )


def parse_connect(data: bytes) -> Peer:
    name, _, rest = data.partition(b"\0")
    address = first_string(rest[3:]) if rest[:1] in (b"4", b"6") else None
    return Peer(first_string(name), address, int.from_bytes(rest[1:3]))


def reply(text: str) -> bytes:
    return packet(REPLY, strings(text.replace("%", "%%")))


def insert_field(name: str, value: bytes) -> bytes:
    """Put a field at the very top."""
    return packet(INSERT_FIELD, bytes(4) + strings(name) + value + b"\0")


def change_field(name: str, number: int, value: bytes) -> bytes:
    """Change the field of that name with that number, counting from 1. An empty value removes it."""
    return packet(CHANGE_FIELD, number.to_bytes(4) + strings(name) + value + b"\0")
