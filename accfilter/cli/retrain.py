"""`accfilter retrain`"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from accfilter.cli import options, output, training_report
from accfilter.cli.model import announce
from accfilter.errors import TrainingError
from accfilter.files import require_writable

if TYPE_CHECKING:
    from accfilter.training.retrain import Check


@click.command("retrain")
@options.model
@options.site
@click.option("--force", is_flag=True, help="Replace the model even if the checks object.")
def command(force: bool, config: Path | None, **flags: Any) -> None:
    """Fit a new model to the first training set, corrections and mailboxes; check it; put it live."""
    from accfilter.cascade import modelfile
    from accfilter.store import models, open_store
    from accfilter.training.retrain import retrain

    settings = options.settings_from(config, **flags)
    models.require_own_file(settings.model)
    live = modelfile.load(settings.model)
    require_writable(settings.model)
    with open_store(settings) as store:
        with output.progress() as progress:
            outcome = retrain(live, settings, store, force, progress)
        output.table(
            (
                "checked on",
                "messages",
                "AUC",
                "spam caught",
                "ham tagged or refused",
                "ham refused",
            ),
            map(_row, outcome.checks),
        )
        allowed = settings.learning
        output.say(
            f"Tolerated: AUC {allowed.auc_tolerance:g} lower, {allowed.spam_tolerance:.1%} less spam "
            f"caught, {allowed.ham_tolerance:.1%} more ham tagged, and no more ham refused."
        )
        for objection in outcome.objections:
            output.say(objection)
        if outcome.model is None:
            raise TrainingError(
                "the candidate was not promoted, and the live model stays; --force overrides"
            )
        output.say()
        training_report.show(outcome.model.report)
        if live.overlay:
            output.say(
                "The old model was adapted to an inbox. Run 'accfilter adapt' again to keep that."
            )
        output.say()
        announce(models.promote(store, settings.model, modelfile.to_bytes(outcome.model)), settings)


def _row(check: "Check") -> list[object]:
    pairs = zip(check.before, check.after, (".4f", ".1%", "d", "d"), strict=True)
    return [
        check.name,
        check.messages,
        *(f"{old:{form}} to {new:{form}}" for old, new, form in pairs),
    ]
