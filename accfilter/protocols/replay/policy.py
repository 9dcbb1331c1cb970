"""Playing a message's envelope at a policy service, as Postfix asks at RCPT."""

import os

from accfilter.mail.stored import StoredMail
from accfilter.protocols.policy import codec
from accfilter.protocols.replay.answer import Answer, Target, client_port
from accfilter.protocols.replay.stream import connected
from accfilter.protocols.smtp.syntax import TEMPORARILY_UNAVAILABLE


async def play(target: Target, mail: StoredMail) -> Answer:
    envelope = mail.envelope
    name = TEMPORARILY_UNAVAILABLE if envelope.client_name is None else envelope.client_name
    request = {
        "request": "smtpd_access_policy",
        "protocol_state": "RCPT",
        "client_address": envelope.client_ip or "127.0.0.1",
        "client_port": str(client_port()),
        "client_name": name or "unknown",
        "helo_name": envelope.helo or "",
        "sender": envelope.sender or "",
        "recipient": target.recipient,
        "instance": os.urandom(8).hex(),
    }
    async with connected(target.address) as (reader, writer):
        writer.write(codec.encode(request))
        reply = await reader.readuntil(b"\n\n")
    return Answer.of("rcpt", next(codec.Decoder().requests(reply)).get("action", ""))
