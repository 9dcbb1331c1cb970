"""The folder in which quarantined mail is safe until the store has it.

A worker writes each copy here before it answers, so the answer holds whatever becomes of the store
or the daemon. Making a file costs several times more than adding to one, so a file takes all the
copies of a tenth of a second, and is locked meanwhile. Each copy is one line of JSON, with its size
and its verdict's record, and then the message.
"""

import contextlib
import errno
import fcntl
import json
import os
import queue
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import IO, NamedTuple

from accfilter.common.errors import AccfilterError
from accfilter.state.store.contract import Batches, KeptMail, Store
from accfilter.state.store.query import Record, to_json

FOLDER = "quarantine-spool"
_SUFFIX, _UNFINISHED = ".kept", ".unfinished"
_OPEN_SECONDS = 0.1
_BYTES_A_FILE = 4 << 20
_RECOUNT_SECONDS = 2
_ABANDONED_SECONDS = 3600


class _Copy(NamedTuple):
    record: Record
    message: IO[bytes]
    most_bytes: int
    done: Future[None]


class QuarantineSpool:
    """The writing side, which has a thread of its own."""

    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / FOLDER
        self._waiting: queue.SimpleQueue[_Copy | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._file: int | None = None
        self._file_bytes, self._closes_at = 0, 0.0
        self._folder_bytes, self._counted_at = 0, -float(_RECOUNT_SECONDS)

    def keep(self, record: Record, message: IO[bytes], most_bytes: int) -> Future[None]:
        """The result comes once the copy is on disk, or is the error that prevented it."""
        if self._thread is None:
            (thread := threading.Thread(target=self._run, daemon=True)).start()
            self._thread = thread
        self._waiting.put(copy := _Copy(record, message, most_bytes, Future()))
        return copy.done

    def close(self) -> None:
        if self._thread is not None:
            self._waiting.put(None)
            self._thread.join(2)
            self._thread = None

    def _run(self) -> None:
        while True:
            left = self._closes_at - time.monotonic()
            if left <= 0 or self._file_bytes >= _BYTES_A_FILE:
                self._close_file()
            try:
                copy = self._waiting.get(timeout=None if self._file is None else left)
            except queue.Empty:
                continue
            if copy is None:
                self._close_file()
                return
            self._write(copy)

    def _write(self, first: _Copy) -> None:
        """Those that came while the disk was busy share one write, so a slow disk still keeps up."""
        written: list[Future[None]] = []
        entries: list[bytes] = []
        for copy in self._beginning_with(first):
            try:
                entries += self._entry(copy)
                written.append(copy.done)
            except Exception as error:  # noqa: BLE001 - It is raised again where it is awaited.
                copy.done.set_exception(error)
            if sum(map(len, entries)) >= _BYTES_A_FILE:
                break
        try:
            if entries:
                self._append(b"".join(entries))
        except Exception as error:  # noqa: BLE001 - As above.
            for done in written:
                done.set_exception(error)
        else:
            for done in written:
                done.set_result(None)

    def _beginning_with(self, copy: _Copy | None) -> Iterator[_Copy]:
        while copy is not None:
            if copy.done.set_running_or_notify_cancel():
                yield copy
            if self._waiting.empty():
                return
            copy = self._waiting.get()
        self._waiting.put(None)

    def _entry(self, copy: _Copy) -> tuple[bytes, bytes]:
        """While the store is down the copies pile up, and must not fill Postfix's disk."""
        # Listing a long backlog for each message would take quadratic time.
        if time.monotonic() - self._counted_at >= _RECOUNT_SECONDS:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            self._folder_bytes = sum(map(_size_of, self._folder.iterdir()))
            self._counted_at = time.monotonic()
        copy.message.seek(0)
        message = copy.message.read()
        if self._folder_bytes + len(message) > copy.most_bytes:
            raise OSError(errno.ENOSPC, "store.quarantine_size is reached")
        self._folder_bytes += len(message)
        return to_json([len(message), copy.record]).encode() + b"\n", message

    def _append(self, entries: bytes) -> None:
        file, rest = self._open_file() if self._file is None else self._file, memoryview(entries)
        try:
            while rest:
                rest = rest[os.write(file, rest) :]
        except Exception:
            # These senders will try again, and must not then be in the quarantine twice.
            with contextlib.suppress(OSError):
                os.ftruncate(file, self._file_bytes)
            self._close_file()
            raise
        self._file_bytes += len(entries)

    def _open_file(self) -> int:
        """It gets its name only once it is locked, or a reader could take it away still empty."""
        stem = f"{self._folder}/{time.time_ns():016x}{secrets.token_hex(4)}"
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_error:
            always.callback(os.close, folder := os.open(self._folder, os.O_RDONLY))
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_DSYNC
            on_error.callback(os.close, file := os.open(stem + _UNFINISHED, flags, 0o600))
            fcntl.flock(file, fcntl.LOCK_EX)
            os.rename(stem + _UNFINISHED, stem + _SUFFIX)
            os.fsync(folder)
            on_error.pop_all()
        self._file, self._closes_at = file, time.monotonic() + _OPEN_SECONDS
        return file

    def _close_file(self) -> None:
        file, self._file, self._file_bytes = self._file, None, 0
        if file is not None:
            with contextlib.suppress(OSError):  # All that was written is on disk already.
                os.close(file)


def _size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:  # The store has just taken it.
        return 0


def move_into(store: Store, state_dir: Path, patience: float) -> Batches:
    """Put the waiting copies into the store, oldest first. The daemon and a command may both try.

    A file that a worker is still adding to is waited for, up to `patience` seconds in all.
    """
    folder, deadline = state_dir / FOLDER, time.monotonic() + patience
    paths: list[Path] = []
    copies: list[tuple[KeptMail, bytes]] = []
    for name in sorted(os.listdir(folder)) if os.access(folder, os.R_OK | os.X_OK) else ():
        path = folder / name
        with contextlib.suppress(FileNotFoundError):
            if name.endswith(_SUFFIX) and (data := _read(path, deadline)) is not None:
                paths.append(path)
                if not _add_copies(data, copies):
                    _move(store, copies, paths[:-1])
                    aside = path.rename(path.with_suffix(".bad"))
                    raise AccfilterError(f"{aside} is damaged, and not all of it is in quarantine")
            elif name.endswith(_UNFINISHED) and _age(path) > _ABANDONED_SECONDS:
                path.unlink()  # Its worker was killed before it wrote anything.
        if sum(kept.size for kept, _ in copies) >= _BYTES_A_FILE // 4:
            _move(store, copies, paths)
            paths, copies = [], []
            yield
    if paths:
        _move(store, copies, paths)
        yield


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime


def _read(path: Path, deadline: float) -> bytes | None:
    with open(path, "rb", buffering=0) as file:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return file.read()
            if time.monotonic() >= deadline:
                return None
            time.sleep(_OPEN_SECONDS / 10)


def _add_copies(data: bytes, copies: list[tuple[KeptMail, bytes]]) -> bool:
    """Say whether the file is sound. A copy cut short at its end got no answer, and is left out."""
    position = 0
    try:
        while start := data.find(b"\n", position) + 1:
            size, record = json.loads(data[position:start])
            if size < 0:
                return False
            if (position := start + size) <= len(data):
                kept = KeptMail(record["id"], record["time"], size, record)
                copies.append((kept, data[start:position]))
    except (ValueError, LookupError, TypeError):
        return False
    return True


def _move(store: Store, copies: list[tuple[KeptMail, bytes]], paths: list[Path]) -> None:
    with store.durably():  # The files are about to go, and may be the only copies.
        # If one is there already, it may have been released since, which must not be forgotten.
        store.quarantine.put(copies, replaces=False)
    for path in paths:
        path.unlink(missing_ok=True)
