"""Serving the mail listeners on one event loop, and reporting to the supervisor as it goes.

As a process of its own, a worker's arguments are descriptors: its channel, then `listener=number`.
"""

import asyncio
import contextlib
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from accfilter.common.load import LoadState
from accfilter.config.dns import Dns
from accfilter.daemon import listeners, process
from accfilter.daemon.messages import (
    Channel,
    ConfigSnapshot,
    ControlMessage,
    Drain,
    NewDirectory,
    NewMarks,
    NewMemory,
    Recorder,
    Report,
)
from accfilter.filter.engine import Engine, RuntimeState
from accfilter.filter.load import Backlog
from accfilter.filter.observer import Incident
from accfilter.protocols.adapter import ProtocolAdapter
from accfilter.protocols.milter.dialogue import MilterDialogue
from accfilter.protocols.policy import Cases, PolicyDialogue
from accfilter.protocols.service import Service
from accfilter.protocols.spamd.server import SpamdConnection
from accfilter.state.marks import Marks
from accfilter.state.memory.index import MemoryIndex

REPORT_SECONDS = 0.04
_IDLE_SECONDS = 0.5
_SWEEP_SECONDS = 1.0
_TRIM_SECONDS = 5
_FORGET_SECONDS = 600
# A message meets the loop's lag at each of its steps.
_STEPS_A_MESSAGE = 3
# uvloop takes one client from a listener in each turn. Several that come in together take each
# step together, while its code is in the CPU's caches, and cost a tenth less.
_ACCEPTS_A_TURN = {"milter": 3, "policy": 1, "proxy": 10, "spamd": 3}


