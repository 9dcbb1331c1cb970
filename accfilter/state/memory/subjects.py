"""The things that are remembered, each under a hash, and the bucket that holds it.

A bucket is the unit that the store rewrites and that workers copy. These hashes and the numbers of
buckets are part of the store's format.
"""

import enum
import functools

from accfilter.common.networks import comparable
from accfilter.message.envelope import stable_address, without_details
from accfilter.state.memory.digests import Subject as Subject  # noqa: PLC0414 - Others take it from here.
from accfilter.state.memory.digests import subject_of

FACT_BUCKETS = range(8192)
REPUTATION_BUCKETS = range(8192, 9216)
BAND_BUCKETS = range(9216, 13_312)
SIGNATURE_BUCKETS = range(13_312, 14_336)
CAMPAIGN_BUCKETS = range(BAND_BUCKETS.start, SIGNATURE_BUCKETS.stop)
ALL_BUCKETS = range(CAMPAIGN_BUCKETS.stop)
KEY_BYTES = 6
SEEN_PERIOD_DAYS = 180
DOMAIN = "domain "
"""What comes before a domain's name in the text that is hashed."""
AUTHENTICATED = "authenticated"
"""The source of mail that SPF or DKIM vouches for, wherever it was sent from."""


class Fact(enum.IntEnum):
    """Each is a bit."""

    WRITTEN = 1
    """A user wrote it, or wrote to it."""
    HAM = 2
    SPAM = 4
    UNAUTHENTICATED_SPAM = 8
    """Spam that nothing vouched for, which says nothing of mail from the address's real owner."""
    LIST = 16
    BORROWED = 32
    SPARED = 64
    """A reason not to refuse, which lifts no tag."""
    SEEN = 128


def _hashed(text: str) -> Subject:
    return subject_of(text, FACT_BUCKETS)


@functools.lru_cache(maxsize=512)
def outside_address(address: str) -> str:
    """Return another site's address without the parts that vary from message to message."""
    local_part, at, domain = stable_address(comparable(address)).rpartition("@")
    return f"{without_details(local_part, '+') if '+' in local_part else local_part}{at}{domain}"


def address(name: str) -> Subject:
    """Here and below, an address is as `outside_address` gives it."""
    return _hashed(f"address {name}")


def address_from(name: str, source: str) -> Subject:
    """An address as sent from one subnet, or as `AUTHENTICATED`."""
    return _hashed(f"source {source} {name}")


def domain(name: str) -> Subject:
    return _hashed(DOMAIN + name)


def impostor(name: str) -> Subject:
    """An address or a domain whose mail passed itself off as somebody else's."""
    return _hashed(f"impostor {name}")


def users_name(key: str) -> Subject:
    """A user's full name, in a form that `names.keys_of` gives."""
    return _hashed(f"name {key}")


def subnet(network: str) -> Subject:
    return _hashed(f"subnet {network}")


def bounce_domain(name: str, source: str) -> Subject:
    """The domain of a bulk mailer's envelope sender, whose local part changes with each message."""
    return _hashed(f"bounces {source} {name}")


def mailing_list(name: str) -> Subject:
    return _hashed(f"list {name}")


def thread(message_id: bytes, recipient: str = "") -> Subject:
    """A message that one of our users wrote, or that message as sent to one recipient."""
    return _hashed(f"thread {message_id.lower().hex()} {recipient}")


def borrowed(signature: bytes, name: str) -> Subject:
    """A domain that a fingerprinted message named, but did not come from."""
    return _hashed(f"borrowed {signature.hex()} {name}")


def campaign_source(signature: bytes, owner: str) -> Subject:
    """The domain or mailbox that a fingerprinted message can be shown to have come from."""
    return _hashed(f"campaign source {signature.hex()} {owner}")


def seen(owner: str, time: float) -> tuple[Subject, Subject]:
    """A domain or mailbox whose authenticated mail was accepted: in this period, and in the last.

    Workers cannot see an entry's age, so a new subject for each period is what renews it.
    """
    period = int(time / 86_400 / SEEN_PERIOD_DAYS)
    return _hashed(f"seen {period} {owner}"), _hashed(f"seen {period - 1} {owner}")


def habit(name: str, is_authenticated: bool, time: float) -> tuple[Subject, Subject]:
    """An author whose ham came with SPF or DKIM to vouch for it, or without, as in `seen`."""
    return seen(f"{'proved' if is_authenticated else 'unproved'} {name}", time)


def reputation(kind: str, name: str) -> Subject:
    return subject_of(f"reputation {kind} {name}", REPUTATION_BUCKETS)


def sent_by(user: str) -> str:
    """Return the origin of the entries that come of a login's outgoing mail."""
    return f"sent by {user}"


ANY_CORRESPONDENT = _hashed("any correspondent")
ANY_USERS_NAME = _hashed("any name")
ANY_THREAD = _hashed("any thread")
"""Each user has an entry on it for as long as an answer to their mail would be recognised."""
