"""Traits that depend on who signed the message, or on whose site it came to."""

import functools
from collections.abc import Collection

from accfilter.common.patterns import compile_possessive
from accfilter.message.domains import registered_domain
from accfilter.message.envelope import Envelope, domain_of
from accfilter.message.message import Message
from accfilter.model.traits.identity import Author, read_author
from accfilter.model.traits.spelling import (
    one_edit_apart,
    readable_label,
    skeleton,
    skeleton_words,
)
from accfilter.model.traits.standing import MAX_HOST_LENGTH, standing

_SHORTEST_MISSPELT = 6
_DOMAIN_IN_NAME = compile_possessive(r"(?<![\w-])[\w-]++(?:\.[\w-]++)++")


def context_traits_of(
    message: Message, our_domains: Collection[str] = (), our_names: Collection[str] = ()
) -> list[str]:
    """`our_names` are local users' full names, in lower case."""
    # Training verifies no signatures, and takes them at their word.
    signed = message.header.claimed_signers if message.signers is None else message.signers
    if not (signed or our_domains or our_names):
        return []
    author = read_author(message.header.author)
    signers = {registered_domain(signer[-MAX_HOST_LENGTH:]) for signer in signed}
    found = _signed_traits(author, signers)
    # A discussion list sends our users' own mail back to them, under their names.
    if b"list-post" not in message.header.fields and (our_domains or our_names):
        ours = _registered(tuple(our_domains))
        found += _impostor_traits(message.envelope, author, signers, ours, our_names)
    return found


def _signed_traits(author: Author, signers: set[str]) -> list[str]:
    origin = author.standing
    # Anyone can have a throwaway domain, or a free mail provider, sign for them.
    if author.suspect or origin.free_mail:
        return []
    others = [standing(signer) for signer in signers if signer != origin.domain]
    if origin.domain not in signers:
        is_by_service = author.credible and any(other.service for other in others)
        return ["signed_by_second_domain"] if is_by_service else []
    found = ["signed_by_author"]
    if origin.reputable:
        found.append("signed_by_well_known_author")
    if any(not other.disposable for other in others):
        found.append("signed_by_second_domain")
    return found


def _impostor_traits(
    envelope: Envelope,
    author: Author,
    signers: set[str],
    ours: frozenset[str],
    our_names: Collection[str],
) -> list[str]:
    address, client_name, helo, _ = envelope
    if not ours.isdisjoint(signers) or (client_name and registered_domain(client_name) in ours):
        return []
    found, origin = [], author.standing
    # An internal client has no address in the envelope.
    is_known_outsider = address and client_name is not None
    if is_known_outsider and helo and registered_domain(helo[-MAX_HOST_LENGTH:]) in ours:
        found.append("helo_borrows_own_domain")
    if origin.domain in ours:
        return [*found, "stranger_uses_own_domain"] if address else found
    # A service that a user works with says "Ann Lee" when she shares a file.
    if not author.address or ((origin.well_known or origin.service) and origin.domain in signers):
        return found
    if not origin.free_mail and _imitates(domain_of(author.address)[-MAX_HOST_LENGTH:], ours):
        found.append("author_imitates_own_domain")
    shown = _DOMAIN_IN_NAME.findall(author.name) if "." in author.name else ()
    if not ours.isdisjoint(map(registered_domain, shown)):
        found.append("display_name_borrows_own_domain")
    if our_names and _name_key(author.name) in _name_keys(tuple(our_names)):
        found.append("display_name_borrows_local_user")
    return found


@functools.lru_cache(maxsize=8)
def _registered(domains: tuple[str, ...]) -> frozenset[str]:
    """A user's free mail address does not make the provider's domain ours."""
    return frozenset(registered_domain(name) for name in domains if not standing(name).free_mail)


@functools.lru_cache(maxsize=512)
def _imitates(host: str, ours: frozenset[str]) -> bool:
    theirs = standing(host)
    label = readable_label(theirs.domain.partition(".")[0])
    seen = skeleton(label).replace("-", "")
    for domain in ours:
        our_label = readable_label(domain.partition(".")[0])
        if f".{domain}." in f".{host}" or f"-{domain.replace('.', '-')}-" in f"-{label}-":
            return True
        if label == our_label:  # A firm often has its name under several suffixes.
            if theirs.abused_suffix:
                return True
        elif seen == skeleton(our_label).replace("-", "") or (
            len(our_label) >= _SHORTEST_MISSPELT and one_edit_apart(label, our_label)
        ):
            return True
    return False


@functools.lru_cache(maxsize=512)
def _name_key(name: str) -> str:
    """Make `Lee, Ann` and `Ann Lee (CEO)` equal to `ann lee`."""
    return " ".join(sorted(skeleton_words(name.partition("(")[0])))


@functools.lru_cache(maxsize=8)
def _name_keys(names: tuple[str, ...]) -> frozenset[str]:
    """One Latin word, such as Ann or Sales, is many people's name."""
    keys = map(_name_key, names)
    return frozenset(key for key in keys if " " in key or not key.isascii())
