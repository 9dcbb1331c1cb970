"""`accfilter samples`"""

from pathlib import Path
from typing import Any

import click

from accfilter.cli import options, output, shelves
from accfilter.store.contract import Shelf


@click.group("samples")
def command() -> None:
    """Review early refusals that were read to the end as a check."""


shelves.add_commands(command, Shelf.SAMPLES)


@command.command()
@click.argument("verdict", type=click.Choice(["ham", "spam"]))
@click.argument("keys", metavar="ID...", nargs=-1, required=True)
@options.site
def label(verdict: str, keys: list[str], config: Path | None, **flags: Any) -> None:
    """Say what samples are. They then count in retraining."""
    for key in keys:
        with shelves.opened(Shelf.SAMPLES, key, config, **flags) as (_, store, item, message):
            shelves.record_correction(store, item, message, verdict == "spam")
            store.discard(Shelf.SAMPLES, [item.key])
        output.say(f"Recorded {item.key} as {verdict}.")
