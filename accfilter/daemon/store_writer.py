"""The thread that talks to the store. If the store is slow, locked or gone, mail does not notice."""

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from accfilter.common.errors import AccfilterError, StoreError
from accfilter.common.verdict import KeptMessage, ScoredVerdict
from accfilter.config.settings import Settings
from accfilter.daemon.local_copy import LocalCopy
from accfilter.daemon.messages import NewMarks, NewMemory, Report
from accfilter.state.memory import buckets, migration
from accfilter.state.memory.corrections import announced
from accfilter.state.store import SQLITE_NAME, connect, expiry, moving, quarantine_spool
from accfilter.state.store.contract import Batches, Entry, KeptMail, Mark, Store
from accfilter.state.store.kept import keep_extracts

Item = TypeVar("Item")
News = NewMarks | NewMemory | dict[str, Any] | str
"""What was read from the store. The last two are for the log: a correction, and a clock's step."""

_ROUND_SECONDS = 0.2
_RETRY_SECONDS = 1.0
_MAINTAIN_EVERY_SECONDS = 30
_MAINTENANCE_SECONDS_A_ROUND = 0.2
_QUARANTINE_SECONDS_A_ROUND = 0.5
_BATCH = 500
_MOST_WAITING = 20_000
_MOST_WAITING_ENTRIES = 100_000
_MOST_WAITING_EXTRACTS = 200
_MOST_WAITING_BYTES = 48 * 1024 * 1024


