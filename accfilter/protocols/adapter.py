"""The asyncio adapter for a sans-IO dialogue. The milter and the policy service share it."""

import abc
import asyncio
import socket
import traceback
from collections.abc import Awaitable
from typing import cast

from accfilter.filter.observer import Incident
from accfilter.filter.transaction import Transaction
from accfilter.protocols.service import Service

_YIELD_AFTER_BYTES = 128 * 1024
_QUICK_ACK = getattr(socket, "TCP_QUICKACK", None)


class ProtocolError(Exception):
    """The peer is not speaking the protocol."""


class Dialogue(abc.ABC):
    pending: Awaitable[bytes] | None = None
    """An answer that is not ready yet. Later input is not read until it has been sent."""
    is_over = False

    @abc.abstractmethod
    def receive(self, data: bytes) -> bytes:
        """Take bytes cut anywhere, and return the bytes to send."""

    @property
    def is_mid_message(self) -> bool:
        return False

    @property
    def awaits_content(self) -> Transaction | None:
        """The message whose content comes next, if any does."""
        return None

    def close(self) -> None:  # noqa: B027 - Not every dialogue holds anything.
        """Free what it holds."""


class ProtocolAdapter(asyncio.Protocol):
    def __init__(self, service: Service, dialogue: Dialogue) -> None:
        self._service = service
        self._dialogue = dialogue
        self._waiting: asyncio.Task[None] | None = None
        self._silent_since: float | None = None
        self._held: bytes | None = None
        """Content that waits for its turn."""
        self._delays_acks = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self._service.has_room():
            self._service.connections.add(self)
        else:
            transport.close()

    def data_received(self, data: bytes) -> None:
        self._silent_since, scheduler = None, self._service.scheduler
        if self._held is not None:
            self._held += data
        elif (transaction := self._dialogue.awaits_content) and not scheduler.may_run_at_once():
            self._held = data
            scheduler.hold(transaction, self._take_held)
        else:
            self._take(data)
            return
        if len(self._held) > _YIELD_AFTER_BYTES:
            self._transport.pause_reading()

    def eof_received(self) -> None:
        self._take_held()

    def _take_held(self) -> None:
        data, self._held = self._held, None
        if data is not None and not self._transport.is_closing():
            self._take(data)

    def _take(self, data: bytes) -> None:
        dialogue = self._dialogue
        try:
            answer = dialogue.receive(data)
        except ProtocolError as error:
            self._close_on_error(Incident.PROTOCOL_ERROR, str(error))
            return
        except Exception:  # noqa: BLE001 - Postfix then follows its own default action.
            self._close_on_error(Incident.INTERNAL_ERROR, traceback.format_exc())
            return
        if answer:
            self._send(answer)
        elif data and not dialogue.is_over:
            self._acknowledge()
        if dialogue.pending is not None:
            self._transport.pause_reading()
            self._waiting = asyncio.create_task(self._answer_later(dialogue.pending))
        elif dialogue.is_over:
            self._transport.close()
        elif self._service.is_draining:
            self.close_when_idle()
        if len(data) > _YIELD_AFTER_BYTES and not self._transport.is_closing():
            # A fast sender must not starve the other connections.
            self._transport.pause_reading()
            asyncio.get_running_loop().call_soon(self._resume_reading)

    def _resume_reading(self) -> None:
        if self._waiting is None and not self._transport.is_closing():
            self._transport.resume_reading()

    def _send(self, answer: bytes) -> None:
        self._transport.write(answer)
        self._delays_acks = True
        if answer and self._dialogue.awaits_content:
            self._acknowledge()

    def _acknowledge(self) -> None:
        """Have TCP acknowledge at once. After each answer it waits 40 ms for another, as does Postfix."""
        if not self._delays_acks:
            return
        self._delays_acks = False
        connection = self._transport.get_extra_info("socket")
        if _QUICK_ACK and connection is not None and connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, _QUICK_ACK, 1)

    async def _answer_later(self, pending: Awaitable[bytes]) -> None:
        try:
            answer = await pending
        except Exception:  # noqa: BLE001 - Postfix then follows its own default action.
            self._close_on_error(Incident.INTERNAL_ERROR, traceback.format_exc())
            return
        self._dialogue.pending = self._waiting = None
        if not self._transport.is_closing():
            self._send(answer)
            self._transport.resume_reading()
            self._take(b"")

    def _close_on_error(self, kind: Incident, detail: str) -> None:
        self._service.incident(kind, detail)
        self._transport.close()

    def pause_writing(self) -> None:
        # Postfix reads each answer before it asks again, so a peer that lets them pile up is broken.
        self.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._service.connections.discard(self)
        if self._waiting is not None:
            self._waiting.cancel()
        self._dialogue.close()

    def close_when_idle(self) -> None:
        if self._waiting is None and not self._dialogue.is_mid_message:
            self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def check_time(self, now: float) -> None:
        # Postfix is silent for as long as its client takes to upload, so the session's limit applies.
        if self._silent_since is None:
            self._silent_since = now
        elif now - self._silent_since > self._service.engine.settings.limits.session_seconds:
            self.abort()
