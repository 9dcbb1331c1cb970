"""The threat of a stranger's domain that resembles ours, or one that our users write to.

The memory holds only hashes of those domains, so it cannot be searched for a near one. We spell
out what the stranger's could be mistaken for and ask about each, which takes as long with 100,000
correspondents as with one.
"""

import functools
import itertools
import re
import string
from collections.abc import Iterator

from accfilter.checks import lessons, trust
from accfilter.checks.findings import WANTS_DNS, Finding, Sign
from accfilter.checks.site import Recipient, Site
from accfilter.message.domains import registered_domain
from accfilter.message.envelope import domain_of
from accfilter.message.message import Message
from accfilter.model.features import senders
from accfilter.model.traits.spelling import readable_label
from accfilter.model.traits.standing import MAX_HOST_LENGTH, standing
from accfilter.state.memory import names
from accfilter.state.memory.index import MemoryIndex
from accfilter.state.memory.sender import sender_of

_LONGEST_LABEL = 63
_MOST_READINGS = 128
# A short name is one edit from many honest ones, such as acme from acne. So each kind of edit
# counts only against a name of this length.
_SHORTEST_SHUFFLED, _SHORTEST_RESIZED, _SHORTEST_MISSPELT = 4, 6, 7
_LETTER = re.compile("rn|.", re.DOTALL)
_TWINS = {"l": "i", "i": "l", "m": "rn", "rn": "m"}
_PAIRS_SEEN_AS_ONE = (("vv", "w"), ("cl", "d"), ("nn", "m"))
_COMMON_SUFFIXES = (
    *("com", "net", "org", "co", "io", "biz", "info", "eu", "us", "ca", "uk", "co.uk", "org.uk"),
    *("ie", "de", "at", "ch", "fr", "be", "nl", "it", "es", "pt", "pl", "cz", "se", "no", "dk"),
    *("fi", "com.au", "co.nz", "in", "co.in", "co.za", "com.br", "com.mx", "co.jp", "cn", "com.cn"),
)


def look_alike(message: Message, site: Site, recipient: Recipient) -> Iterator[Finding]:
    found = message.once(look_alike, lambda: _resemblance(message, site))
    if found is None:
        return
    if not trust.is_all_known(message, site):
        yield WANTS_DNS
    elif not trust.is_trusted(message, site, recipient):
        theirs, real, whose = found
        shown = ".".join(map(readable_label, theirs.split(".")))
        yield Sign(
            f"{theirs if shown == theirs else f'{shown} ({theirs})'} looks like {real}, {whose}.",
            effect=lessons.of_impostor(message, site, [registered_domain(theirs)]),
            is_doubtful=message.header.is_list_mail,
        )


def _resemblance(message: Message, site: Site) -> tuple[str, str, str] | None:
    """Return the stranger's host, the domain that it passes for, and whose that is."""
    ours, hosts = message.lasting(_ours_and_strangers, site)
    memory = site.memory if site.has_correspondents else None
    for host in hosts:
        if _is_known(standing(host).domain, ours, site):
            continue
        is_suspect = _has_second_sign(host, ours, message, site)
        if real := _passes_for(host, is_suspect, ours, memory, site.memory.written_version):
            return host, real, "which is yours" if real in ours else "which you write to"
    return None


def _ours_and_strangers(message: Message, site: Site) -> tuple[frozenset[str], list[str]]:
    header, ours = message.header, frozenset(map(registered_domain, site.domains_of(message)))
    if not (ours or site.has_correspondents):
        return ours, []
    named = (*header.author_domains, header.reply_to.domain)
    hosts = dict.fromkeys([host[-MAX_HOST_LENGTH:] for host in named if host])
    return ours, [host for host in hosts if _may_be_strangers(host, message, site)]


def _has_second_sign(host: str, ours: frozenset[str], message: Message, site: Site) -> bool:
    """A firm often has its name under several suffixes, and shares a word with other firms."""
    header = message.header
    if standing(host).abused_suffix:
        return True
    author, reply_to = map(registered_domain, (header.author.domain, header.reply_to.domain))
    if reply_to in ("", author) or header.is_list_mail:  # A list has replies sent to itself.
        return False
    known = [name for name in (author, reply_to) if _is_known(name, ours, site)]
    if host in header.author_domains:
        return reply_to not in known
    # A firm may have replies sent to another of its domains, but a forger of its address does too.
    return author in known and (trust.lacks_proof(message) or not trust.is_all_known(message, site))


def _is_known(domain: str, ours: frozenset[str], site: Site) -> bool:
    return domain in ours or trust.is_domain_written_to(domain, site)


