"""`accfilter quarantine`"""

import asyncio
from pathlib import Path
from typing import Any

import click

from accfilter.cli import options, output, shelves
from accfilter.errors import AccfilterError
from accfilter.store.contract import Shelf


@click.group("quarantine")
def command() -> None:
    """Look at mail that was refused after DATA, and deliver it after all."""


shelves.add_commands(command, Shelf.QUARANTINE)


@command.command("release")
@click.argument("key", metavar="ID")
@click.option("--reinject", metavar="HOST:PORT", help="A Postfix listener that does not filter.")
@click.option("--again", is_flag=True, help="Send it even if it was released before.")
@options.site
def release_(key: str, again: bool, config: Path | None, **flags: Any) -> None:
    """Deliver a message once, and record it as ham."""
    from accfilter.protocols.smtp.release import release

    with shelves.opened(Shelf.QUARANTINE, key, config, **flags) as (settings, store, item, message):
        replies = asyncio.run(release(settings, store, item, message, again))
        for address, reply in replies.items():
            output.say(f"{address}: {reply}")
        delivered = [reply.startswith("2") for reply in replies.values()]
        if any(delivered):
            shelves.record_correction(store, item, message, is_spam=False)
            output.say("Recorded as ham: this sender is no longer refused from that network.")
    if not all(delivered):
        raise AccfilterError("not every recipient has it; release it again to try those once more")
