"""Listing and showing kept mail, for `quarantine` and `samples`."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from accfilter.cli import options, output
from accfilter.errors import StoreError
from accfilter.store.contract import Item, Shelf, Store

if TYPE_CHECKING:
    from accfilter.config.settings import Settings


@contextlib.contextmanager
def opened(
    shelf: Shelf, key: str, config: Path | None, **flags: Any
) -> Iterator[tuple["Settings", Store, Item, bytes]]:
    from accfilter.store import open_store

    settings = options.settings_from(config, **flags)
    with open_store(settings, create=False) as store:
        key = key.strip("<>(). ").lower()
        item, message = store.item(shelf, key), store.content(shelf, key)
        if item is None or message is None:
            raise StoreError(
                f"no message {key} is kept in {shelf}; it may have expired, been too large, or been "
                f"refused before DATA. 'accfilter history {key}' tells what happened to it"
            )
        yield settings, store, item, message


def record_correction(store: Store, item: Item, message: bytes, is_spam: bool) -> None:
    from accfilter.networks import NetworkSet
    from accfilter.store.corrections import as_delivered, correct

    delivered = as_delivered(item.facts, message)
    correct(
        store, delivered, "spam" if is_spam else "ham", "", NetworkSet(), item.facts["evidence"]
    )


def add_commands(group: click.Group, shelf: Shelf) -> None:
    @group.command("list")
    @click.option("--address", metavar="ADDRESS", help="A sender or recipient, or a domain.")
    @click.option("--since", type=options.MOMENT, help="Such as 2h, 7d or 2026-03-01T09:30.")
    @click.option(
        "--limit", type=click.IntRange(0), default=50, show_default=True, help="0 for all."
    )
    @options.as_json
    @options.site
    def list_(
        address: str | None,
        since: float | None,
        limit: int,
        as_json: bool,
        config: Path | None,
        **flags: Any,
    ) -> None:
        """List what is kept, newest first."""
        from accfilter.store import open_store
        from accfilter.store.query import Query

        query = Query(address=address, since=since or 0.0)
        with open_store(options.settings_from(config, **flags), create=False) as store:
            records = [
                {**item.facts, "size": item.size}
                for item in store.items(shelf)
                if query.matches(item.facts)
            ]
        if as_json:
            for record in records[: limit or None]:
                click.echo(json.dumps(record))
            return
        output.table(
            ("time", "id", "state", "score", "from", "to", "subject"),
            (
                (
                    output.local_time(record["time"]),
                    record["id"],
                    record.get("state", record["verdict"]),
                    record["score"],
                    record["sender"] or "<>",
                    ",".join(record["recipients"][:3]),
                    (record["subject"] or "")[:60],
                )
                for record in records[: limit or None]
            ),
        )
        if 0 < limit < len(records):
            output.note(f"These are the newest {limit} of {len(records)}; --limit 0 lists all.")

    @group.command()
    @click.argument("key", metavar="ID")
    @click.option("--raw", is_flag=True, help="Write its very bytes, to save or to pipe.")
    @options.site
    def show(key: str, raw: bool, config: Path | None, **flags: Any) -> None:
        """Print a message, with any control characters spelled out."""
        with opened(shelf, key, config, **flags) as (_, _, _, message):
            if raw:
                sys.stdout.buffer.write(message)
                return
            for line in message.splitlines():
                output.say(line.decode("utf-8", "replace").expandtabs())
