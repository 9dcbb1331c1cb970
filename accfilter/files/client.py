"""Having a message's files opened, by a process that is started at first need and then kept."""

import asyncio
import contextlib
import hashlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self, TypeVar

from accfilter.common.errors import AccfilterError
from accfilter.corpus.stored import bare_message
from accfilter.files import IDLE_SECONDS, LENGTH_BYTES, WITH_LINKS, WITHOUT_LINKS
from accfilter.files.blocks import Source, blocks_of
from accfilter.message.file_parts import FileScanner
from accfilter.message.file_report import (
    MAX_CPU_SECONDS,
    MAX_FILE_BYTES,
    WHOLE_MESSAGE,
    Cause,
    Report,
    RiskyFile,
)
from accfilter.message.headers import Header, split_message

Result = TypeVar("Result")

_COMMAND = (sys.executable, "-P", "-m", "accfilter.files.opener")
# The rest of the environment may hold passwords.
_PASSED_ON = ("LD_LIBRARY_PATH", "LIBARCHIVE", "PYTHONHOME")
_START_SECONDS = 20
_GRACE_SECONDS = 0.1
_MAX_ANSWER_BYTES = 8 << 20
_DONE = b'\n["done"]\n'
_LIMITS_OF_A_CHILD = frozenset({Cause.CRASHED, Cause.PAST_LIMITS})
_MOST_HASHED_BYTES = 512 * 1024
_MOST_REMEMBERED = 4096
# A fork costs several times what a usual file does, so on a busy site a child that has found nothing
# amiss takes further messages. It is not kept for long, in case a file has taken it over.
_REUSE_SECONDS = IDLE_SECONDS / 2
_MOST_BUSY_SECONDS = MAX_CPU_SECONDS / 10


class OpenerError(AccfilterError):
    """The files were not opened, through no fault of the message's. It should be deferred."""


@dataclass
class _Child:
    connection: socket.socket
    born: float
    pid: int = 0
    busy_seconds: float = 0

    @property
    def is_fit(self) -> bool:
        is_young = time.monotonic() - self.born < _REUSE_SECONDS
        return is_young and self.busy_seconds < _MOST_BUSY_SECONDS


def _had_its_chance(pid: int) -> bool:
    """Whether a child that is late is stuck or has had ample time, and was not merely starved."""
    try:
        status = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
    except OSError:
        return False
    seconds = (int(status[11]) + int(status[12])) / os.sysconf("SC_CLK_TCK")  # proc_pid_stat(5).
    return status[0] in (b"S", b"T") or seconds > MAX_CPU_SECONDS / 2


def _report_of(lines: list[bytes]) -> Report:
    """The child has parsed a stranger's bytes, so it is not trusted to be well-formed."""
    report, path = Report(), WHOLE_MESSAGE
    with contextlib.suppress(ValueError, RecursionError):
        for line in lines:
            match json.loads(line):
                case ["at", str(reached)]:
                    path = reached
                case ["program", str(program)]:
                    report.programs.append(program)
                case ["risky", str(file), str(cause)]:
                    report.risky.append(RiskyFile(file, Cause(cause)))
                case ["link", str(url)]:
                    report.links.append(url)
                case ["done"]:
                    return report
    report.risky.append(RiskyFile(path, Cause.CRASHED))
    return report


def _hash_of_images(message: bytes) -> bytes:
    block, body = split_message(bare_message(message))
    scanner = FileScanner(Header(block), keeps_all=True)
    scanner.feed(body)
    images = (file.data for file in scanner.files() if file.must_be_opened)
    return hashlib.sha256(b"".join(hashlib.sha256(image).digest() for image in images)).digest()


