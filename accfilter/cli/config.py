"""`accfilter config`"""

from pathlib import Path

import click

from accfilter.cli import options, output


@click.group("config")
def command() -> None:
    """Check the settings."""


@command.command()
@options.config
@click.argument("file", type=options.FILE, required=False)
def check(config: Path | None, file: Path | None) -> None:
    """Check the config file, the ACCFILTER_* variables and the files that they name."""
    from accfilter.config.loading import find_file, load_settings
    from accfilter.daemon.edition import load_edition, warnings_about

    found = find_file(file or config)
    edition = load_edition(load_settings(found))
    for warning in warnings_about(edition):
        output.note(f"Warning: {warning}")
    subject = f"{found} is" if found else "There is no config file; the defaults and variables are"
    output.say(f"{subject} valid.")
