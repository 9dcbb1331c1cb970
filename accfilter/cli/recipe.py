"""The options that say what a model is trained on and how, for `train` and `evaluate`."""

import os
from typing import TYPE_CHECKING, Any

import click

from accfilter.cli import options
from accfilter.networks import NetworkSet

if TYPE_CHECKING:
    from accfilter.training.corpus import Mailboxes
    from accfilter.training.fit import Recipe

_STAGE_COUNT = 4


def _costs(text: str) -> list[float] | str:
    if text in ("measured", "paper"):
        return text
    costs = [options.amount(cost) for cost in text.split(",")]
    if len(costs) != _STAGE_COUNT or costs != sorted(costs) or not costs[-1]:
        raise ValueError(
            "give 'measured', 'paper', or the rising cost of reaching each of connect, mail, "
            "headers and body, such as 0.1,0.2,0.5,1"
        )
    return [cost / costs[-1] for cost in costs]


def _sensitivity(text: str) -> tuple[str, float]:
    level, equals, value = text.rpartition("=")
    if not equals:
        raise ValueError(f"{text!r} is not LEVEL=X, such as spam=0.05")
    return level.strip(), options.amount(value)


def _category(text: str) -> tuple[str, str]:
    from accfilter.cascade.parts import CATEGORY_NAME

    name, _, path = text.partition("=")
    if not path or not all(map(CATEGORY_NAME.fullmatch, name.split("/"))):
        raise ValueError(
            f"{text!r} is not NAME=PATH, such as business/receipts=Maildir/.Receipts; a name goes "
            "into a header, so it takes ASCII letters, digits and . _ -"
        )
    return name, os.path.expanduser(path)


def recipe_options(command: options.Command) -> options.Command:
    for option in (
        click.option(
            "--max-messages",
            type=click.IntRange(100),
            default=30_000,
            show_default=True,
            help="Sample a larger store down to this.",
        ),
        click.option(
            "--ham-tagged",
            type=click.FloatRange(0, 0.5),
            default=0.001,
            show_default=True,
            help="The share of ham that may be tagged.",
        ),
        click.option(
            "--costs",
            type=options.Parsed("c,c,c,c", _costs),
            default="measured",
            help="The stages' cumulative costs, 'measured' (the default) or 'paper'.",
        ),
        click.option(
            "--delta",
            type=options.AMOUNT,
            default=0.25,
            show_default=True,
            help="How wary the budget table is of overshooting.",
        ),
        click.option(
            "--lambda",
            "sensitivities",
            type=options.Parsed("level=x", _sensitivity),
            multiple=True,
            help="Error worth one unit of cost at a level: spam, category, or a category's name.",
        ),
        click.option(
            "--trusted-server",
            metavar="NAME",
            multiple=True,
            help="Believe its Authentication-Results even below its own Received. Repeats.",
        ),
        options.trusted,
        options.index,
        click.option(
            "--category",
            type=options.Parsed("name=path", _category),
            multiple=True,
            help="Ham of one category, such as business/receipts=PATH. Repeats.",
        ),
        options.labelled,
    ):
        command = option(command)
    return command


def mailboxes_and_recipe(given: dict[str, Any]) -> tuple["Mailboxes", "Recipe"]:
    from accfilter.training.corpus import Mailboxes
    from accfilter.training.fit import Recipe

    trusted = NetworkSet(given["trusted"])
    mailboxes = Mailboxes(
        ham=given["ham"],
        spam=given["spam"],
        index=given["index"],
        index_range=options.index_part(given["index"], given["part"]),
        trusted=trusted,
        max_messages=given["max_messages"],
        categories=given["category"],
        trusted_servers=[name.lower() for name in given["trusted_server"]],
    )
    recipe = Recipe(
        trusted=trusted,
        costs=given["costs"],
        delta=given["delta"],
        sensitivities=dict(given["sensitivities"]),
        ham_tagged=given["ham_tagged"],
        is_starter=given.get("starter", False),
    )
    return mailboxes, recipe
