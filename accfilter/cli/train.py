"""`accfilter train`"""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from accfilter.cli import options, output, recipe, training_report
from accfilter.files import require_writable

if TYPE_CHECKING:
    from accfilter.cascade.model import Model
    from accfilter.config.settings import Settings
    from accfilter.training.corpus import Mailboxes
    from accfilter.training.fit import Recipe


@click.command("train")
@recipe.recipe_options
@click.option(
    "--keep", is_flag=True, help="Keep this mail in the store, as the base for `retrain`."
)
@options.site
@click.option("--starter", is_flag=True, help="Mark the model as one that only observes.")
@click.option(
    "-o", "--output", "path", type=options.FILE, required=True, help="The model to write."
)
def command(
    path: Path, keep: bool, config: Path | None, state_dir: str | None, **given: Any
) -> None:
    """Fit a model to your own ham and spam.

    A PATH is a message, a folder of them, a Maildir, an mbox, an imap:// URL, or - for standard
    input.
    """
    mailboxes, method = recipe.mailboxes_and_recipe(given)
    uses_store = keep or config or state_dir
    settings = options.settings_from(config, state_dir=state_dir) if uses_store else None
    model = train_and_report(mailboxes, method, path, settings, keep)
    output.say()
    output.say(
        f"Wrote {path} (model {model.identity}). To watch it judge live mail, changing nothing:"
    )
    output.say(f"  accfilter serve --model {shlex.quote(str(path))} --milter 127.0.0.1:11340")


def train_and_report(
    mailboxes: "Mailboxes", method: "Recipe", path: Path, site: "Settings | None", keep: bool
) -> "Model":
    """With a `site`, its store supplies the look-ups' results and may keep the mail."""
    from accfilter.cascade import modelfile
    from accfilter.mail.sources import Finder
    from accfilter.store import open_store
    from accfilter.training import corpus, fit, lasting

    require_writable(path)
    with Finder() as finder, output.progress() as progress:
        store = site and finder.enter_context(open_store(site))
        mail = corpus.read(corpus.find(finder, mailboxes), mailboxes, progress)
        if store:
            mail.examples = lasting.with_recorded_evidence(store, mail.examples)
        model = modelfile.save(fit.fit(mail, method, progress), path)
        if store and keep:
            lasting.keep_first_set(store, mail.examples, progress)
    training_report.show(model.report)
    return model
