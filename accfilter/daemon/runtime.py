"""Setting a serving process up, and running its event loop."""

import contextlib
import gc
import logging
import resource
import sys
from collections.abc import Coroutine
from typing import Any

import uvloop

from accfilter.mail.domains import registered_domain

_OPEN_FILES = 65_536
# A thread that writes the log or the store must give way to the loop sooner than Python's 5 ms.
_THREAD_TURN_SECONDS = 0.001


def run(main: Coroutine[Any, Any, None]) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    logging.getLogger("mail.log").disabled = True  # aiosmtpd's own, which quotes every command.
    sys.setswitchinterval(_THREAD_TURN_SECONDS)
    registered_domain("example.org")  # Loads the suffix list before a client has to wait for it.
    # What is loaded by now stays for good, and the collector need not walk it again and again.
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)
    uvloop.run(main)
