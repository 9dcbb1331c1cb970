"""`accfilter alerts`"""

import os
import re
import time
from pathlib import Path

import click

from accfilter.cli import options, output
from accfilter.common.errors import ConfigError
from accfilter.daemon.troubles import Trouble
from accfilter.setup import alerts


def _job(text: str) -> str:
    if found := re.fullmatch(r"(?:accfilter-)?([a-z0-9-]{1,40})", text.lower()):
        return found[1]
    raise ValueError(f"{text!r} is not a job's name, such as backup")


@click.command("alerts")
@click.option("--failed", type=options.Parsed("job", _job), help="Also tell that this job failed.")
@click.option("--test", is_flag=True, help="Only send a test, to see that alerts arrive.")
@options.site
def alerts_command(
    failed: str | None, test: bool, config: Path | None, state_dir: str | None
) -> None:
    """Mail the postmaster any new trouble, such as a daemon that is down. A timer runs this."""
    if test and failed:
        raise click.UsageError("give --test or --failed, and not both")
    known = []
    try:
        settings = options.settings_from(config, state_dir=state_dir)
        alerts.remember_route(settings)
    except ConfigError as error:
        named = state_dir or os.environ.get("STATE_DIRECTORY")  # systemd sets it.
        folder = options.state_folder(config, named)
        settings, trouble = alerts.settings_despite(error, folder)
        known.append(trouble)
    if test:
        trial = Trouble("test", time.time(), "This is a test", "Alerts reach you.")
        alerts.mail(settings, [trial], output.say)
        return
    if failed:
        alerts.note_failure(settings.state_dir, failed)
    alerts.mail_news(settings, known, output.say)
