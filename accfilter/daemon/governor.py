"""One budget for all workers, from their backlog, Postfix's queue and the cost that they spend."""

import asyncio
import math
from collections.abc import Callable, Iterable

from accfilter.daemon.messages import Edition
from accfilter.daemon.postfix_queue import queue_length
from accfilter.engine.judge import Allowance
from accfilter.engine.load import DeltaChooser, LoadMonitor
from accfilter.errors import AccfilterError
from accfilter.verdict import Verdict


class Governor:
    def __init__(self, edition: Edition) -> None:
        self.edition = edition
        self.monitor = LoadMonitor()
        self.postfix_queue: int | None = None
        self._chooser = DeltaChooser()
        self._updated = -math.inf

    def spent(self, verdicts: Iterable[Verdict]) -> None:
        for verdict in verdicts:
            self._chooser.spent(verdict.cost, verdict.budget)

    def allowance(self, now: float, backlog: float, at_next_hop: int = 0) -> Allowance:
        settings = self.edition.settings
        elapsed, self._updated = now - self._updated, now
        allowance = self.monitor.update(
            settings.load, elapsed, backlog, self.postfix_queue, at_next_hop
        )
        if settings.all_stages:
            return Allowance()
        if settings.budget is not None:
            allowance = Allowance(settings.budget)
        if settings.load.adapt_delta:
            return allowance._replace(delta=self._chooser.delta(self.edition.model.table))
        return allowance

    async def watch_postfix(self, on_failure: Callable[[str], None]) -> None:
        last_failure = None
        while True:
            load, length = self.edition.settings.load, None
            if load.postfix_queue is not None:
                try:
                    length = await asyncio.to_thread(queue_length, load.postfix_queue)
                    last_failure = None
                except AccfilterError as error:
                    if str(error) != last_failure:
                        on_failure(f"Postfix's queue length is unknown: {error}")
                    last_failure = str(error)
            self.postfix_queue = length
            await asyncio.sleep(load.queue_poll_seconds)
