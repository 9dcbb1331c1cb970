"""`accfilter init`: its flags, and a new site's model and config."""

import contextlib
import os
import shlex
import sys
from pathlib import Path
from typing import Any

import click

from accfilter.cli import connection, options, output
from accfilter.cli.memory import learn_sent_folders
from accfilter.cli.train import mailboxes_and_options, train_and_report, training_options
from accfilter.common.errors import AccfilterError, MailboxError, NoMailError
from accfilter.common.files import make_folder, require_writable
from accfilter.config.file import find_file
from accfilter.config.loading import load_settings, validated
from accfilter.model import container, modelfile
from accfilter.setup import (
    antivirus,
    block_lists,
    config_edits,
    dovecot_recipes,
    plan,
)
from accfilter.setup.postconf import Postconf
from accfilter.state.store import models

_NEXT_MODE = {
    "observe": """It starts in observe mode, which changes nothing but its own header. After a few days, see
   what it would have refused: accfilter history --summary{flag}
   Then run: accfilter mode tag{flag}""",
    "tag": """It starts in tag mode: spam gets 'X-Spam-Flag: YES', and nothing is refused. See what it
   does: accfilter history --summary{flag}""",
    "enforce": """It starts in enforce mode. See what it does: accfilter history --summary{flag}""",
}
_LIST_NAME = click.Choice([*block_lists.OFFERS, "none"], case_sensitive=False)


@click.command("init")
@training_options
@click.option(
    "--route",
    type=click.Choice(["milter", "policy", "before-queue", "after-queue", "front"]),
    help="How Postfix and accfilter are joined. [default: the config's, or milter]",
)
@click.option(
    "--mode",
    type=click.Choice(list(_NEXT_MODE), case_sensitive=False),
    help="Only add a header, also flag spam, or also refuse it. [default: the config's, or observe]",
)
@click.option(
    "--block-list",
    "lists",
    type=_LIST_NAME,
    multiple=True,
    help="Use this list on its terms, if it answers. Repeatable. [default: ask on a terminal, or none]",
)
@click.option(
    "--config", type=options.FILE, help="The file to write. [default: where accfilter looks]"
)
@click.option("--state-dir", type=options.FILE, help="For the model and the store.")
@click.option(
    "--force", is_flag=True, help="Start a new config and model, and keep copies of the old."
)
@click.option(
    "--apply",
    is_flag=True,
    help="Also start the unit, and change Postfix and Dovecot after showing how.",
)
@click.option(
    "--undo", is_flag=True, help="Only take accfilter's lines out of Postfix's and Dovecot's files."
)
@click.option("--print-postfix", is_flag=True, help="Only print the lines for Postfix.")
@click.option("--print-dovecot", is_flag=True, help="Only print the settings for Dovecot.")
def init_command(
    route: str | None,
    mode: str | None,
    lists: tuple[str, ...],
    config: Path | None,
    state_dir: Path | None,
    force: bool,
    apply: bool,
    undo: bool,
    print_postfix: bool,
    print_dovecot: bool,
    **given: Any,
) -> None:
    """Train on this host's mail, if any, write a config, and print what Postfix needs.

    Without --ham it looks for Maildirs. Without --spam it takes their Junk folders. Their Sent
    folders give correspondents. With no mail it uses the starter model. Only --apply changes Postfix's
    and Dovecot's files. Where there is a config, --apply goes by it, and writes --mode and --trusted
    into it.
    """
    if print_dovecot:
        click.echo(dovecot_recipes.dovecot_config(dovecot_recipes.Doveconf.read()), nl=False)
        return
    config, new_state_dir = plan.places(config, state_dir)
    if undo:
        connection.undo(config)
        return
    postfix = _postfix()
    if apply and postfix is None:
        raise AccfilterError("--apply needs Postfix on this host")
    if print_postfix:
        connection.print_postfix(route, postfix, config)
    elif postfix and apply and config.exists() and not force:
        if zones := [block_lists.OFFERS[name].zone for name in lists if name != "none"]:
            raise AccfilterError(
                f"{config} exists; run 'accfilter config set dns.lists {' '.join(zones)}', with any "
                "lists that you have, and then 'accfilter doctor', which probes them"
            )
        connection.apply_to_existing(route, mode, given["trusted"], postfix, config, state_dir)
    else:
        _refuse_to_replace(config, new_state_dir / "site.model", force)
        route, mode = route or "milter", mode or "observe"
        _new_site(route, mode, lists, postfix, config, new_state_dir, apply, given)


def _postfix() -> Postconf | None:
    try:
        return Postconf.read()
    except AccfilterError as error:
        output.note(f"Warning: {error}. If Postfix has milters or restrictions already, keep them.")
        return None


def _refuse_to_replace(config: Path, model: Path, force: bool) -> None:
    if not force and (there := [path for path in (config, model) if os.path.exists(path)]):
        raise AccfilterError(
            f"{there[0]} exists; 'init --apply' connects that site to Postfix, 'accfilter retrain' "
            "updates its model, and --force starts again, keeping copies"
        )


