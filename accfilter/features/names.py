"""Describing host names, domains and other identifiers."""

import functools
import re
import string

from accfilter.mail.domains import is_aligned, registered_domain

MAX_NAME_LENGTH = 255

_CLASSES = str.maketrans(
    string.ascii_lowercase + string.ascii_uppercase + string.digits, "a" * 26 + "A" * 26 + "9" * 10
)
_REPEATS = re.compile(r"(.)(?=\1)")
_WORD = re.compile(r"[^\W\d_]{2,}")


def shape(text: str) -> str:
    """Reduce text to its runs of lower case, upper case, digits and marks: `Ab-12` is `Aa-9`."""
    return _without_repeats(text[:80].translate(_CLASSES))


@functools.lru_cache(maxsize=1024)
def _without_repeats(classes: str) -> str:
    return _REPEATS.sub("", classes)[:24]


def words(text: str) -> list[str]:
    return _WORD.findall(text)[:8]


@functools.lru_cache(maxsize=512)
def host_tokens(role: str, host: str) -> tuple[str, ...]:
    domain = registered_domain(host)
    prefix = host.removesuffix(domain)
    return (
        f"{role} domain {domain}",
        f"{role} ends .{host.rpartition('.')[2]}",
        f"{role} shape {shape(prefix)}",
        f"{role} digits {min(host.translate(_CLASSES).count('9'), 8) // 2 * 2}",
        *[f"{role} word {word}" for word in words(prefix)],
    )


def agreement(first: str, second: str) -> str:
    if not first or not second:
        return "missing"
    if first == second:
        return "same"
    return "related" if is_aligned(first, second) else "unrelated"
