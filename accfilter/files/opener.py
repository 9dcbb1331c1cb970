"""The process that opens files. Its standard input is a socket, over which it is sent connections.

It loads the parsers once, and forks for each connection. The child locks itself in, and then reads
messages and writes a line of JSON for each finding.
"""

import contextlib
import encodings
import functools
import gc
import importlib
import json
import locale
import logging
import os
import pkgutil
import resource
import signal
import socket
import warnings
from typing import TYPE_CHECKING

from accfilter.files import IDLE_SECONDS, LENGTH_BYTES, WITH_LINKS
from accfilter.files.search import Search
from accfilter.message.decoding import decode_unlabelled
from accfilter.message.file_report import MAX_CPU_SECONDS, MAX_MEMORY_BYTES, WHOLE_MESSAGE, Cause

if TYPE_CHECKING:
    from accfilter.files.links import LinkReader

MAX_MESSAGE_BYTES = 80 << 20
_NOBODY = 65534
_ORPHAN_SECONDS = 60
_LIMITS = {
    # With no new descriptor there is no socket and no file. OpenSSH has a sandbox of this kind. It
    # takes no privilege, namespace or filter, so it holds under systemd and in any container.
    resource.RLIMIT_NOFILE: 0,
    resource.RLIMIT_NPROC: 0,
    resource.RLIMIT_FSIZE: 0,
    resource.RLIMIT_CORE: 0,
    resource.RLIMIT_AS: MAX_MEMORY_BYTES,
    resource.RLIMIT_CPU: MAX_CPU_SECONDS,
}


def lock_in(connection: socket.socket) -> None:
    """Keep only `connection`, and give up the means to get anything else."""
    # Root could raise its limits again. Where it cannot change its user, it cannot do that either.
    if os.geteuid() == 0:
        with contextlib.suppress(OSError):
            os.setgroups([])
            os.setgid(_NOBODY)
            os.setuid(_NOBODY)
    os.closerange(0, connection.fileno())
    for limit, most in _LIMITS.items():
        hard = resource.getrlimit(limit)[1]
        lowest = most if hard == resource.RLIM_INFINITY else min(most, hard)
        resource.setrlimit(limit, (lowest, lowest))
    signal.alarm(_ORPHAN_SECONDS)


def _answer(connection: socket.socket, links: "LinkReader | None") -> None:
    def tell(*event: str) -> None:
        connection.sendall(json.dumps(event).encode() + b"\n")

    lock_in(connection)
    stream = connection.makefile("rb")
    while length := stream.read(LENGTH_BYTES):
        signal.alarm(_ORPHAN_SECONDS)
        size = int.from_bytes(length)
        message, unread = stream.read(min(size, MAX_MESSAGE_BYTES)), size - MAX_MESSAGE_BYTES
        while unread > 0 and (skipped := stream.read(min(unread, 1 << 20))):
            unread -= len(skipped)
        # Until this line none of it has been parsed, so a failure before it is not the message's.
        tell("begun", str(os.getpid()))
        if size > MAX_MESSAGE_BYTES:
            tell("risky", WHOLE_MESSAGE, Cause.PAST_LIMITS)
        Search(tell, links).run(message)
        del message
        signal.alarm(IDLE_SECONDS)
        tell("done")


def _load_what_is_lazy() -> None:
    """A child can open no file, so whatever a library would load on demand is loaded now."""
    for codec in pkgutil.iter_modules(encodings.__path__, "encodings."):
        with contextlib.suppress(ImportError):  # Some exist only on Windows.
            importlib.import_module(codec.name)
    decode_unlabelled(b"\xff")
    # libarchive drops a member's name if the locale cannot spell it.
    locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    logging.disable()
    warnings.simplefilter("ignore")
    gc.freeze()


@functools.cache
def _link_reader() -> "LinkReader":
    from accfilter.files.links import LinkReader  # noqa: PLC0415 - Often unused.

    reader = LinkReader()
    gc.freeze()
    return reader


def _reap(*_: object) -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def main() -> None:
    _load_what_is_lazy()
    # Ignoring the signal would reap them too, but their CPU time would then be counted nowhere.
    signal.signal(signal.SIGCHLD, _reap)
    control = socket.socket(fileno=0)
    while (request := socket.recv_fds(control, 1, 1))[1]:
        wanted, descriptors, *_ = request
        links = _link_reader() if wanted == WITH_LINKS else None
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    _answer(connection, links)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
