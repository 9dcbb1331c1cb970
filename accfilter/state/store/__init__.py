"""What outlives a process: history, marks and kept mail. In SQLite, or Redis for several hosts."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `learn --spool` imports this package, and must start quickly.
    from accfilter.config.settings import Settings
    from accfilter.state.store.contract import Store

SQLITE_NAME = "store.sqlite"


def connect(settings: "Settings", create: bool = True) -> "Store":
    """Open the configured store, and migrate it. Without `create`, a missing file is an error."""
    if settings.store.url is not None:
        from accfilter.state.store.redis import RedisStore  # noqa: PLC0415 - Only the one in use is loaded.

        return RedisStore(settings.store.url.get_secret_value())
    from accfilter.state.store.sqlite import SqliteStore  # noqa: PLC0415

    return SqliteStore(settings.state_dir / SQLITE_NAME, create)


def open_store(settings: "Settings", create: bool = True) -> "Store":
    return with_waiting_copies(connect(settings, create), settings.state_dir)


def with_waiting_copies(store: "Store", state_dir: Path) -> "Store":
    """Take in the quarantined mail that a daemon left on disk."""
    from accfilter.state.store import quarantine_spool  # noqa: PLC0415

    with contextlib.ExitStack() as on_error:
        on_error.push(store)
        list(quarantine_spool.move_into(store, state_dir, patience=2))
        on_error.pop_all()
    return store


def replacement(settings: "Settings") -> contextlib.AbstractContextManager["Store"]:
    """Give an empty store, which takes the configured one's place at one stroke if all goes well."""
    if settings.store.url is not None:
        from accfilter.state.store import redis  # noqa: PLC0415

        return redis.replacement(settings.store.url.get_secret_value())
    from accfilter.state.store import sqlite  # noqa: PLC0415

    return sqlite.replacement(settings.state_dir / SQLITE_NAME)
