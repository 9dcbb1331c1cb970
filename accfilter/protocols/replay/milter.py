"""Playing a message at a milter, as Postfix would."""

import asyncio
import re
from collections.abc import Iterator

from accfilter.mail.headers import FIELD_VALUE
from accfilter.mail.stored import StoredMail
from accfilter.protocols.milter import codec
from accfilter.protocols.replay.answer import Answer, Target, client_port, sender_path
from accfilter.protocols.replay.stream import connected
from accfilter.verdict import VERDICT_FIELD

OFFER = codec.options(codec.Options(codec.VERSION, 0x1FF, 0x1FFFFF))

_CHUNK_BYTES = 65_535
_FIELD = re.compile(rb"\n([!-9;-~]+)[ \t]*:(%b)" % FIELD_VALUE)
_STEPS = {codec.CONNECT: "connect", codec.HELO: "connect", codec.MAIL: "mail", codec.RCPT: "rcpt"}
_PLAIN_ENDINGS = {codec.ACCEPT: "250", codec.TEMPFAIL: "451", ord("r"): "550", ord("d"): "250"}


def turns(mail: StoredMail, recipient: str, flags: int) -> Iterator[tuple[int, bytes]]:
    """Yield each event that wants an answer, with all that must be sent up to its end."""
    unsent = b""
    for event, packets in _events(mail, recipient, flags):
        if not flags & codec.NOT_SENT.get(event, 0):
            unsent += packets
            if not flags & codec.NOT_ANSWERED.get(event, 0):
                yield event, unsent
                unsent = b""


def _events(mail: StoredMail, recipient: str, flags: int) -> Iterator[tuple[int, bytes]]:
    def event(command: int, data: bytes = b"") -> tuple[int, bytes]:
        return command, codec.packet(command, data)

    envelope = mail.envelope
    address = envelope.client_ip or "127.0.0.1"
    resolved = "TEMP" if envelope.client_name is None else "OK"
    macros = codec.packet(codec.MACROS, b"C" + codec.strings("{client_resolve}", resolved))
    peer = codec.Peer(envelope.client_name or f"[{address}]", address, client_port())
    yield codec.CONNECT, macros + codec.connect(peer)
    if envelope.helo:
        yield event(codec.HELO, codec.strings(envelope.helo))
    yield event(codec.MAIL, codec.strings(sender_path(envelope)))
    yield event(codec.RCPT, codec.strings(f"<{recipient}>"))
    yield event(codec.DATA)
    for name, value in _FIELD.findall(mail.sent_block()):
        kept = value if flags & codec.KEEPS_LEADING_SPACE else value.removeprefix(b" ")
        yield event(codec.HEADER, b"%b\0%b\0" % (name, kept))
    yield event(codec.END_OF_HEADERS)
    body = mail.body.replace(b"\n", b"\r\n")
    for start in range(0, len(body), _CHUNK_BYTES):
        yield event(codec.BODY, body[start : start + _CHUNK_BYTES])
    yield event(codec.END)


def ending(event: int, command: int, data: bytes, stamped: str) -> Answer | None:
    """Return the answer to the message, if this packet is it. `stamped` is our header's value."""
    step = _STEPS.get(event, "data")
    if command == codec.REPLY:
        return Answer.of(step, codec.first_string(data).replace("%%", "%"))
    if command in _PLAIN_ENDINGS or (command == codec.CONTINUE and event == codec.END):
        return Answer.of(step, stamped or _PLAIN_ENDINGS.get(command, "250"))
    return None


def stamp_in(command: int, data: bytes) -> str:
    name, _, value = data[4:].partition(b"\0")
    is_ours = command == codec.INSERT_FIELD and name == VERDICT_FIELD.encode()
    return codec.first_string(value).strip() if is_ours else ""


async def play(target: Target, mail: StoredMail) -> Answer:
    async with connected(target.address) as (reader, writer):
        writer.write(OFFER)
        flags = codec.parse_options((await _packet(reader))[1]).flags
        stamped, command = "", codec.CONTINUE
        for event, data in turns(mail, target.recipient, flags):
            if event == codec.BODY and command == codec.SKIP:
                continue
            writer.write(data)
            while True:
                command, payload = await _packet(reader)
                stamped = stamp_in(command, payload) or stamped
                if answer := ending(event, command, payload, stamped):
                    writer.write(codec.packet(codec.QUIT))
                    return answer
                if command in (codec.CONTINUE, codec.SKIP):
                    break
    return Answer.of("data", "250")


async def _packet(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    length = int.from_bytes(await reader.readexactly(4))
    if not 0 < length <= codec.MAX_PACKET_BYTES:
        raise ConnectionError
    data = await reader.readexactly(length)
    return data[0], data[1:]
