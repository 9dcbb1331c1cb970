"""What people have taught: `corrections` and `memory`."""

from collections.abc import Sequence
from typing import Any

import click

from accfilter.cli import options, output
from accfilter.common.errors import ConfigError, StoreError
from accfilter.common.networks import NetworkSet
from accfilter.config.settings import Settings
from accfilter.corpus.sources import Finder
from accfilter.corpus.stored import recover
from accfilter.message.headers import Header
from accfilter.state.memory import inspection
from accfilter.state.memory.corrections import message_key, withdraw
from accfilter.state.memory.sent_mail import learn_from_sent, sent_mail
from accfilter.state.memory.users import Users, bare
from accfilter.state.store import open_store
from accfilter.state.store.contract import Label, Store
from accfilter.state.store.query import looks_like_id


class _ListsByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_named = bool(args) and (not args[0].startswith("-") or args[0] in ctx.help_option_names)
        return super().parse_args(ctx, args if is_named else ["list", *args])


@click.group("corrections", cls=_ListsByDefault)
def corrections_command() -> None:
    """List the labels that people gave, or withdraw some."""


@corrections_command.command("list")
@click.option("--user", metavar="ADDRESS", help="Only this user's.")
@options.since
@options.limit
@options.as_json
@options.with_store
def list_(
    settings: Settings,
    store: Store,
    user: str | None,
    since: float | None,
    limit: int,
    as_json: bool,
) -> None:
    """List them, newest first. This is the default."""
    labels = [label for label in _labels_of(store, settings, user) if label.time >= (since or 0)]
    records = [_described(store, label) for label in labels[: limit or None]]
    output.listing(records, _label_row, as_json, "No correction matches.")
    output.note_limit(limit, len(labels))


def _label_row(record: dict[str, Any]) -> dict[str, object]:
    return {
        "time": output.local_time(record["time"]),
        "id": record["id"],
        "label": record["label"],
        "user": record["user"] or f"({record['by'] or 'postmaster'})",
        "from": record["sender"],
        "subject": record["subject"][:60],
    }


def _labels_of(store: Store, settings: Settings, user: str | None) -> list[Label]:
    rows = store.labels.rows()
    if user is None:
        return rows
    users = Users.of(settings)
    names = users.names_for(user)
    # A bare login's labels may have been kept under its address.
    is_login = "@" not in names[0]
    return [
        row
        for row in rows
        if users.named(row.user) in names or (is_login and names[0] in users.names_for(row.user))
    ]


def _described(store: Store, row: Label) -> dict[str, Any]:
    mail = recover(store.labels.content(row.key) or b"", NetworkSet())
    return {
        "id": row.key,
        "time": row.time,
        "label": row.label,
        "user": row.user,
        "by": row.by,
        "verdict_id": mail.verdict_id(),
        "sender": mail.envelope.sender,
        "subject": Header(mail.header_block).subject[:200],
    }


@corrections_command.command("withdraw")
@click.argument("keys", metavar="[ID]...", nargs=-1)
@click.option("--user", metavar="ADDRESS", help="Only this user's, or with no ID all of theirs.")
@options.with_settings
def withdraw_(settings: Settings, keys: Sequence[str], user: str | None) -> None:
    """Delete labels, and undo at once what was remembered from them.

    An ID's part before the hyphen stands for everybody's labels of that message.
    """
    if not keys and user is None:
        raise click.UsageError("give an ID from 'accfilter corrections', or --user")
    with open_store(settings, create=False) as store:
        known = [row.key for row in _labels_of(store, settings, user)]
        chosen = [] if keys else known
        for key in (typed.strip("<>(),. ").lower() for typed in keys):
            # The postmaster's label has the message's own key, and is then the one that is meant.
            found = [key] if key in known else [name for name in known if message_key(name) == key]
            if not found:
                raise StoreError(
                    f"there is no correction {key}; 'accfilter corrections' lists them"
                )
            chosen += found
        count = sum(withdraw(store, key) is not None for key in chosen)
    output.say(f"Withdrew {count}. The model forgets at the next 'accfilter retrain'.")


@click.command("memory")
@click.argument("term", required=False)
@click.option("--forget", is_flag=True, help="Forget it, or with no TERM all that --user taught.")
@click.option("--user", metavar="ADDRESS", help="Only what this user knows.")
@click.option("--sent", metavar="PATH", multiple=True, help="Learn from Sent folders. Repeats.")
@options.as_json
@options.with_settings
def memory_command(
    settings: Settings,
    term: str | None,
    forget: bool,
    user: str | None,
    sent: Sequence[str],
    as_json: bool,
) -> None:
    """Show what is remembered of an address, or forget it.

    TERM is an address, a domain or a client's address. To be forgotten, it may also be the id of a
    trap's message.
    """
    term = bare(term or "")
    if bool(sent) == bool(term or (forget and user)) or (sent and forget):
        raise click.UsageError("give an address, or --forget with --user, or else --sent")
    names = [] if user is None else Users.of(settings).names_for(user)
    if sent:
        learn_sent_folders(settings, sent, names[0] if names else "", is_named=True)
        return
    with open_store(settings, create=False) as store:
        if forget:
            if looks_like_id(term):
                count = inspection.forget_trapped(store.memory, term.lower())
            elif term:
                count = inspection.forget_term(store.memory, term, names)
            else:
                count = inspection.forget_user(store.memory, names)
            output.say(f"Forgot {count} {'entry' if count == 1 else 'entries'}.")
            return
        known = list(inspection.known_of(store.memory, term, names))
    output.listing(known, _memory_row, as_json, f"Nothing is remembered of {term}.")


def _memory_row(record: dict[str, Any]) -> dict[str, object]:
    return {
        "time": output.local_time(record["time"]),
        **{name: record[name] for name in ("kind", "name", "fact")},
        "for": record["user"] or "(the site)",
        "until": output.local_time(record["expires"])[:10],
        "learned from": record["origin"] or "its mail",
    }


def learn_sent_folders(
    settings: Settings, paths: Sequence[str], user: str = "", is_named: bool = False
) -> None:
    if not settings.memory.enabled:
        raise ConfigError("memory.enabled is false, so correspondents would not be used")
    with Finder() as finder, open_store(settings) as store:
        mails = sent_mail(finder, paths, is_named, output.note)
        count = learn_from_sent(store.memory, settings, mails, user)
    if count or is_named:
        output.say(f"Learned correspondents from {count:,} sent message{'s' * (count != 1)}.")
