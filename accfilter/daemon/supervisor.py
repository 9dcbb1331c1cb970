"""The daemon's life: start, reload on SIGHUP, drain on SIGTERM."""

import asyncio
import contextlib
import os
import signal
import socket
import traceback
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

import accfilter
from accfilter.checks.site import mode_of
from accfilter.common.errors import AccfilterError
from accfilter.config.settings import Settings
from accfilter.daemon import control, control_server, http, listeners, process, questions, status
from accfilter.daemon.background_tasks import BackgroundTasks, take_correction
from accfilter.daemon.config_snapshot import load_snapshot, warnings_about, without_restart_settings
from accfilter.daemon.coordinator import Coordinator
from accfilter.daemon.log import Log
from accfilter.daemon.messages import ConfigSnapshot, Drain, NewDirectory
from accfilter.daemon.metrics import CONTENT_TYPE
from accfilter.daemon.worker_pool import InProcessWorker, WorkerProcesses
from accfilter.model import modelfile
from accfilter.state.store import retraining
from accfilter.state.store.contract import Store
from accfilter.state.store.correction_spool import Dropped, Label

_STORE_START_SECONDS = 3
_SYNC_SECONDS = 5


def serve(read_settings: Callable[[], Settings]) -> None:
    """Run until SIGTERM or SIGINT. `read_settings` is called again for each reload."""
    snapshot = load_snapshot(read_settings())
    with contextlib.ExitStack() as stack:
        sockets = listeners.open_listeners(snapshot.settings, stack)
        log = stack.enter_context(contextlib.closing(Log()))

        async def run() -> None:
            await Supervisor(read_settings, sockets, Coordinator(snapshot, log)).run()

        process.run_loop(run())


