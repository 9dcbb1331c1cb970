"""A serving process: its limits, its event loop, and what it tells systemd (sd_notify(3))."""

import contextlib
import ctypes
import gc
import logging
import os
import resource
import socket
import sys
import time
from collections.abc import Coroutine
from typing import Any

import uvloop

from accfilter.message.domains import registered_domain
from accfilter.model.traits import lists

_C_LIBRARY = ctypes.CDLL(None)
_OPEN_FILES = 65_536
# A thread that writes the log or the store must give way to the loop sooner than Python's 5 ms.
_SWITCH_INTERVAL_SECONDS = 0.001
_M_ARENA_MAX = -8


def run_loop(main: Coroutine[Any, Any, None]) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    logging.getLogger("mail.log").disabled = True  # aiosmtpd's own, which quotes every command.
    with contextlib.suppress(AttributeError):  # Other C libraries have no such call.
        # By default each thread has a heap, whose free space the others cannot use (mallopt(3)).
        _C_LIBRARY.mallopt(_M_ARENA_MAX, 1)
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    for host in ("example.org", "bücher.example"):
        registered_domain(host)  # Loads the suffix list and IDNA's tables before a client waits.
    lists.preload()
    # What is loaded by this point is never freed, so the garbage collector can skip it.
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)
    uvloop.run(main)


def release_free_memory() -> None:
    """Large messages leave holes in the heap, which glibc keeps until asked (malloc_trim(3))."""
    with contextlib.suppress(AttributeError):  # Other C libraries have no such call.
        _C_LIBRARY.malloc_trim(0)


def notify_systemd(*lines: str) -> None:
    if not (path := os.environ.get("NOTIFY_SOCKET")):
        return
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)
        sender.sendto("\n".join(lines).encode(), "\0" + path[1:] if path[0] == "@" else path)


def notify_reloading() -> None:
    notify_systemd("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")


def watchdog_seconds() -> float | None:
    """Return how often to say that we are alive, if systemd is listening for it."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    return int(microseconds) / 3e6 if microseconds.isdigit() else None