class Opener:
    def __init__(
        self,
        most_running: int = 4,
        most_waiting: int = 64,
        seconds: float = 4.5,
        command: Sequence[str] = _COMMAND,
    ) -> None:
        self._turns = asyncio.Semaphore(most_running)
        self._room = most_running + most_waiting
        self._seconds = seconds
        self._command = command
        self._blocking = threading.Lock()
        self._images_without_links: OrderedDict[bytes, None] = OrderedDict()
        self._idle: dict[bytes, list[_Child]] = {WITH_LINKS: [], WITHOUT_LINKS: []}
        self._control: socket.socket | None = None
        self.process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop().connection.close()
        if self._control is not None:
            self._control.close()
        if self.process is not None:
            self.process.kill()
            self.process.wait()
        self._control = self.process = None

    async def open(self, message: Source, wants_links: bool = True) -> Report:
        """Raises OpenerError if the failure is ours. It may be cancelled at any point.

        Unless it `wants_links`, none is sought, so images are not decoded and PDFs are not drawn.
        """
        if not self._room:
            raise OpenerError("too many messages are waiting to have their files opened")
        self._room -= 1
        try:
            async with self._turns:
                lines = [] if wants_links else await self._ask(message, WITHOUT_LINKS)
                if wants_links or b'["picture"]' in lines:
                    lines = await self._ask(message, WITH_LINKS)
                return _report_of(lines)
        except OSError as error:
            raise OpenerError(f"cannot open files: {str(error) or 'no answer in time'}") from error
        finally:
            self._room += 1

    async def open_images(self, message: IO[bytes], wants_links: bool) -> Report:
        """As `open`, for a message whose files can hide only links. A sender's logos repeat."""
        size = message.seek(0, os.SEEK_END)
        if not wants_links and size <= MAX_FILE_BYTES:
            return Report()
        if size > _MOST_HASHED_BYTES:
            return await self.open(message, wants_links)
        message.seek(0)
        # The key is for all of its images, since one that a limit left unread may hold a link.
        key = _hash_of_images(message.read())
        if (
            key not in self._images_without_links
            and (report := await self.open(message)) != Report()
        ):
            return report
        self._images_without_links[key] = None
        self._images_without_links.move_to_end(key)
        if len(self._images_without_links) > _MOST_REMEMBERED:
            self._images_without_links.popitem(last=False)
        return Report()

    def run_blocking(self, work: Coroutine[Any, Any, Result]) -> Result:
        """For commands. It uses a thread, as its caller may be inside an event loop."""
        with self._blocking, ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, work).result()

    def _start(self) -> socket.socket:
        self.close()
        environment = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        with theirs:
            self.process = subprocess.Popen(
                self._command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,
            )
        return self._control

    def _connect(self, wanted: bytes) -> socket.socket:
        control = self._control
        if control is None or self.process is None or self.process.poll() is not None:
            control = self._start()
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours).setblocking(False)
            socket.send_fds(control, [wanted], [theirs.fileno()])
            on_failure.pop_all()
        return ours

    async def _ask(self, message: Source, wanted: bytes) -> list[bytes]:
        """A crash or a limit in a used child may be an earlier message's doing, so it is not believed."""
        idle = self._idle[wanted]
        while idle and not idle[-1].is_fit:
            idle.pop().connection.close()
        if idle:
            with contextlib.suppress(OSError, OpenerError):
                lines = await self._lines_from(idle.pop(), message, idle)
                if _LIMITS_OF_A_CHILD.isdisjoint(risky.cause for risky in _report_of(lines).risky):
                    return lines
        return await self._lines_from(
            _Child(self._connect(wanted), time.monotonic()), message, idle
        )

    async def _lines_from(self, child: _Child, message: Source, idle: list[_Child]) -> list[bytes]:
        with contextlib.ExitStack() as unless_kept:
            unless_kept.enter_context(child.connection)
            lines = await self._converse(child, message)
            report = _report_of(lines)
            if child.is_fit and not (report.programs or report.risky):
                unless_kept.pop_all()
                idle.append(child)
        return lines

    async def _converse(self, child: _Child, message: Source) -> list[bytes]:
        loop, connection, answer = asyncio.get_running_loop(), child.connection, bytearray()

        async def hear() -> bool:
            answer.extend(more := await loop.sock_recv(connection, 1 << 16))
            return bool(more)

        size = len(message) if isinstance(message, bytes) else message.seek(0, os.SEEK_END)
        async with asyncio.timeout(self._seconds if child.pid else _START_SECONDS):
            await loop.sock_sendall(connection, size.to_bytes(LENGTH_BYTES))
            async for block in blocks_of(message):
                await loop.sock_sendall(connection, block)
            while b"\n" not in answer:
                if not await hear():
                    raise OpenerError("the process that opens files did not start; see its log")
        # Only before it has parsed anything can a child be believed about whom to kill.
        child.pid = child.pid or int(json.loads(answer.partition(b"\n")[0])[1])

        async def hear_the_rest() -> None:
            while not answer.endswith(_DONE) and len(answer) < _MAX_ANSWER_BYTES and await hear():
                pass

        began, hearing = time.monotonic(), asyncio.create_task(hear_the_rest())
        try:
            if not (await asyncio.wait([hearing], timeout=self._seconds))[0]:
                had_its_chance = _had_its_chance(child.pid)
                # If it was we who stalled, the child is asleep because its answer is waiting.
                await asyncio.wait([hearing], timeout=_GRACE_SECONDS * had_its_chance)
                if not (hearing.done() or had_its_chance):
                    raise OpenerError("the host is too busy to open files in time")
            if hearing.done():
                hearing.result()
        finally:
            child.busy_seconds += time.monotonic() - began
            if not hearing.done() or len(answer) >= _MAX_ANSWER_BYTES:
                with contextlib.suppress(OSError):
                    os.kill(child.pid, signal.SIGKILL)
                hearing.cancel()
                # The loop must let go of the socket before it closes.
                await asyncio.wait([hearing])
        return bytes(answer).splitlines()
