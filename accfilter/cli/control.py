"""Asking the running daemon: `status` and `reload`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from accfilter.cli import options, output
from accfilter.common.errors import AccfilterError
from accfilter.daemon import control


def checked(answers: list[control.Answer], state_dir: Path) -> Iterator[control.Answer]:
    if not answers:
        raise AccfilterError(f"no daemon is running on {state_dir}; start it, or give its --config")
    for answer in answers:
        if "error" in answer:
            raise AccfilterError(f"the daemon answered: {answer['error']}")
        yield answer


def _show(answers: list[dict[str, Any]], state_dir: Path, as_json: bool = False) -> None:
    for answer in checked(answers, state_dir):
        if as_json:
            click.echo(json.dumps(answer))
            continue
        output.say(
            f"accfilter {answer['version']} (process {answer['process']}) serves model {answer['model']} in "
            f"{answer['mode']} mode."
        )
        output.say("Listeners: " + ", ".join(map(" ".join, answer["listeners"].items())))
        output.say(
            f"Workers: {answer['workers']}. Budget: {answer['budget']:g}. Verdicts: {answer['verdicts']:,}."
        )
        for warning in answer["warnings"]:
            output.note(f"Warning: {warning}")


@click.command("status")
@options.as_json
@options.site
def status_command(as_json: bool, config: Path | None, state_dir: str | None) -> None:
    """Ask the running daemon how it is."""
    folder = options.state_folder(config, state_dir)
    _show(control.ask(folder, "status"), folder, as_json)


@click.command("reload")
@options.site
def reload_command(config: Path | None, state_dir: str | None) -> None:
    """Have the daemon read its settings and model again, and say whether it did."""
    folder = options.state_folder(config, state_dir)
    answers = control.reload(folder)
    _show(answers, folder)
    require_no_restart(answers)


def require_no_restart(answers: list[dict[str, Any]]) -> None:
    for answer in answers:
        if unchanged := answer.get("needs_restart"):
            raise AccfilterError(
                f"the daemon keeps its old {', '.join(unchanged)}, and has read the rest; restart it"
            )


def wait_for_daemon(state_dir: Path) -> None:
    """After a correction, return when the daemon has it. It stands in the store whatever happens."""
    try:
        answers = control.ask(state_dir, "sync")
    except AccfilterError as error:
        answers = [{"error": str(error)}]
    if causes := [answer["error"] for answer in answers if "error" in answer]:
        output.note(f"Warning: the daemon does not have it yet: {causes[0]}")
    elif answers:
        output.note("The daemon has it.")
