"""Serving the mail listeners on one event loop, and reporting to the supervisor as it goes."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from accfilter.config.dns import Dns
from accfilter.daemon import listeners
from accfilter.daemon.messages import Drain, Edition, NewMarks, Order, Recorder, Report
from accfilter.engine.events import Incident
from accfilter.engine.judge import Allowance, Judge, Surroundings
from accfilter.engine.marks import Marks
from accfilter.protocols.milter.dialogue import MilterDialogue
from accfilter.protocols.policy.dialogue import Cases, PolicyDialogue
from accfilter.protocols.service import Service
from accfilter.protocols.shell import Shell
from accfilter.protocols.smtp.door import proxy_factory

REPORT_SECONDS = 0.04
_DOZE_SECONDS = 0.5
_SWEEP_SECONDS = 1.0
_FORGET_SECONDS = 600
# A message meets the loop's lag at each of its steps.
_STEPS_A_MESSAGE = 3
# uvloop takes one client from a listener in each turn. Several that come in together take each
# step together, while its code is in the CPU's caches, and cost a tenth less. But a queue inside
# the loop is already past the point where we can shed it.
_ACCEPTS_A_TURN = {"milter": 3, "policy": 1, "proxy": 10}


class Worker:
    def __init__(
        self, edition: Edition, sockets: Mapping[str, socket.socket], send: Callable[[Report], None]
    ) -> None:
        self._sockets = sockets
        self._send = send
        self._stirred = asyncio.Event()
        self._recorder = Recorder(self._stirred.set)
        self._around = Surroundings(self._recorder, Marks(), Allowance())
        service = self._service = Service(self._judge(edition))
        cases = Cases()
        self._factories: dict[str, Callable[[], asyncio.Protocol]] = {
            "milter": lambda: Shell(service, MilterDialogue(service)),
            "policy": lambda: Shell(service, PolicyDialogue(service, cases)),
            "proxy": proxy_factory(service),
        }
        self._admitting: set[asyncio.Task[Any]] = set()
        self._servers: list[asyncio.AbstractServer] = []
        self._drain_until: float | None = None
        self._load = (0.0, 0.0)
        self._probing: asyncio.Task[None] | None = None
        self._set_up_dns(edition.settings.dns)

    def _judge(self, edition: Edition) -> Judge:
        return Judge(edition.model, edition.settings, self._around, edition.personal)

    def _set_up_dns(self, settings: Dns) -> None:
        """Keep the cache and what is known of the lists, unless their settings have changed."""
        service = self._service
        if service.investigator is not None and service.investigator.settings == settings:
            return
        if self._probing is not None:
            self._probing.cancel()
        service.investigator = None
        if settings.resolver is not None:
            from accfilter.evidence.investigator import Investigator  # noqa: PLC0415 - Slow, and often unused.

            service.investigator = Investigator(
                settings, partial(service.incident, Incident.INTERNAL_ERROR)
            )
            on_fault = partial(service.incident, Incident.DNS_LIST_FAILED)
            self._probing = asyncio.create_task(service.investigator.keep_probing(on_fault))

    def obey(self, order: Order) -> None:
        self._stirred.set()
        match order:
            case Allowance():
                self._around.allowance = order
            case NewMarks(marks):
                self._around.marks.update(marks)
            case Edition():
                self._service.adopt(self._judge(order))
                self._set_up_dns(order.settings.dns)
            case Drain() if self._drain_until is None:
                self._drain()

    def report(self) -> None:
        report = self._recorder.take()
        report.backlog, report.loop_lag = self._load
        report.at_next_hop = self._service.at_next_hop
        report.connections = len(self._service.connections)
        report.model = self._service.judge.model.identity
        if investigator := self._service.investigator:
            report.dns_queries, investigator.resolver.queries_sent = (
                investigator.resolver.queries_sent,
                0,
            )
            report.lists_up = {zone.check: zone.fault is None for zone in investigator.zones}
        self._send(report)

    async def run(self) -> None:
        """Serve until told to drain and drained."""
        loop, service = asyncio.get_running_loop(), self._service
        for name, listener in self._sockets.items():
            factory = partial(self._new_protocol, name)
            for _ in range(_ACCEPTS_A_TURN[name]):
                server = loop.create_server(factory, sock=listener.dup(), backlog=listeners.BACKLOG)
                self._servers.append(await server)
        if self._drain_until is not None:
            self._drain()
        swept = forgot = loop.time()
        while self._drain_until is None or (
            (service.connections or self._admitting) and loop.time() < self._drain_until
        ):
            self.report()
            is_idle = await self._doze_if_quiet()
            due = loop.time() + REPORT_SECONDS
            await asyncio.sleep(REPORT_SECONDS)
            now = loop.time()
            self._measure_load(max(now - due, 0.0), is_idle and not self._stirred.is_set())
            if now - swept > _SWEEP_SECONDS:
                swept = now
                for connection in list(service.connections):
                    connection.check_time(now)
            if now - forgot > _FORGET_SECONDS:
                forgot = now
                self._around.marks.forget_expired(self._around.clock())
        for connection in list(service.connections):
            connection.abort()
        self.report()

    async def _doze_if_quiet(self) -> bool:
        """Return whether a whole doze passed undisturbed.

        On a small site, reporting that nothing has happened would cost more than the mail.
        """
        service, is_idle = self._service, False
        is_busy = self._stirred.is_set() or service.in_flight or service.at_next_hop
        if not is_busy and self._drain_until is None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_DOZE_SECONDS):
                    await self._stirred.wait()
            is_idle = not self._stirred.is_set()
        self._stirred.clear()
        return is_idle

    def _measure_load(self, lag: float, is_idle: bool) -> None:
        """Depth is in milliseconds of waiting, so that it means the same on any machine."""
        waits = [
            listeners.longest_wait(listener, partial(self._admit, name))
            for name, listener in self._sockets.items()
        ]
        # Waking late with nothing to do keeps no mail waiting. One quiet report does not show that:
        # a flood begins with such gaps too, and the budget would fall too late.
        waiting = max(waits, default=0) + (0 if is_idle else lag * _STEPS_A_MESSAGE)
        self._load = (1000 * waiting + self._service.in_flight, lag)

    def _new_protocol(self, listener: str) -> asyncio.Protocol:
        self._stirred.set()
        return self._factories[listener]()

    def _admit(self, listener: str, client: socket.socket) -> None:
        async def connect() -> None:
            factory = partial(self._new_protocol, listener)
            try:
                await asyncio.get_running_loop().connect_accepted_socket(factory, client)
            except OSError:  # The client has already gone.
                client.close()

        self._admitting.add(task := asyncio.create_task(connect()))
        task.add_done_callback(self._admitting.discard)

    def _drain(self) -> None:
        seconds = self._service.judge.settings.limits.shutdown_seconds
        self._drain_until = asyncio.get_running_loop().time() + seconds
        self._service.is_draining = True
        for server in self._servers:
            server.close()
        for listener in self._sockets.values():
            listener.close()
        for connection in list(self._service.connections):
            connection.close_when_idle()
