"""Traits of the client, its HELO and the envelope sender."""

import functools
import re

from accfilter.message.envelope import Envelope, domain_of
from accfilter.message.message import Message
from accfilter.model.traits import lists
from accfilter.model.traits.standing import MAX_HOST_LENGTH, Standing, standing

_NUMBER = re.compile(r"[0-9]+")
_LINE_WORD = re.compile(
    r"(?<![a-z])(?:[avx]?dsl|broadband|cable|cpe|dhcp|dial(?:up|in)?|dyn(?:amic|ip)?|ftth|pool"
    r"|ppp(?:oe)?|unassigned|vmi|vps)(?![a-z])"
)
_SERVER_WORD = re.compile(r"mail|smtp|mta|mx|relay|outbound")
_ADDRESS = re.compile(r"\[.*|[0-9.]+|.*:.*")
_PRIVATE_SUFFIXES = (".local", ".localdomain", ".lan", ".home", ".internal", ".invalid", ".domain")
_SYSTEM_ACCOUNTS = ("www-data@", "apache@", "nobody@", "anonymous@", "nginx@", "httpd@")


def connect_traits(message: Message) -> tuple[str, ...]:
    address, name = message.envelope[:2]
    if name is None:
        return ()
    return _name_traits(address or "", name[-MAX_HOST_LENGTH:]) if name else ("client_has_no_name",)


@functools.lru_cache(maxsize=512)
def _name_traits(address: str, name: str) -> tuple[str, ...]:
    client = standing(name)
    if client.service:
        return ("client_is_mailing_service",)
    host = name.removesuffix(client.domain)
    if not _SERVER_WORD.search(host):
        numbers = [number.lstrip("0") or "0" for number in _NUMBER.findall(host)]
        spells_address = sum(map(numbers.__contains__, address.split("."))) >= 3
        if spells_address or (numbers and _LINE_WORD.search(host)):
            return ("client_name_is_generic",)
    return ()


def mail_traits(message: Message) -> list[str]:
    _, name, helo, sender = message.envelope
    name = name and name[-MAX_HOST_LENGTH:]
    found = list(_helo_traits(helo[-MAX_HOST_LENGTH:], name)) if helo else []
    if sender and (host := domain_of(sender)[-MAX_HOST_LENGTH:]):
        origin = standing(host)
        if origin.free_mail and name is not None and not _is_provider(name, origin.domain):
            found.append("free_mail_from_elsewhere")
        if sender.startswith(_SYSTEM_ACCOUNTS):
            found.append("sender_is_system_account")
    return found


def disposable_traits(envelope: Envelope, author: Standing) -> list[str]:
    """These wait for the header, so that a domain counts once: as the author's, if it is that."""
    address, name, _, sender = envelope
    hosts = {"sender_domain_looks_disposable": domain_of(sender or "")}
    if name and not _name_traits(address or "", name[-MAX_HOST_LENGTH:]):
        hosts["client_domain_looks_disposable"] = name
    found, counted = [], {author.domain} if author.disposable else set()
    for trait_name, host in hosts.items():
        origin = standing(host[-MAX_HOST_LENGTH:])
        if origin.disposable and origin.domain not in counted:
            found.append(trait_name)
            counted.add(origin.domain)
    return found


@functools.lru_cache(maxsize=512)
def _helo_traits(helo: str, name: str | None) -> tuple[str, ...]:
    helo = helo.lower().rstrip(".")
    if helo == name:
        return ()
    if _ADDRESS.fullmatch(helo):
        return ("helo_is_an_address",)
    if "." not in helo or helo.endswith(_PRIVATE_SUFFIXES):
        return ("helo_is_not_a_domain",)
    claimed = standing(helo)
    if name is None or _is_provider(name, claimed.domain):
        return ()
    # A large firm's server may lose its name to a DNS fault, but does not greet with a bare domain.
    if (claimed.well_known or claimed.free_mail) and (name or helo == claimed.domain):
        return ("helo_borrows_provider",)
    return ("helo_differs_from_client",) if name else ()


def _is_provider(name: str, domain: str) -> bool:
    """Whether a client may well send for a domain, as one in `google.com` does for `gmail.com`."""
    client = standing(name)
    if client.domain == domain or client.service:
        return True
    is_large = client.well_known or lists.is_free_mail(client.domain)
    return is_large and _SERVER_WORD.search(name) is not None
