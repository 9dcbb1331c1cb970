"""Traits: named yes-or-no facts about a message, whose direction is known beforehand.

Words do not carry from one site or year to another, and traits do. A fact that is unknown gives no
trait, and none depends on the language of the message.
"""

import functools
from collections.abc import Callable, Sequence

from accfilter.common.traits import BASELINE
from accfilter.message.domains import is_aligned
from accfilter.message.headers import Header
from accfilter.message.message import Message
from accfilter.model.traits import author, client, content
from accfilter.model.traits.base import CONTEXT, TRAITS
from accfilter.model.traits.context import context_traits_of

__all__ = ["BASELINE", "CONTEXT", "TRAITS", "context_traits_of"]

TraitFinder = Callable[[Message], Sequence[str]]
BY_STAGE: Sequence[TraitFinder] = (
    client.connect_traits,
    client.mail_traits,
    author.header_traits,
    lambda message: [*content.body_traits(message), BASELINE],
)


def recorded_signers(header_block: bytes, dkim: str | None) -> list[str] | None:
    """Return the signers that a DKIM result from delivery bears out, or None if there is none."""
    if dkim not in ("aligned", "pass"):
        return None if dkim is None else []
    header = Header(header_block)
    claimed, domain = header.claimed_signers, header.author.domain
    return [signer for signer in claimed if dkim == "aligned" or not is_aligned(signer, domain)]


@functools.cache
def contribution_name(name: str) -> str:
    return f"trait:{name}"


def sentence_for(contribution: str) -> str | None:
    known = TRAITS.get(contribution.removeprefix("trait:"))
    return known and known.sentence
