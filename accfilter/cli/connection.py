"""How `init` connects a site to Postfix and Dovecot: showing that, doing it and undoing it."""

import os
import sys
from pathlib import Path

import click
from click.core import ParameterSource

from accfilter.cli import output
from accfilter.cli.control import require_no_restart
from accfilter.common.errors import AccfilterError, ConfigError
from accfilter.common.files import write_atomically
from accfilter.config.loading import load_settings
from accfilter.config.settings import Settings
from accfilter.daemon import control
from accfilter.setup import (
    config_edits,
    dovecot_change,
    dovecot_delivery,
    plan,
    postfix_change,
    systemd,
    timers,
)
from accfilter.setup.postconf import Postconf
from accfilter.setup.postfix_change import Files
from accfilter.setup.postfix_recipes import TRANSPORT, Addresses

_FOR_AN_EXISTING_SITE = {"route", "mode", "lists", "trusted", "config", "state_dir", "apply"}


def _change(route: str, postfix: Postconf, settings: Settings | None = None) -> Files:
    addresses, listeners = Addresses.free_in(postfix), {route}
    if settings:
        addresses = addresses.as_in(settings)
        listeners |= {name for name in ("milter", "policy") if getattr(settings, name)}
    return postfix_change.connected(route, addresses, postfix, listeners)


def lines_for(route: str, postfix: Postconf | None, settings: Settings | None = None) -> str:
    if postfix is None:
        return postfix_change.shipped_description(route)
    return postfix_change.description(postfix, _change(route, postfix, settings))


def print_postfix(route: str | None, postfix: Postconf | None, config: Path) -> None:
    settings = load_settings(config) if os.access(config, os.R_OK) else None
    routes = plan.routes_of(settings) if settings else []
    route = route or [*routes, "milter"][0]
    click.echo(lines_for(route, postfix, settings if route in routes else None))
    if route not in routes:
        click.echo("\n# These go with the following in accfilter's config:")
        click.echo("\n".join(f"#   {line}" for line in plan.settings_for(route, postfix)))


def apply_to_existing(
    route: str | None,
    mode: str | None,
    trusted: tuple[str, ...],
    postfix: Postconf,
    config: Path,
    state_dir: Path | None,
) -> None:
    settings = load_settings(config)
    routes = plan.routes_of(settings)
    route = route or [*routes, "milter"][0]
    if route not in routes:
        lines = ", ".join(map(repr, plan.settings_for(route, postfix)))
        raise AccfilterError(f"{config} is not for the route {route}; set {lines} there first")
    if state_dir and state_dir.resolve() != settings.state_dir.resolve():
        raise AccfilterError(f"{config} has its state in {settings.state_dir}, not in {state_dir}")
    _refuse_training_flags(config)
    values: dict[str, str | list[str]] = {}
    if mode and mode != settings.mode:
        values["mode"] = mode
    if set(trusted) - set(settings.trusted):
        values["trusted"] = list(dict.fromkeys([*settings.trusted, *trusted]))
    if route in ("milter", "policy") and postfix.offers_auth and settings.refuse_at != "rcpt":
        values["refuse_at"] = "rcpt"
    if not settings.postfix:
        values["postfix"] = str(postfix.folder)
    if not settings.reinject:
        values["reinject"] = str(Addresses.free_in(postfix).as_in(settings).reinject)
    edited = config_edits.with_values(config, values) if values else None
    changes = "".join(f"In {config}, {key}: {value}\n\n" for key, value in values.items())
    dovecot = confirm(changes + lines_for(route, postfix, settings), settings, postfix, config)
    if edited:
        write_atomically(config.resolve(), edited)
        settings = load_settings(config)
    connect(route, config, dovecot, restart=False)
    output.say(plan.exempt_networks(settings))


def _refuse_training_flags(config: Path) -> None:
    context = click.get_current_context()
    unused = [
        parameter.opts[0]
        for parameter in context.command.params
        if parameter.name not in _FOR_AN_EXISTING_SITE
        and context.get_parameter_source(parameter.name or "") is ParameterSource.COMMANDLINE
    ]
    if unused:
        raise AccfilterError(
            f"{config} exists, so --apply does not train, and cannot use {', '.join(unused)}; "
            "leave that out, or give it to 'accfilter train'"
        )


def has_unit(route: str, config: Path) -> bool:
    # In front, the daemon needs a capability that its unit lacks, and Postfix's port.
    return route != "front" and systemd.has_unit_for(config)


def confirm(
    lines: str, settings: Settings, postfix: Postconf, config: Path
) -> dovecot_change.Change | None:
    """Show the whole change, and return Dovecot's part of it."""
    try:
        dovecot = dovecot_change.planned(settings, postfix)
        about_dovecot = dovecot_change.description(dovecot, postfix, config)
    except AccfilterError as error:
        dovecot, about_dovecot = None, f"Nothing here will file spam into Junk: {error}."
    click.echo(f"\n{lines}\n\n{about_dovecot}\n")
    if sys.stdin.isatty():
        click.confirm("Make this change?", default=True, abort=True)
    return dovecot


def connect(route: str, config: Path, dovecot: dovecot_change.Change | None, restart: bool) -> None:
    if dovecot:
        restart |= not dovecot.spool.exists()
        dovecot_change.prepare(dovecot, load_settings(config), config)
    settings = load_settings(config)
    # The daemon comes first, since Postfix defers mail for a proxy that is down.
    if answers := control.reload(settings.state_dir):
        output.say(f"The daemon has read the config, and is in {answers[0]['mode']} mode.")
    if has_unit(route, config):
        systemd.start(restart or any(answer.get("needs_restart") for answer in answers))
        output.say("Started the daemon, which also starts at boot.")
    else:
        require_no_restart(answers)
    # Training may have taken minutes, in which the files could have been edited.
    postfix = Postconf.read()
    has_changed = _change(route, postfix, settings).write(postfix.folder)
    reloaded = " and reloaded it" * postfix_change.reload_postfix()
    done = "Changed Postfix" if has_changed else "Found Postfix connected"
    output.say(f"{done}{reloaded}. 'accfilter init --undo' takes that back.")
    if has_unit(route, config):
        output.say(timers.enable(settings))
    if dovecot:
        dovecot_change.apply(dovecot, postfix, settings.flag_header)
        output.say(f"Dovecot now files spam into {dovecot.dovecot.junk}, and reports users' moves.")


def undo(config: Path) -> None:
    postfix, addresses = Postconf.read(), Addresses()
    try:
        addresses = addresses.as_in(load_settings(config)) if config.exists() else addresses
    except ConfigError as error:
        output.note(f"Warning: only the usual ports are looked for: {error}")
    files = postfix_change.disconnected(addresses, postfix)
    dovecot_delivery.disconnect(files)
    left = postfix_change.remaining(addresses, files)
    if files.write(postfix.folder):
        is_running = postfix_change.reload_postfix()
        if is_running and any(service.name == TRANSPORT for service in postfix.services):
            postfix_change.requeue_waiting_mail()
        output.say(f"Took the change back{' and reloaded Postfix' * is_running}.")
    elif not left:
        output.say("Postfix's files have no line of accfilter's.")
    if dovecot_change.undo(postfix, config):
        output.say("Took accfilter out of Dovecot.")
    if systemd.has_unit_for(config):
        output.say(timers.disable())
    if left:
        raise AccfilterError(f"accfilter is still in {', '.join(left)}; take it out there by hand")
