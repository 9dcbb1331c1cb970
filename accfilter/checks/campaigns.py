"""Whether a message is a near copy of spam, and for whom.

A fraud copies real invoices and notices, so the text alone must not condemn their real senders.
"""

from collections.abc import Iterator

from accfilter.checks.site import Site
from accfilter.message.message import Message
from accfilter.model.features import senders
from accfilter.state.memory import subjects, teaching
from accfilter.state.memory.buckets import USERS_FOR_THE_SITE
from accfilter.state.memory.fingerprints import Fingerprint, fingerprint_of
from accfilter.state.memory.sender import Sender, organisation
from accfilter.state.memory.subjects import Fact
from accfilter.state.memory.users import SITE_CODE, TRAP_CODE
from accfilter.state.store.contract import Entry

Copies = set[tuple[bytes, bytes]]
"""For each, the code of the user who marked it, and its signature."""


def markers(site: Site, sender: Sender, message: Message) -> set[bytes]:
    """Return the codes of those for whom the message is a near copy of spam."""
    copies = _near_copies(message, site)
    if copies and _may_be_real_author(site, sender):
        copies = _against_real_author(site, sender, message, copies)
    codes = {code for code, _ in copies}
    # An address that has become a trap may still get what it once subscribed to.
    is_trapped = TRAP_CODE in codes and (
        senders.fingerprint(sender.envelope) not in site.model.ham_senders
    )
    if is_trapped or len(codes - {TRAP_CODE}) >= USERS_FOR_THE_SITE:
        codes.add(SITE_CODE)
    return codes


def _may_be_real_author(site: Site, sender: Sender) -> bool:
    """A check that was not made might have vouched for the author, so the score alone must decide."""
    return (
        sender.is_vouched_for(sender.author)
        or sender.has_unchecked_signature
        or (site.looks_up and not sender.may_be_forged(sender.author))
    )


def _fingerprint(message: Message) -> Fingerprint | None:
    return fingerprint_of(message.content.texts, message.content.text_types)


def _near_copies(message: Message, site: Site) -> Copies:
    fingerprint = message.lasting(_fingerprint)
    return set(site.memory.near_copies(fingerprint)) if fingerprint else set()


def _against_real_author(site: Site, sender: Sender, message: Message, copies: Copies) -> Copies:
    """Return the copies that still count, given that the author is who it says it is."""
    index, standing = site.memory, sender.author_standing
    if (standing.well_known or standing.service) and not standing.free_mail:
        return set()
    if index.anyones_facts(subjects.address(sender.author)) & (Fact.WRITTEN | Fact.HAM):
        return set()
    is_known = any(map(index.knows, subjects.seen(sender.owner, message.time))) or (
        bool(organisation(sender.author)) and index.knows(subjects.domain(sender.owner))
    )
    if is_known:
        # The fraud was delivered before it was marked, so its own domain is known too.
        return {
            (code, signature)
            for code, signature in copies
            if index.knows(subjects.campaign_source(signature, sender.owner))
        }
    return {
        (code, signature)
        for code, signature in copies
        if not index.knows(subjects.borrowed(signature, standing.domain))
    }


def note_author(site: Site, sender: Sender, message: Message) -> Iterator[Entry]:
    """Make the author of accepted mail known, if it is authenticated."""
    if not (sender.author and sender.is_authenticated(sender.author)):
        return
    index, now = site.memory, message.time
    current, previous = subjects.seen(sender.owner, now)
    if index.knows(current):
        return
    # One user's campaign still reaches the others, and must not earn its senders a name that way.
    if index.knows(previous) or not (index.has_campaigns and _near_copies(message, site)):
        yield teaching.seen(sender, "", now)