@functools.lru_cache(maxsize=1024)
def _passes_for(
    host: str, is_suspect: bool, ours: frozenset[str], memory: MemoryIndex | None, version: int
) -> str | None:
    """The answer holds until users have written to somebody new, which changes `version`."""
    domain = registered_domain(host)
    # Spelling out gives only ASCII, and ours may have accents.
    if real := next((name for name in ours if _as_seen(name) == _as_seen(domain)), None):
        return real
    label, _, suffix = domain.partition(".")
    label, ending = readable_label(label[:_LONGEST_LABEL]), f".{suffix}"
    guesses = _misreadings(host, domain, label, ending)
    guesses += _relatives(host, domain, ours) if is_suspect else ()
    gapped = _with_a_gap(label, ending) if label.isascii() else []
    gaps, itself = _gaps(ours), {label + ending}
    of_ours = ours.intersection(guesses).union(*filter(None, map(gaps.get, gapped))) - itself
    if of_ours or memory is None:
        return min(of_ours, default=None)
    return min(set(memory.known_domains(guesses, gapped)) - itself, default=None)


@functools.lru_cache(maxsize=64)
def _gaps(domains: frozenset[str]) -> dict[tuple[str, str], list[str]]:
    """Index them by what is left before and after each of their letters."""
    index: dict[tuple[str, str], list[str]] = {}
    for name in domains:
        for place, letter in enumerate(name):
            if letter in string.ascii_lowercase:
                index.setdefault((name[:place], name[place + 1 :]), []).append(name)
    return index


@functools.lru_cache(maxsize=64)
def _as_seen(domain: str) -> tuple[str, str]:
    label, _, suffix = domain.partition(".")
    return names.as_seen(readable_label(label)), suffix


def _may_be_strangers(host: str, message: Message, site: Site) -> bool:
    known = standing(host)
    if "." not in known.domain:
        return False
    if known.free_mail or known.well_known or known.institution or known.service:
        return False
    is_at_sender = known.domain == registered_domain(domain_of(sender_of(message).return_address))
    return not (is_at_sender and senders.fingerprint(message.envelope) in site.model.ham_senders)


def _misreadings(host: str, domain: str, label: str, ending: str) -> list[str]:
    labels = [*_by_eye(label), *(_by_one_edit(label) if label.isascii() else ())]
    # The dot may stand for a hyphen, or for none.
    if before := host.removesuffix(domain).rstrip(".").rpartition(".")[2]:
        labels += f"{before}{label}", f"{before}-{label}"
    return [other + ending for other in labels]


def _by_eye(label: str) -> Iterator[str]:
    """Yield the spellings that look like this one, those with the fewest changes first."""
    letters = [one if one in _TWINS else names.as_seen(one) for one in _LETTER.findall(label)]
    places = [place for place, letter in enumerate(letters) if letter in _TWINS]
    choices = (itertools.combinations(places, count) for count in range(len(places) + 1))
    for changed in itertools.islice(itertools.chain.from_iterable(choices), _MOST_READINGS):
        reading = letters.copy()
        for place in changed:
            reading[place] = _TWINS[reading[place]]
        yield "".join(reading)
    yield from (label.replace(pair, one) for pair, one in _PAIRS_SEEN_AS_ONE if pair in label)


def _by_one_edit(label: str) -> Iterator[str]:
    """Yield it with two letters swapped, with a hyphen added, and with a letter dropped."""
    size = len(label)
    for place in range(size + 1):
        start, letter, rest = label[:place], label[place : place + 1], label[place + 1 :]
        if size >= _SHORTEST_SHUFFLED:
            yield f"{start}{rest[:1]}{letter}{rest[1:]}"
            yield f"{start}-{letter}{rest}"
        if size > (_SHORTEST_SHUFFLED if letter in ("-", rest[:1]) else _SHORTEST_RESIZED):
            yield start + rest


def _with_a_gap(label: str, ending: str) -> list[tuple[str, str]]:
    """Return what stands before and after each letter that may be missing, or may be wrong."""
    size, name, gapped = len(label), label + ending, []
    if size + 1 >= _SHORTEST_RESIZED:
        gapped += [(name[:place], name[place:]) for place in range(size + 1)]
    if size >= _SHORTEST_MISSPELT:
        gapped += [(name[:place], name[place + 1 :]) for place in range(size)]
    return gapped


def _relatives(host: str, domain: str, ours: frozenset[str]) -> Iterator[str]:
    """Yield the domain under other suffixes, and without a word that may have been added to it."""
    label, _, suffix = domain.partition(".")
    words = label[:_LONGEST_LABEL].split("-")
    cuts = range(1, len(words))
    labels = [label, *("-".join(part) for cut in cuts for part in (words[:cut], words[cut:]))]
    if "." in (before := host.removesuffix(domain).rstrip(".")):
        yield registered_domain(before)  # As in firm.example.other.example.
    near_home = [name.partition(".")[2] for name in (domain, *ours)]
    suffixes = dict.fromkeys((*near_home, *_COMMON_SUFFIXES))
    for name in dict.fromkeys(labels):
        if len(name) >= _SHORTEST_SHUFFLED:
            yield from (f"{name}.{other}" for other in suffixes)
    for size in range(_SHORTEST_RESIZED, min(len(label), _LONGEST_LABEL)):
        yield from (f"{label[:size]}.{suffix}", f"{label[-size:]}.{suffix}")
