"""`accfilter demo`"""

import tempfile
from pathlib import Path

import click

from accfilter.cli import output


@click.command("demo")
def command() -> None:
    """Watch the real daemon refuse and deliver sample mail, all on loopback."""
    from accfilter.demo import show

    with tempfile.TemporaryDirectory(prefix="accfilter-demo-") as folder:
        show.run(Path(folder), output.say)
