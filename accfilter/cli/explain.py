"""`accfilter explain`"""

import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from accfilter.cli import options, output
from accfilter.errors import MailboxError
from accfilter.mail.sources import Finder
from accfilter.mail.stored import recover


@click.command("explain")
@options.model
@options.reading
@options.trusted
@options.config
@options.as_json
@click.option("--top", type=click.IntRange(0), default=8, help="Features to show for each stage.")
@click.argument("message")
def command(message: str, as_json: bool, top: int, config: Path | None, **flags: Any) -> None:
    """Show why a message scores as it does.

    MESSAGE is a file, or - for standard input. Positive weights speak for spam.
    """
    from accfilter.cascade import modelfile
    from accfilter.engine.explanation import explain
    from accfilter.engine.stored import judge_for_stored_mail

    settings = options.settings_from(config, **flags)
    judge = judge_for_stored_mail(modelfile.load(settings.model), settings)
    with Finder() as finder:
        sources = list(itertools.islice(finder.find(message), 2))
        if len(sources) != 1:
            raise MailboxError(f"{message} must hold one message; 'accfilter score' takes many")
        mail = recover(sources[0].read(), judge.trusted)
    explanation = explain(judge, mail, top)
    if as_json:
        click.echo(json.dumps(explanation))
    else:
        _show(explanation)


def _number(value: float | None) -> str | None:
    return None if value is None else f"{value:+.2f}"


def _show(explanation: Mapping[str, Any]) -> None:
    verdict, stages = explanation["verdict"], explanation["stages"]
    for label, name in (
        ("Subject", "subject"),
        ("Client", "client_ip"),
        ("HELO", "helo"),
        ("Sender", "sender"),
    ):
        output.say(f"{label:8} {'unknown' if verdict[name] is None else verdict[name]}")
    reason = verdict["rule"] or verdict["reason"]
    output.say(f"Verdict  {verdict['action']} at stage {verdict['stage']} ({reason})")
    output.say()
    columns = ("margin", "score", "accept_below", "suspect_from", "floor")
    output.table(
        ("stage", "own margin", "score so far", "γ ham", "γ spam", "refusal floor", ""),
        (
            (
                stage["name"],
                *(_number(stage[c]) for c in columns),
                "" if stage["was_read"] else "not reached",
            )
            for stage in stages
        ),
    )
    for stage in stages:
        if stage["features"]:
            output.say()
            output.say(f"{stage['name']}:")
        for feature in stage["features"]:
            output.say(f"  {feature['weight']:+6.2f}  {feature['feature']}")