class StoreWriter:
    def __init__(
        self,
        settings: Settings,
        on_news: Callable[[News], None],
        on_failure: Callable[[str], None],
    ) -> None:
        """The callbacks are called on the writer's thread."""
        self.settings = settings
        self._has_started = threading.Event()
        self._on_news = on_news
        self._on_failure = on_failure
        self._verdicts: deque[ScoredVerdict] = deque()
        self._marks: deque[Mark] = deque()
        self._kept: deque[KeptMessage] = deque()
        self._delivered: deque[KeptMessage] = deque(maxlen=_MOST_WAITING_EXTRACTS)
        """Mail that is dropped from here loses only its chance to be trained on by its id."""
        self._learned: deque[Entry] = deque()
        # Only one thread changes each of these, so their difference needs no lock.
        self._bytes_taken = self._bytes_stored = 0
        self._local_copy = LocalCopy(settings.state_dir) if settings.store.url else None
        self._cursor = self._memory_cursor = 0
        self._generation: object = None
        self._buckets_sent: set[int] = set()
        self._is_memory_complete = False
        self._is_first_opening = True
        self._reason_to_decline: StoreError | None = None
        self._expiry_clock = expiry.ExpiryClock(settings.state_dir, on_news)
        self._unread_since = self._expired_until = time.time()
        self._maintenance: Batches | None = None
        self._next_maintenance = 0.0
        self._jobs: deque[tuple[Callable[[Store], Any], Future[Any]]] = deque(maxlen=100)
        self._is_closing = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self, task: Callable[[Store], None]) -> None:
        """`task` is more to do with the store in each round."""
        self._task = task
        if self._local_copy is not None:
            if (summaries := self._local_copy.summaries()) is not None:
                self._buckets_sent.update(summaries)
                self._on_news(NewMemory(summaries, is_complete=True))
        elif not _may_exist(self.settings.state_dir / SQLITE_NAME):
            # Even if the store cannot be made, it holds nothing that could spare a sender.
            self._on_news(NewMemory({}, is_complete=True))
        self._thread.start()

    def wait_for_start(self, seconds: float) -> None:
        """Wait for the first reading. Raise if the store is one that mail must not be trusted to."""
        self._has_started.wait(seconds)
        if self._reason_to_decline is not None:
            raise self._reason_to_decline

    def take(self, report: Report) -> bool:
        """Queue a report's entries, and say whether there was room for all of them."""
        has_room = max(len(self._verdicts), len(self._marks)) < _MOST_WAITING
        if has_room:
            self._verdicts += report.history
            self._marks += report.marks
        if len(self._learned) < _MOST_WAITING_ENTRIES:
            self._learned += report.learned
        elif report.learned:
            has_room = False
        # A deferred sender may retry at another host, and a reply may come, within the second.
        if report.marks or report.learned:
            self._wake.set()
        self._delivered += report.delivered
        for kept in report.kept:
            if self._bytes_taken - self._bytes_stored > _MOST_WAITING_BYTES:
                return False
            self._bytes_taken += len(kept.content)
            self._kept.append(kept)
        return has_room or not report.verdicts

    def submit(self, job: Callable[[Store], Item]) -> Future[Item]:
        """The result comes when the job is done, and the store has been read again."""
        result: Future[Item] = Future()
        self._jobs.append((job, result))
        self._wake.set()
        return result

    def close(self) -> None:
        self._is_closing = True
        self._wake.set()
        self._thread.join(10)

    def _run(self) -> None:
        store: Store | None = None
        is_last_round = False
        while not is_last_round:
            is_last_round = self._is_closing
            self._wake.clear()
            try:
                if store is None:
                    store = connect(self.settings)
                    self._prepare(store)
                self._round(store)
            except Exception as error:  # noqa: BLE001 - The thread must outlive any fault.
                is_expected = isinstance(error, AccfilterError)
                self._on_failure(str(error) if is_expected else traceback.format_exc())
                if store is not None:
                    store.close()
                store = self._maintenance = None
                self._cursor = self._memory_cursor = 0
                self._is_memory_complete = False
                if self._learned:  # Workers cannot know these correspondents, and must not refuse.
                    self._on_news(NewMemory({}, is_complete=False))
            self._has_started.set()
            if not self._is_closing:
                self._wake.wait(_ROUND_SECONDS if store else _RETRY_SECONDS)
        if store is not None:
            store.close()

    def _prepare(self, store: Store) -> None:
        store.damage.report = self._on_failure
        if self._is_first_opening:
            self._is_first_opening = False
            try:
                store.require_lasting()
            except StoreError as error:
                self._reason_to_decline = error
            else:
                moving.carry_over(self.settings, store)
        migration.migrate(store)

    def _round(self, store: Store) -> None:
        self._read(store)
        self._has_started.set()
        if self._jobs:  # A correction takes its DNS results from the history.
            self._write_history(store, len(self._verdicts))
            self._write_extracts(store)
        for _ in range(len(self._jobs)):
            self._run_job(store, *self._jobs.popleft())
        self._maintain(store)  # Before writing, since a full store gets room only from a purge.
        _drain(self._marks, store.marks.set)
        if self._learned:
            _drain(self._learned, lambda batch: buckets.remember(store.memory, batch, time.time()))
            self._read_memory(store)
        # Copies go first, or a page could show a refusal and say that its copy is gone.
        verdicts = len(self._verdicts)
        try:
            self._take_quarantined(store)
        finally:
            self._write_history(store, verdicts)
        _drain(self._kept, lambda batch: self._keep(store, batch))
        self._write_extracts(store)
        self._task(store)

    def _write_history(self, store: Store, count: int) -> None:
        _drain(
            self._verdicts,
            lambda batch: store.history.add([scored.as_record() for scored in batch]),
            count,
        )

    def _take_quarantined(self, store: Store) -> None:
        seconds, folder = _QUARANTINE_SECONDS_A_ROUND, self.settings.state_dir
        until = time.monotonic() + seconds
        try:
            for _ in quarantine_spool.move_into(store, folder, patience=seconds):
                if time.monotonic() > until:
                    return
        except StoreError:
            raise
        except (AccfilterError, OSError) as error:
            self._on_failure(str(error))

    def _write_extracts(self, store: Store) -> None:
        _drain(self._delivered, lambda batch: keep_extracts(store, batch))

    def _run_job(self, store: Store, job: Callable[[Store], Item], result: Future[Item]) -> None:
        if result.set_running_or_notify_cancel():
            try:
                done = job(store)
                self._read(store)
            except AccfilterError as error:
                result.set_exception(error)
            else:
                result.set_result(done)

    def _read(self, store: Store) -> None:
        if (generation := store.generation()) != self._generation:
            self._generation, self._cursor, self._memory_cursor = generation, 0, 0
        self._read_marks(store)
        self._read_memory(store)

    def _read_marks(self, store: Store) -> None:
        since = 0 if self._cursor else self._unread_since
        started = time.time()
        marks, self._cursor = store.marks.after(self._cursor)
        self._unread_since = started
        if marks:
            self._on_news(NewMarks(marks))
        for mark in marks:
            if mark[1] >= since and (correction := announced(mark)):
                self._on_news(correction)

    def _read_memory(self, store: Store) -> None:
        is_whole = self._memory_cursor == 0
        summaries, self._memory_cursor = store.memory.after(self._memory_cursor)
        if is_whole:  # A store that went back to an older state lacks buckets that workers have.
            summaries = dict.fromkeys(self._buckets_sent, b"") | summaries
            self._buckets_sent.clear()
        self._buckets_sent.update(bucket for bucket, summary in summaries.items() if summary)
        if summaries or not self._is_memory_complete:
            self._is_memory_complete |= not self._learned
            self._on_news(NewMemory(summaries, self._is_memory_complete))
            if self._local_copy is not None:
                self._local_copy.update_summaries(summaries)

    def _keep(self, store: Store, batch: Sequence[KeptMessage]) -> None:
        store.samples.put(
            (KeptMail(record["id"], record["time"], len(content), record), content)
            for record, content in batch
        )
        self._bytes_stored += sum(len(kept.content) for kept in batch)

    def _maintain(self, store: Store) -> None:
        """Go on with purging, but briefly, so that new records do not pile up."""
        now = time.monotonic()
        if self._maintenance is None and now >= self._next_maintenance:
            self._maintenance = self._maintenance_of(store)
            self._next_maintenance = now + _MAINTAIN_EVERY_SECONDS
        for _ in self._maintenance or ():
            if time.monotonic() - now > _MAINTENANCE_SECONDS_A_ROUND:
                return
        self._maintenance = None

    def _maintenance_of(self, store: Store) -> Batches:
        now = self._expiry_clock.now(store)
        try:
            store.require_lasting()
        except StoreError as error:  # Giving it up now would lose more than it may evict.
            self._on_failure(str(error))
        yield from expiry.purge(store, self.settings.store, now)
        yield from buckets.expire(store.memory, self._expired_until, now)
        self._expired_until = now


def _may_exist(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:
        return True


def _drain(
    waiting: deque[Item], write: Callable[[list[Item]], None], count: int | None = None
) -> None:
    """Write so many, or all that is waiting now. What could not be written waits for the next round."""
    count = len(waiting) if count is None else count
    for start in range(0, count, _BATCH):
        batch = [waiting.popleft() for _ in range(min(_BATCH, count - start))]
        try:
            write(batch)
        except AccfilterError:
            waiting.extendleft(reversed(batch))
            raise