def _new_site(
    route: str,
    mode: str,
    chosen: tuple[str, ...],
    postfix: Postconf | None,
    config: Path,
    state_dir: Path,
    apply: bool,
    given: dict[str, Any],
) -> None:
    from accfilter.training.readiness import readiness  # It loads the trainer, which is slow.

    lines, model_path = connection.lines_for(route, postfix), state_dir / "site.model"
    mailboxes, recipe = mailboxes_and_options(given | _mail(given))
    make_folder(config.parent, 0o755)
    require_writable(config)
    lists = _working_lists(chosen or _ask_for_lists())
    plan.make_state_dir(state_dir)
    try:
        train_and_report(
            mailboxes, recipe, model_path, validated({"state_dir": state_dir}), keep=True
        )
    except NoMailError as error:
        if mailboxes.ham or mailboxes.spam or mailboxes.index:
            output.note(f"Warning: {error}.")
        _copy_starter(model_path)
    clamd, about_clamd = antivirus.for_new_site(state_dir)
    text = plan.config_text(route, state_dir, postfix, given["trusted"], mode, lists, clamd)
    if kept := config_edits.write_new(config, text, state_dir):
        output.say(f"The config that was there is now {kept}.")
    settings, model = load_settings(config), modelfile.load(model_path)
    for path in mailboxes.ham if settings.memory.enabled else ():
        with contextlib.suppress(MailboxError):  # Training has already said what is wrong with it.
            learn_sent_folders(settings, [path])
    flag = "" if config == find_file(None) else f" --config {shlex.quote(str(config))}"
    to_start = f"Start the daemon, by its systemd unit or with: accfilter serve{flag}"
    by_hand = f"Tell Postfix, and then run: postfix reload\n\n{lines}"
    click.echo(
        f"""
Wrote {model_path} and {config}.
{plan.exempt_networks(settings)}

1. {"The daemon is started below." if apply and connection.has_unit(route, config) else to_start}

2. {"Postfix is told below." if apply else by_hand}

3. Check the result: accfilter doctor{flag}

4. {_NEXT_MODE[mode].format(flag=flag)}
   About the score: {readiness(model.report, model.is_starter).sentence}.

5. Corrections act at once: accfilter learn{flag} --spam FILE (or --ham)
   With Dovecot, --apply makes users' moves into and out of Junk corrections too. This learns from
   them and from the mailboxes, and puts a model live once it has checked it: accfilter retrain{flag}

6. Forged mail and dangerous files are threats, which need no training: tag flags them, and enforce
   refuses the worst. Your domains (own_domains): {", ".join(settings.own_domains) or "none found"}.
   SPF, DKIM and DMARC are on. Block lists: {", ".join(lists) or "none (see --block-list, and docs/dns.md)"}.
   {about_clamd}

The store keeps the header and text of delivered mail for {settings.store.extract_days:g} days, so that it
can be labelled by its id, and of labelled mail for {settings.store.example_days:g} days. It keeps no
attachments of either. See docs/storage.md."""
    )
    if postfix and apply:
        dovecot = connection.confirm(lines, settings, postfix, config)
        connection.connect(route, config, dovecot, restart=True)


def _ask_for_lists() -> tuple[str, ...]:
    def names(typed: str) -> tuple[str, ...]:
        return tuple(map(_LIST_NAME, typed.replace(",", " ").split()))

    if not _has_terminal():
        return ()
    click.echo(block_lists.description())
    chosen: tuple[str, ...] = click.prompt("Which do you take?", "none", value_proc=names)
    return chosen


def _working_lists(chosen: tuple[str, ...]) -> list[str]:
    if not (names := [name for name in chosen if name != "none"]):
        return []
    faults = block_lists.faults(names)
    for name, fault in faults.items():
        if fault:
            cause, fix = block_lists.diagnosis(fault)
            zone = block_lists.OFFERS[name].zone
            output.note(f"Warning: {name} stays off: {cause}; {fix}. Then add {zone} to dns.lists.")
    return [name for name, fault in faults.items() if not fault]


def _has_terminal() -> bool:
    return sys.stdin.isatty()


def _mail(given: dict[str, Any]) -> dict[str, Any]:
    if given["index"]:
        return {}
    ham = given["ham"] or plan.find_maildirs()
    if not ham:
        output.say(
            f"Found no Maildir in {', '.join(plan.PLACES)}. --ham and --spam name other mail."
        )
    elif not given["ham"]:
        output.say(f"Found {len(ham)} Maildirs: {', '.join(ham[:5])}{', ...' * (len(ham) > 5)}")
    return {"ham": ham, "spam": given["spam"] or ham}


def _copy_starter(path: Path) -> None:
    """`retrain` replaces the site's model file, so the site gets a starter of its own."""
    had_model = path.exists()
    models.replace(path, container.read(modelfile.locate(modelfile.STARTER)))
    # A host that shares a store takes another's model only if that is newer than its own file.
    os.utime(path, (0, 0))
    output.say(
        "With no mail to train on, it uses the starter model, which can tag spam and refuses none."
    )
    if had_model and models.previous_of(path).exists():
        output.say("'accfilter model rollback' brings back the model that was there.")
