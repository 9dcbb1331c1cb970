"""Spreading a long list of independent jobs over the cores, in order."""

import itertools
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

_BATCH = 250
_inherited: list[Callable[[Any], Any]] = []


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def ordered_map(work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
    """Like `map`. The workers are forked, so `work` may hold a model without its being copied."""
    remaining = iter(jobs)
    opening = list(itertools.islice(remaining, 2 * _BATCH))
    remaining = itertools.chain(opening, remaining)
    cores = usable_cores()
    if len(opening) < 2 * _BATCH or cores == 1 or multiprocessing.current_process().daemon:
        yield from map(work, remaining)
        return
    from concurrent.futures import Future, ProcessPoolExecutor  # noqa: PLC0415 - Slow to import.

    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _adopt, (work,)) as pool:
        pending: deque[Future[list[Result]]] = deque()
        while batch := list(itertools.islice(remaining, _BATCH)):
            pending.append(pool.submit(_run, batch))
            if len(pending) > 2 * cores:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def _adopt(work: Callable[[Any], Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent reports an interruption, once.
    _inherited.append(work)


def _run(batch: list[Any]) -> list[Any]:
    return list(map(_inherited[-1], batch))
