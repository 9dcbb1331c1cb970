"""Describing host names, domains and other identifiers."""

import functools
import itertools
import re
import string

from accfilter.mail.domains import registered_domain

MAX_NAME_LENGTH = 255

_CLASSES = bytes.maketrans(
    (string.ascii_lowercase + string.ascii_uppercase + string.digits).encode(),
    b"a" * 26 + b"A" * 26 + b"9" * 10,
)
_WORD = re.compile(r"[^\W\d_]{2,}")


def shape(text: str) -> str:
    """Reduce text to its runs of lower case, upper case, digits and marks: `Ab-12` is `Aa-9`."""
    return _without_repeats(text[:80].encode("utf-8", "replace").translate(_CLASSES))


@functools.lru_cache(maxsize=1024)
def _without_repeats(classes: bytes) -> str:
    return "".join([kind for kind, _ in itertools.groupby(classes.decode())])[:24]


def words(text: str) -> list[str]:
    return _WORD.findall(text)[:8]


def host_tokens(role: str, host: str) -> tuple[str, ...]:
    domain = registered_domain(host)
    prefix = host.removesuffix(domain)
    digits = host.encode("utf-8", "replace").translate(_CLASSES).count(b"9")
    return (
        f"{role} domain {domain}",
        f"{role} ends .{host.rpartition('.')[2]}",
        f"{role} shape {shape(prefix)}",
        f"{role} digits {min(digits, 8) // 2 * 2}",
        *[f"{role} word {word}" for word in words(prefix)],
    )


def agreement(first: str, second: str) -> str:
    if not first or not second:
        return "missing"
    if first == second:
        return "same"
    return "related" if registered_domain(first) == registered_domain(second) else "unrelated"
