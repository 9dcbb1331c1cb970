"""Options that several commands share."""

import datetime
import functools
import math
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from accfilter.cli import output
from accfilter.common.errors import StoreError
from accfilter.common.networks import Address, parse_network
from accfilter.config import entries, file, quantities
from accfilter.state.store import SQLITE_NAME, open_store, with_waiting_copies

if TYPE_CHECKING:  # `history` and `learn` import this module, and must start quickly.
    from accfilter.config.settings import Settings
    from accfilter.filter.engine import Engine
    from accfilter.state.store.contract import Store

Command = TypeVar("Command", bound=Callable[..., Any])
_FLAGS_FOR_SETTINGS = ("state_dir", "model", "trusted", "budget", "all_stages", "reinject")


class Parsed(click.ParamType):  # type: ignore[type-arg, unused-ignore]  # Generic in newer click.
    """A value read by a function that raises ValueError with the reason."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def amount(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"{text!r} is not a number from 0 up")
    return number


def _range(text: str) -> slice:
    bounds = re.fullmatch(r"(-?\d+)?:(-?\d+)?", text.strip())
    if bounds is None:
        raise ValueError(f"{text!r} is not a range such as 0:10000 or 10000:")
    return slice(*(bound and int(bound) for bound in bounds.groups()))


def _moment(text: str) -> float:
    if re.fullmatch(r"\s*[\d.]+\s*[A-Za-z]+\s*", text):
        return time.time() - quantities.duration(text, "seconds")
    try:
        return datetime.datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(f"{text!r} is not a time such as 2h, 7d or 2026-03-01T09:30") from None


def _relay(text: str) -> str:
    entries.networks(text)
    return parse_network(text)


AMOUNT = Parsed("number", amount)
NETWORK = Parsed("cidr", parse_network)
ADDRESS = Parsed("host:port", Address.parse)
MAILBOX = Parsed("address", entries.mailbox)
MOMENT = Parsed("time", _moment)
FILE = click.Path(path_type=Path, readable=False)


def _stacked(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


config = click.option(
    "--config", type=FILE, help="The config file. [default: the one that init wrote, if any]"
)
site = _stacked(config, click.option("--state-dir", metavar="DIR", help="Where the store is."))
model = click.option(
    "--model", metavar="MODEL", help="A model file. [default: the config's, or starter]"
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
since = click.option("--since", type=MOMENT, help="Such as 2h, 7d or 2026-03-01T09:30.")
limit = click.option(
    "--limit", type=click.IntRange(0), default=50, show_default=True, help="0 for all."
)
trusted = click.option(
    "--trusted",
    type=Parsed("cidr", _relay),
    multiple=True,
    help="A relay of yours, to look behind. Repeats.",
)
reading = _stacked(
    click.option("--budget", metavar="B", help="Pin the budget, from 0 to 1."),
    click.option(
        "--all-stages",
        is_flag=True,
        default=None,
        help="Read everything; decide at the last stage.",
    ),
)
recipient = click.option(
    "--recipient", metavar="ADDRESS", help="Apply their rules and personal model."
)
index = _stacked(
    click.option("--index", metavar="FILE", help="A TREC label file."),
    click.option("--range", "part", type=Parsed("a:b", _range), help="A slice of the index."),
)
labelled = _stacked(
    click.option("--ham", metavar="PATH", multiple=True, help="Legitimate mail. Repeats."),
    click.option("--spam", metavar="PATH", multiple=True, help="Spam. Repeats."),
)


def index_part(index: str | None, part: slice | None) -> slice:
    if part is not None and index is None:
        raise click.UsageError("--range slices an index, so it needs --index")
    return part or slice(None)


def stored_mail_engine(
    settings: "Settings", recipient: str | None, looks_up: bool = False
) -> "Engine":
    from accfilter.filter.stored import engine_for_stored_mail
    from accfilter.model import modelfile

    model = modelfile.load(settings.model)
    overlays, faults = (
        modelfile.load_personal_folder(settings.personal_folder) if recipient else ({}, [])
    )
    for fault in filter(None, [model.fault, *faults]):
        output.note(f"Warning: {fault}")
    dns = settings.dns if looks_up else None
    if settings.store.url or os.path.exists(settings.state_dir / SQLITE_NAME):
        try:
            with open_store(settings, create=False) as store:
                return engine_for_stored_mail(model, settings, overlays, dns, store)
        except StoreError as error:
            output.note(f"Warning: corrections are not taken into account: {error}")
    return engine_for_stored_mail(model, settings, overlays, dns)


def store_place(config: Path | None, state_dir: str | None) -> tuple[Path, bool]:
    return file.store_place(file.find_file(config), state_dir)


def state_folder(config: Path | None, state_dir: str | None = None) -> Path:
    """A folder that is named needs no config, so the daemon can be asked while that is broken."""
    return Path(state_dir) if state_dir else store_place(config, None)[0]


def store_to_read(config: Path | None, state_dir: str | None) -> "Store":
    from accfilter.state.store.sqlite import SqliteStore

    folder, is_local = store_place(config, state_dir)
    if is_local and os.path.exists(folder / SQLITE_NAME):
        return with_waiting_copies(SqliteStore(folder / SQLITE_NAME, create=False), folder)
    return open_store(settings_from(config, state_dir=state_dir), create=False)


def settings_from(config: Path | None, **flags: Any) -> "Settings":
    from accfilter.config.loading import load_settings

    return load_settings(file.find_file(config), flags)


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command `site`'s options, and pass it the settings in place of the flags that set them."""

    @functools.wraps(command)
    def run(config: Path | None, **given: Any) -> None:
        flags = {name: given.pop(name, None) for name in _FLAGS_FOR_SETTINGS}
        command(settings_from(config, **flags), **given)

    return site(run)


def with_store(command: Callable[..., None]) -> Callable[..., None]:
    """As `with_settings`, and pass it the site's store too."""

    @functools.wraps(command)
    def run(settings: "Settings", **given: Any) -> None:
        with open_store(settings, create=False) as store:
            command(settings, store, **given)

    return with_settings(run)
