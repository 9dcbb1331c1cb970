"""`accfilter train`"""

import shlex
from pathlib import Path
from typing import Any

import click

from accfilter.cli import options, output, recipe, training_report
from accfilter.files import require_writable


@click.command("train")
@recipe.recipe_options
@click.option("--starter", is_flag=True, help="Mark the model as one that only observes.")
@click.option(
    "-o", "--output", "path", type=options.FILE, required=True, help="The model to write."
)
def command(path: Path, **given: Any) -> None:
    """Fit a model to your own ham and spam.

    A PATH is a message, a folder of them, a Maildir, an mbox, an imap:// URL, or - for standard
    input.
    """
    from accfilter.cascade import modelfile
    from accfilter.training.corpus import gather
    from accfilter.training.fit import fit

    require_writable(path)
    mailboxes, method = recipe.mailboxes_and_recipe(given)
    with output.progress() as progress:
        model = modelfile.save(fit(gather(mailboxes, progress), method, progress), path)
    training_report.show(model.report)
    output.say()
    output.say(
        f"Wrote {path} (model {model.identity}). To watch it judge live mail, changing nothing:"
    )
    output.say(f"  accfilter serve --model {shlex.quote(str(path))} --milter 127.0.0.1:11340")
