"""Registered domains, by the Public Suffix List.

The library supplies the list. Its own reading and matching took a tenth of our start-up and as long
as the rest of an envelope's features, so they are done here, and tested against it.
"""

import functools
import re
from pathlib import Path

from publicsuffixlist import PSLFILE

_RULE = re.compile(r"\n([^/\s]\S*)")


@functools.cache
def _rules() -> tuple[frozenset[str], frozenset[str]]:
    """Return the rules, and the names that have any below them."""
    rules = frozenset(_RULE.findall(Path(PSLFILE).read_text("utf-8")))
    parents: set[str] = set()
    level = set(rules)
    while level := {name.partition(".")[2] for name in level} - {""}:
        parents |= level
    return rules, frozenset(parents)


@functools.lru_cache(maxsize=4096)
def registered_domain(host: str) -> str:
    """Return the part of a host name that someone registered, or the name if it has no such part."""
    labels = host.lower().removesuffix(".").split(".")
    if "" in labels:
        return host
    rules, parents = _rules()
    public, depth, suffix = 1, 1, labels[-1]
    while suffix in parents and depth < len(labels):
        depth += 1
        parent, suffix = suffix, f"{labels[-depth]}.{suffix}"
        if suffix in rules or f"*.{suffix}" in rules:
            public = depth
        elif f"*.{parent}" in rules:
            public = depth - (f"!{suffix}" in rules)
    return ".".join(labels[-public - 1 :]) if public < len(labels) else host


def is_aligned(first: str, second: str, strictly: bool = False) -> bool:
    """RFC 7489 3.1"""
    return first == second or (
        not strictly and registered_domain(first) == registered_domain(second)
    )
