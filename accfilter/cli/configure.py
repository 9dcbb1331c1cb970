"""Seeing and changing the settings with no editor: `mode`, `config show` and `config set`."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click
import yaml

from accfilter.cli import options, output
from accfilter.cli.control import checked, require_no_restart
from accfilter.common.errors import AccfilterError, ConfigError
from accfilter.common.files import require_writable, write_atomically
from accfilter.config.file import find_file
from accfilter.config.loading import load_settings
from accfilter.config.values import Mode
from accfilter.daemon import control


def _from_daemon(state_dir: Path, command: str) -> control.Answer:
    return next(checked(control.ask(state_dir, command), state_dir))


@click.command("show")
@click.option("--all", "with_defaults", is_flag=True, help="Also those that have their defaults.")
@options.as_json
@options.site
def show(with_defaults: bool, as_json: bool, config: Path | None, state_dir: str | None) -> None:
    """Print the settings in force, from the running daemon. Secrets are hidden."""
    folder = options.state_folder(config, state_dir)
    tree = _from_daemon(folder, "config")["all" if with_defaults else "changed"]
    text = (
        json.dumps(tree) if as_json else yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
    )
    click.echo(text.rstrip())


@click.command("set")
@click.argument("key")
@click.argument("values", metavar="VALUE...", nargs=-1, required=True)
@options.config
def set_(key: str, values: Sequence[str], config: Path | None) -> None:
    """Write one setting into the config, if it is valid, and have the daemon read it.

    KEY is a name such as required_score or console.postmasters. Several values make a list, which
    replaces the old one.
    """
    _write_and_reload(config, key, list(values) if values[1:] else values[0])


@click.command("mode")
@click.argument(
    "mode", type=click.Choice([mode.value for mode in Mode], case_sensitive=False), required=False
)
@options.config
def mode_command(mode: str | None, config: Path | None) -> None:
    """Change the mode, in the config and in the running daemon, or print the one in force."""
    if mode is None:
        output.say(_from_daemon(options.state_folder(config), "status")["mode"])
        return
    for answer in _write_and_reload(config, "mode", mode):
        if answer["mode"] != mode:
            raise AccfilterError(
                f"the daemon is in {answer['mode']} mode all the same; "
                "its --mode, ACCFILTER_MODE or its model decides that"
            )


def _write_and_reload(named: Path | None, key: str, value: str | list[str]) -> list[control.Answer]:
    from accfilter.daemon.config_snapshot import load_snapshot
    from accfilter.setup import config_edits

    if (config := find_file(named)) is None or not config.is_file():
        raise AccfilterError("there is no config; run 'accfilter init', or give --config")
    require_writable(config.resolve())
    state_dir = options.state_folder(config)
    edited = config_edits.with_values(config, {key: value})
    # It is tried beside the config, since paths in it may be relative.
    with tempfile.NamedTemporaryFile(dir=config.parent, prefix=f".{config.name}.") as trial:
        trial.write(edited)
        trial.flush()
        try:
            load_snapshot(load_settings(Path(trial.name)))
        except ConfigError as error:
            cause = str(error).replace(Path(trial.name).name, config.name)
            raise ConfigError(f"{cause}\n{config} was not changed") from None
    write_atomically(config.resolve(), edited)
    output.say(f"Set {key} in {config}.")
    answers = control.reload(state_dir)
    for answer in answers:
        output.say(f"The daemon has read it, and is in {answer['mode']} mode.")
        for warning in answer["warnings"]:
            output.note(f"Warning: {warning}")
    if not answers:
        output.note("No daemon is running. It takes effect when one starts.")
    require_no_restart(answers)
    return answers
