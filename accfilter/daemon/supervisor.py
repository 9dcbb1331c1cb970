"""The daemon's life: start, reload on SIGHUP, drain on SIGTERM."""

import asyncio
import contextlib
import signal
import socket
import traceback
from collections.abc import Callable, Mapping

from accfilter.config.settings import Settings
from accfilter.daemon import http, listeners, presence, runtime, status, systemd
from accfilter.daemon.chores import Chores
from accfilter.daemon.crew import Crew, OwnProcess, Processes
from accfilter.daemon.edition import keeping_fixed, load_edition, warnings_about
from accfilter.daemon.hub import Hub
from accfilter.daemon.log import Log
from accfilter.daemon.messages import Drain, Edition, Order
from accfilter.daemon.metrics import CONTENT_TYPE
from accfilter.errors import AccfilterError

_STORE_START_SECONDS = 3


def serve(read_settings: Callable[[], Settings]) -> None:
    """Run until SIGTERM or SIGINT. `read_settings` is called again for each reload."""
    edition = load_edition(read_settings())
    with contextlib.ExitStack() as stack:
        sockets = listeners.open_listeners(edition.settings, stack)
        log = stack.enter_context(contextlib.closing(Log()))
        runtime.run(Supervisor(read_settings, sockets).run(edition, log))


class Supervisor:
    def __init__(
        self, read_settings: Callable[[], Settings], sockets: Mapping[str, socket.socket]
    ) -> None:
        self._read_settings = read_settings
        self._sockets = sockets
        self._crew: Crew | None = None
        self._reload_wanted = asyncio.Event()
        self._is_ready = False
        self._is_stopping = False

    async def run(self, edition: Edition, log: Log) -> None:
        loop, settings = asyncio.get_running_loop(), edition.settings
        hub = self._hub = Hub(edition, log, self._tell)
        hub.keeper.chores.append(Chores(hub, self._reload_wanted.set))
        hub.keeper.start()
        # A worker that did not yet know who was pardoned could refuse them.
        await asyncio.to_thread(hub.keeper.has_started.wait, _STORE_START_SECONDS)
        mail = {name: s for name, s in self._sockets.items() if name in listeners.MAIL_LISTENERS}
        self._crew = (
            OwnProcess(mail, hub.briefing, hub.hear)
            if settings.workers == 1
            else Processes(settings.workers, mail, hub.briefing, hub.hear)
        )
        addresses = {name: str(listeners.address_of(s)) for name, s in self._sockets.items()}
        working = asyncio.create_task(self._crew.run())
        loop.add_signal_handler(signal.SIGHUP, self._reload_wanted.set)
        for stop_signal in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(stop_signal, self._stop)
        if "http" in self._sockets:
            await http.serve(self._sockets["http"], self._routes())
        duties = [
            asyncio.create_task(duty)
            for duty in (
                self._announce(addresses),
                self._reload_when_asked(),
                self._feed_watchdog(),
                hub.governor.watch_postfix(lambda cause: log.event("warning", cause)),
            )
        ]
        try:
            with presence.announced(settings.state_dir):
                await working
        finally:
            for duty in duties:
                duty.cancel()
            await asyncio.to_thread(hub.keeper.close)
        log.event("stopped", "all transactions are finished")

    def _tell(self, order: Order) -> None:
        if self._crew is not None:
            self._crew.tell(order)

    async def _announce(self, addresses: Mapping[str, str]) -> None:
        hub = self._hub
        while len(hub.answering()) < hub.edition.settings.workers:
            await asyncio.sleep(0.005)
        self._is_ready = True
        self._say_serving("ready", **addresses)

    def _say_serving(self, event: str, **facts: str) -> None:
        edition, log = self._hub.edition, self._hub.log
        for warning in warnings_about(edition):
            log.event("warning", warning)
        mode = edition.settings.mode_with(edition.model.is_starter)
        log.event(event, f"serving in {mode} mode", model=edition.model.identity, **facts)
        systemd.notify("READY=1", f"STATUS={mode} mode, model {edition.model.identity}")

    def _stop(self) -> None:
        self._is_stopping = True
        systemd.notify("STOPPING=1")
        self._tell(Drain())

    async def _reload_when_asked(self) -> None:
        hub = self._hub
        while await self._reload_wanted.wait():
            self._reload_wanted.clear()
            systemd.reloading()
            try:
                hub.adopt(await asyncio.to_thread(self._next_edition))
            except Exception as error:  # noqa: BLE001 - No file may stop a running filter.
                cause = error if isinstance(error, AccfilterError) else traceback.format_exc()
                hub.log.event("reload_failed", f"keeping the old model and settings: {cause}")
                systemd.notify("READY=1", "STATUS=the last reload failed; see the log")
                succeeded = False
            else:
                self._say_serving("reloaded")
                succeeded = True
            hub.metrics.add("reloads_total", "ok" if succeeded else "failed")
            hub.metrics.set("last_reload_successful", succeeded)

    def _next_edition(self) -> Edition:
        running = self._hub.edition
        settings, ignored = keeping_fixed(self._read_settings(), running.settings)
        if ignored:
            self._hub.log.event("warning", f"a restart is needed to change {', '.join(ignored)}")
        edition = load_edition(settings)
        # Open transactions keep their model, so needless copies would add up.
        is_same = edition.model.identity == running.model.identity
        return edition._replace(model=running.model) if is_same else edition

    async def _feed_watchdog(self) -> None:
        while interval := systemd.watchdog_seconds():
            if self._hub.answering():
                systemd.notify("WATCHDOG=1")
            await asyncio.sleep(interval)

    def _routes(self) -> dict[str, http.Route]:
        async def metrics(request: http.Request) -> http.Response:
            assert self._crew is not None
            await self._crew.catch_up()
            self._hub.refresh_gauges()
            return http.Response(200, self._hub.metrics.exposition(), CONTENT_TYPE)

        async def health(request: http.Request) -> http.Response:
            return _check(bool(self._hub.answering()), "no worker is answering")

        async def readiness(request: http.Request) -> http.Response:
            is_ready = self._is_ready and not self._is_stopping and bool(self._hub.answering())
            return _check(is_ready, "not taking new mail")

        async def page(request: http.Request) -> http.Response:
            self._hub.refresh_gauges()
            return status.page(self._hub, request)

        async def sign_in(request: http.Request) -> http.Response:
            return status.sign_in(self._hub, request)

        return {
            "/": page,
            "/sign-in": sign_in,
            "/metrics": metrics,
            "/healthz": health,
            "/readyz": readiness,
        }


def _check(holds: bool, otherwise: str) -> http.Response:
    return http.Response(200, b"ok\n") if holds else http.Response(503, f"{otherwise}\n".encode())
