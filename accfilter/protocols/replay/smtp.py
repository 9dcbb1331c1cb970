"""Playing a message at an SMTP server: Postfix, or our proxy."""

from accfilter.mail.stored import StoredMail
from accfilter.protocols.replay.answer import Answer, Target, client_port, sender_path
from accfilter.protocols.smtp import syntax
from accfilter.protocols.smtp.client import PeerError, Reply, SmtpClient

_OUR_NAME = "replay.invalid"


async def play(target: Target, mail: StoredMail) -> Answer:
    client = await SmtpClient.connect(target.address, target.timeout)
    try:
        return await _converse(client, target, mail)
    finally:
        client.quit()


async def _converse(client: SmtpClient, target: Target, mail: StoredMail) -> Answer:
    envelope = mail.envelope
    reply = await _introduce(client, target, mail)
    if not reply.is_positive:
        return Answer.of("connect", reply.text)
    path = sender_path(envelope)
    for step, command in (
        ("mail", f"MAIL FROM:{path}" + " SMTPUTF8" * (not path.isascii())),
        ("rcpt", f"RCPT TO:<{target.recipient}>"),
        ("data", "DATA"),
    ):
        reply = await client.command(command)
        if reply.code >= 400:
            return Answer.of(step, reply.text)
    return Answer.of("data", (await client.send_message(iter([mail.wire_form()]))).text)


async def _introduce(client: SmtpClient, target: Target, mail: StoredMail) -> Reply:
    """Get as far as MAIL, as the original client."""
    envelope, handover = mail.envelope, target.handover
    address = envelope.client_ip or "127.0.0.1"
    if handover == "proxy":
        client.send(syntax.proxy_header((address, client_port()), ("127.0.0.1", 25)))
    reply = await client.reply()
    if reply.is_positive and handover not in ("proxy", "none"):
        offered = (await client.command(f"EHLO {_OUR_NAME}")).extensions()
        verbs = ("XCLIENT", "XFORWARD") if handover == "auto" else (handover.upper(),)
        verb = next((verb for verb in verbs if "ADDR" in offered.get(verb, ())), None)
        if verb is None:
            raise PeerError(
                f"{target.address} does not offer us {' or '.join(verbs)}, so the original client "
                "cannot be played; list us in Postfix's smtpd_authorized_xclient_hosts or the "
                "proxy's xclient_peers, or choose another --handover"
            )
        attributes = {
            "NAME": syntax.name_attribute(envelope.client_name),
            "HELO": envelope.helo or syntax.UNAVAILABLE,
            "PORT": str(client_port()),
            "DESTPORT": "25",
            "ADDR": syntax.address_attribute(address),
        }
        wanted = {name: value for name, value in attributes.items() if name in offered[verb]}
        for command in syntax.attribute_commands(verb, wanted):
            if not (reply := await client.command(command)).is_positive:
                return reply
    if reply.is_positive and envelope.helo:
        return await client.command(f"EHLO {envelope.helo}")
    return reply