class Supervisor:
    def __init__(
        self,
        read_settings: Callable[[], Settings],
        sockets: Mapping[str, socket.socket],
        coordinator: Coordinator,
    ) -> None:
        self._read_settings, self._sockets, self._coordinator = read_settings, sockets, coordinator
        self._addresses = {name: str(listeners.address_of(s)) for name, s in sockets.items()}
        mail = {name: s for name, s in sockets.items() if name in listeners.MAIL_LISTENERS}
        pool = InProcessWorker if coordinator.snapshot.settings.workers == 1 else WorkerProcesses
        self._pool = pool(coordinator, mail)
        coordinator.broadcast = self._pool.broadcast
        self._reload_wanted = asyncio.Event()
        self._reloading = asyncio.Lock()
        self._is_ready = self._is_stopping = False

    async def run(self) -> None:
        loop, coordinator = asyncio.get_running_loop(), self._coordinator
        coordinator.store_writer.start(BackgroundTasks(coordinator, self._reload_wanted.set))
        # Wait for the memory, since a worker without it can only tag.
        await asyncio.to_thread(coordinator.store_writer.wait_for_start, _STORE_START_SECONDS)
        working = asyncio.create_task(self._pool.run())
        loop.add_signal_handler(signal.SIGHUP, self._reload_wanted.set)
        for stop_signal in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(stop_signal, self._stop)
        if "http" in self._sockets:
            http.Server(self._sockets["http"], self._answer_http)
        watching = coordinator.load_controller.watch_postfix(
            partial(coordinator.log.event, "warning")
        )
        jobs = self._announce(), self._reload_when_asked(), self._feed_watchdog(), watching
        reading_maps = coordinator.directory_keeper.run(
            lambda: coordinator.snapshot.settings,
            partial(self._pool.broadcast, NewDirectory()),
            partial(coordinator.log.event, "warning"),
        )
        background = list(map(asyncio.create_task, (*jobs, reading_maps)))
        commands: dict[str, Callable[..., Awaitable[control.Answer]]] = {
            "reload": self._reload,
            "reload-model": self._reload_model,
            "status": self._status,
            "sync": self._sync,
            "correct": self._correct,
            **questions.about(coordinator),
        }
        try:
            async with control_server.serving(coordinator.snapshot.settings.state_dir, commands):
                await working
        finally:
            for job in background:
                job.cancel()
            await asyncio.to_thread(coordinator.store_writer.close)
        coordinator.deferrals.end_period()
        coordinator.log.event("stopped", "all transactions are finished")

    async def _announce(self) -> None:
        coordinator = self._coordinator
        while len(coordinator.live_workers()) < coordinator.snapshot.settings.workers:
            await asyncio.sleep(0.005)
        self._is_ready = True
        self._log_serving("ready", **self._addresses)

    def _log_serving(self, event: str, **facts: str) -> None:
        snapshot, log = self._coordinator.snapshot, self._coordinator.log
        for warning in warnings_about(snapshot):
            log.event("warning", warning)
        mode = mode_of(snapshot.settings, snapshot.model)
        log.event(event, f"serving in {mode} mode", model=snapshot.model.identity, **facts)
        process.notify_systemd("READY=1", f"STATUS={mode} mode, model {snapshot.model.identity}")

    def _stop(self) -> None:
        self._is_stopping = True
        process.notify_systemd("STOPPING=1")
        self._pool.broadcast(Drain())

    async def _reload_when_asked(self) -> None:
        while await self._reload_wanted.wait():
            self._reload_wanted.clear()
            await self._reload()

    async def _reload(self) -> control.Answer:
        coordinator = self._coordinator
        async with self._reloading:
            process.notify_reloading()
            try:
                snapshot, unchanged = await asyncio.to_thread(self._next_snapshot)
                coordinator.adopt(snapshot)
            except Exception as error:  # noqa: BLE001 - No file may stop a running filter.
                cause = str(error) if isinstance(error, AccfilterError) else traceback.format_exc()
                coordinator.log.event(
                    "reload_failed", f"keeping the old model and settings: {cause}"
                )
                process.notify_systemd("READY=1", "STATUS=the last reload failed; see the log")
                answer: control.Answer = {"error": cause}
            else:
                if unchanged:
                    note = f"a restart is needed to change {', '.join(unchanged)}"
                    coordinator.log.event("warning", note)
                self._log_serving("reloaded")
                answer = await self._status() | {"needs_restart": unchanged}
            has_failed = bool("error" in answer or answer["needs_restart"])
            coordinator.metrics.add("reloads_total", "failed" if has_failed else "ok")
            coordinator.metrics.set("last_reload_successful", not has_failed)
        return answer

    async def _reload_model(self) -> control.Answer:
        """An edit that waits in the config, such as a new mode, must not go live with a model."""
        coordinator = self._coordinator
        async with self._reloading:
            try:
                model = await asyncio.to_thread(modelfile.load, coordinator.snapshot.settings.model)
            except AccfilterError as error:
                coordinator.log.event("reload_failed", f"keeping the old model: {error}")
                coordinator.metrics.add("reloads_total", "failed")
                return {"error": str(error)}
            coordinator.adopt(coordinator.snapshot._replace(model=model))
            self._log_serving("reloaded")
            coordinator.metrics.add("reloads_total", "ok")
            return await self._status()

    def _next_snapshot(self) -> tuple[ConfigSnapshot, list[str]]:
        running = self._coordinator.snapshot
        settings, ignored = without_restart_settings(self._read_settings(), running.settings)
        snapshot = load_snapshot(settings)
        # An unchanged model is reused, since open transactions would keep each copy in memory.
        if snapshot.model.identity == running.model.identity:
            snapshot = snapshot._replace(model=running.model)
        return snapshot, ignored

    async def _status(self) -> control.Answer:
        coordinator, snapshot = self._coordinator, self._coordinator.snapshot
        return {
            "version": accfilter.__version__,
            "process": os.getpid(),
            "mode": mode_of(snapshot.settings, snapshot.model),
            "model": snapshot.model.identity,
            "listeners": self._addresses,
            "workers": len(coordinator.live_workers()),
            "budget": coordinator.load_state.budget,
            "verdicts": int(sum(coordinator.metrics.values["verdicts_total"].values())),
            "warnings": warnings_about(snapshot),
        }

    async def _sync(self) -> control.Answer:
        await self._pool.catch_up()  # So that the history has the latest verdicts.
        return await self._with_store(lambda store: {})

    async def _correct(self, label: Label, user: str, message: str) -> control.Answer:
        """The message is in Latin-1, which leaves its bytes as they are."""
        snapshot = self._coordinator.snapshot

        def record(store: Store) -> control.Answer:
            given = Dropped(label, user, message.encode("latin-1"))
            return {"store": store.name, **take_correction(store, snapshot, given)._asdict()}

        return await self._with_store(record)

    async def _with_store(self, job: Callable[[Store], control.Answer]) -> control.Answer:
        """Answer once the job is done, and all that is then in the store has reached the workers."""
        try:
            async with asyncio.timeout(_SYNC_SECONDS):
                return await asyncio.wrap_future(self._coordinator.store_writer.submit(job))
        except TimeoutError:
            return {"error": "it cannot read its store; see its log"}
        except AccfilterError as error:
            return {"error": str(error)}

    async def _feed_watchdog(self) -> None:
        while interval := process.watchdog_seconds():
            if self._coordinator.live_workers():
                process.notify_systemd("WATCHDOG=1")
            await asyncio.sleep(interval)

    async def _answer_http(self, path: str, authorization: str) -> http.Response:
        coordinator = self._coordinator
        match path:
            case "/":
                coordinator.refresh_gauges()
                return status.page(coordinator, authorization)
            case "/sign-in":
                return status.sign_in(coordinator, authorization)
            case "/metrics":
                return await self._metrics()
            case "/healthz":
                return _check(bool(coordinator.live_workers()), "no worker is answering")
            case "/readyz":
                is_serving = self._is_ready and not self._is_stopping
                return _check(is_serving and any(coordinator.live_workers()), "not taking new mail")
        return http.Response(404, b"not found; try /, /sign-in, /metrics, /healthz, /readyz\n")

    async def _metrics(self) -> http.Response:
        metrics, settings = self._coordinator.metrics, self._coordinator.snapshot.settings
        if run := await asyncio.to_thread(retraining.last_run, settings.state_dir):
            metrics.set("retrain_failed", run.has_failed)
            metrics.set("retrain_timestamp_seconds", run.time)
        await self._pool.catch_up()
        self._coordinator.refresh_gauges()
        return http.Response(200, metrics.exposition(), {"Content-Type": CONTENT_TYPE})


def _check(holds: bool, otherwise: str) -> http.Response:
    return http.Response(200, b"ok\n") if holds else http.Response(503, f"{otherwise}\n".encode())
