"""The proxy's connection to its next hop, and handing the real client on to it.

In front of Postfix a failed handover fails the transaction: without it Postfix would take the mail
for our own and relay it anywhere.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from accfilter.config.settings import Settings
from accfilter.protocols.smtp import syntax
from accfilter.protocols.smtp.client import PeerError, Reply, SmtpClient


class Origin(NamedTuple):
    """The real client, as the next hop should learn of it."""

    client: tuple[str, int]
    server: tuple[str, int]
    name: str | None
    helo: str


class Relay:
    """Any failure raises PeerError and drops the connection; the next transaction dials again."""

    def __init__(self, settings: Settings, origin: Origin) -> None:
        self.key = (settings.relay, settings.handover, origin)
        self._settings = settings
        self._origin = origin
        self._client: SmtpClient | None = None
        self._extensions: dict[str, list[str]] = {}
        self._forwarded: Mapping[str, str] = {}
        self._accepted: list[str] = []
        """This transaction's commands so far, in case they must be said again."""
        self._is_mid_reply = False
        self._is_in_data = False

    @property
    def has_transaction(self) -> bool:
        return bool(self._accepted)

    async def begin(self, mail_command: str, forwarded: Mapping[str, str]) -> Reply:
        self._forwarded = forwarded
        if self._client is not None and self._client.is_in_step and self._accepted:
            await self._expect("RSET", 250)
        self._accepted = []
        await self._prepare()
        return await self.command(mail_command)

    async def command(self, line: str) -> Reply:
        await self._resume()
        reply = await self._say(line)
        if reply.code not in ((354,) if line == "DATA" else range(200, 300)) and reply.code < 400:
            raise self._failure(f"it answered {line[:4]} with {reply.text!r}")
        if reply.code < 400:
            self._accepted.append(line)
            self._is_in_data = reply.code == 354
        return reply

    async def deliver(self, pieces: Iterator[bytes]) -> Reply:
        client = await self._resume()
        try:
            reply = await client.send_message(pieces)
        except PeerError as error:
            raise self._failure(str(error)) from None
        self._accepted, self._is_in_data = [], False
        if reply.code // 100 == 3:
            raise self._failure(f"it answered the message with {reply.text!r}")
        return reply

    def close(self) -> None:
        """Hang up. A message that was not delivered whole is thereby discarded."""
        if self._client is not None:
            if self._is_in_data or self._is_mid_reply:
                self._client.abort()
            else:
                self._client.quit()
        self._client, self._is_in_data, self._is_mid_reply = None, False, False

    def _failure(self, cause: str) -> PeerError:
        self._is_mid_reply = True
        self.close()
        return PeerError(f"next hop {self._settings.relay}: {cause}")

    async def _resume(self) -> SmtpClient:
        """Dial again if the next hop tired of waiting for a slow client. Nothing was delivered."""
        if self._client is None or not self._client.is_in_step:
            await self._prepare()
            for line in self._accepted:
                if (reply := await self._say(line)).code >= 400:
                    raise self._failure(f"on a second try it answered {reply.text!r}")
                self._is_in_data = reply.code == 354
        assert self._client is not None
        return self._client

    async def _prepare(self) -> None:
        if self._client is None or not self._client.is_in_step:
            self.close()
            await self._dial()
        offered = self._extensions.get("XFORWARD", ())
        wanted = {name: value for name, value in self._forwarded.items() if name in offered}
        for command in syntax.attribute_commands("XFORWARD", wanted):
            await self._say(
                command
            )  # It affects only the next hop's log, so a refusal is harmless.

    async def _dial(self) -> None:
        settings, origin = self._settings, self._origin
        assert settings.relay is not None
        handover = settings.handover if settings.placement == "front" else None
        self._client = await SmtpClient.connect(settings.relay, settings.limits.relay_seconds)
        if handover == "proxy":
            self._client.send(syntax.proxy_header(origin.client, origin.server))
        await self._expect(None, 220)
        self._extensions = (await self._expect(f"EHLO {origin.helo}", 250)).extensions()
        if handover == "xclient":
            await self._send_xclient()

    async def _send_xclient(self) -> None:
        offered = self._extensions.get("XCLIENT", ())
        if "ADDR" not in offered:
            raise self._failure("it offers no XCLIENT; list us in smtpd_authorized_xclient_hosts")
        name = self._origin.name or syntax.UNAVAILABLE
        # ADDR goes last, because once it is set we are no longer authorised.
        attributes = {
            "NAME": name,
            "REVERSE_NAME": name,
            "PORT": str(self._origin.client[1]),
            "ADDR": syntax.address_attribute(self._origin.client[0]),
        }
        wanted = {key: value for key, value in attributes.items() if key in offered}
        for command in syntax.attribute_commands("XCLIENT", wanted):
            await self._expect(command, 220)
        self._extensions = (await self._expect(f"EHLO {self._origin.helo}", 250)).extensions()

    async def _expect(self, line: str | None, code: int) -> Reply:
        reply = await self._say(line)
        if reply.code != code:
            step = line.partition(" ")[0] if line else "the connection"
            raise self._failure(f"it answered {step} with {reply.text!r}")
        return reply

    async def _say(self, line: str | None) -> Reply:
        assert self._client is not None
        self._is_mid_reply = True
        try:
            reply = await (self._client.reply() if line is None else self._client.command(line))
        except PeerError as error:
            raise self._failure(str(error)) from None
        self._is_mid_reply = False
        return reply