class Worker:
    def __init__(
        self,
        snapshot: ConfigSnapshot,
        sockets: Mapping[str, socket.socket],
        send: Callable[[Report], None],
    ) -> None:
        self._sockets = sockets
        self._send = send
        self._activity = asyncio.Event()
        self._recorder = Recorder(self._activity.set)
        self._runtime = RuntimeState(
            self._recorder,
            Marks(),
            LoadState(),
            memory=MemoryIndex(is_complete=False),
            missing_names_to_believe=0,
        )
        service = self._service = Service(self._engine(snapshot))
        cases = Cases()
        self._factories: dict[str, Callable[[], asyncio.Protocol]] = {
            "milter": lambda: ProtocolAdapter(service, MilterDialogue(service)),
            "policy": lambda: ProtocolAdapter(service, PolicyDialogue(service, cases)),
            "spamd": lambda: SpamdConnection(service),
        }
        if "proxy" in sockets:
            from accfilter.protocols.smtp.gate import proxy_factory  # noqa: PLC0415 - Often unused.

            self._factories["proxy"] = proxy_factory(service)
        self._admitting: set[asyncio.Task[Any]] = set()
        self._servers: list[asyncio.AbstractServer] = []
        self._drain_until: float | None = None
        self._load = (Backlog(), 0.0)
        self._probing: asyncio.Task[None] | None = None
        self._set_up_dns(snapshot.settings.dns)

    def _engine(self, snapshot: ConfigSnapshot) -> Engine:
        self._snapshot = snapshot
        settings, model, personal, _, keys = snapshot
        return Engine(model, settings, self._runtime, personal, signing_keys=keys)

    def _adopt(self, snapshot: ConfigSnapshot) -> None:
        self._service.adopt(self._engine(snapshot))

    def _set_up_dns(self, settings: Dns) -> None:
        """Keep the cache and what is known of the lists, unless their settings have changed."""
        service = self._service
        if service.dns_checker is not None and service.dns_checker.settings == settings:
            return
        if self._probing is not None:
            self._probing.cancel()
        service.dns_checker = None
        if settings.resolver is not None:
            from accfilter.evidence.checker import DnsChecker  # noqa: PLC0415 - Slow, and often unused.

            service.dns_checker = DnsChecker(
                settings, partial(service.incident, Incident.INTERNAL_ERROR)
            )
            self._probing = asyncio.create_task(
                service.dns_checker.watch(
                    on_list_fault=partial(service.incident, Incident.DNS_LIST_FAILED),
                    on_resolver_fault=partial(service.incident, Incident.RESOLVER_FAILED),
                )
            )

    def handle(self, message: ControlMessage) -> None:
        self._activity.set()
        match message:
            case LoadState():
                self._runtime.load_state = message
            case NewMarks(marks):
                self._runtime.marks.update(marks)
            case NewMemory(summaries, is_complete):
                memory = self._runtime.memory
                outline = memory.choices.outline
                memory.update(summaries)
                memory.is_complete = is_complete
                if memory.choices.outline != outline:
                    self._adopt(self._snapshot)
            case NewDirectory():
                self._adopt(self._snapshot)
            case ConfigSnapshot():
                self._adopt(message)
                self._set_up_dns(message.settings.dns)
            case Drain() if self._drain_until is None:
                self._drain()

    def report(self) -> None:
        report = self._recorder.take()
        report.backlog, report.loop_lag = self._load
        report.connections = len(self._service.connections)
        report.model = self._service.engine.model.identity
        if dns_checker := self._service.dns_checker:
            resolver = dns_checker.resolver
            report.dns_queries, resolver.queries_sent = resolver.queries_sent, 0
            report.is_resolver_up = resolver.is_up
            report.lists_up = {zone.check: zone.fault is None for zone in dns_checker.zones}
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
        swept = trimmed = forgot = loop.time()
        while self._drain_until is None or (
            (service.connections or self._admitting) and loop.time() < self._drain_until
        ):
            self.report()
            is_idle = await self._sleep_while_idle()
            due = loop.time() + REPORT_SECONDS
            await asyncio.sleep(REPORT_SECONDS)
            now = loop.time()
            self._measure_load(max(now - due, 0.0), is_idle and not self._activity.is_set())
            if now - swept > _SWEEP_SECONDS:
                swept = now
                service.has_descriptors()
                for connection in list(service.connections):
                    connection.check_time(now)
            if now - trimmed > _TRIM_SECONDS:
                trimmed = now
                process.release_free_memory()
            if now - forgot > _FORGET_SECONDS:
                forgot = now
                self._runtime.marks.forget_expired(self._runtime.clock())
        for connection in list(service.connections):
            connection.abort()
        service.close()
        self.report()

    async def _sleep_while_idle(self) -> bool:
        """Sleep until something happens or _IDLE_SECONDS pass, and say whether nothing did.

        On a small site, reporting that nothing has happened would cost more than the mail.
        """
        service, is_idle = self._service, False
        is_busy = (
            self._activity.is_set()
            or service.in_flight
            or service.at_next_hop
            or service.scheduler.held
        )
        if not is_busy and self._drain_until is None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_SECONDS):
                    await self._activity.wait()
            is_idle = not self._activity.is_set()
        self._activity.clear()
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
        service, scheduler = self._service, self._service.scheduler
        settings, unaccepted = (
            service.engine.settings,
            map(listeners.unaccepted, self._sockets.values()),
        )
        scheduler.count_waiting(sum(unaccepted), settings.load, settings.workers)
        depth = 1000 * (waiting + scheduler.longest_wait()) + service.in_flight
        self._load = Backlog(depth, waiting, scheduler.held, service.at_next_hop), lag

    def _new_protocol(self, listener: str) -> asyncio.Protocol:
        self._activity.set()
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
        seconds = self._service.engine.settings.limits.shutdown_seconds
        self._drain_until = asyncio.get_running_loop().time() + seconds
        self._service.is_draining = True
        for server in self._servers:
            server.close()
        for listener in self._sockets.values():
            listener.close()
        for connection in list(self._service.connections):
            connection.close_when_idle()


async def _work(channel_descriptor: str, *listeners: str) -> None:
    channel = await Channel.open(socket.socket(fileno=int(channel_descriptor)))
    named = (listener.split("=") for listener in listeners)
    sockets = {name: socket.socket(fileno=int(descriptor)) for name, descriptor in named}
    messages = aiter(channel)
    earlier = []
    while not isinstance(snapshot := await anext(messages, None), ConfigSnapshot):
        if snapshot is None:
            return
        earlier.append(snapshot)
    worker = Worker(snapshot, sockets, channel.send)
    while earlier:
        worker.handle(earlier.pop(0))

    async def follow_supervisor() -> None:
        try:
            async for message in messages:
                worker.handle(message)
        finally:  # Without a supervisor nothing would be recorded, and a new one needs the ports.
            worker.handle(Drain())

    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, worker.handle, Drain())
    following = asyncio.create_task(follow_supervisor())
    await worker.run()
    following.cancel()
    await channel.close()


if __name__ == "__main__":
    # A terminal sends these to the whole group. They are the supervisor's to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    process.run_loop(_work(*sys.argv[1:]))
