"""Registered domains, by the Public Suffix List."""

import functools

from publicsuffixlist import PublicSuffixList


@functools.cache
def _suffix_list() -> PublicSuffixList:
    return PublicSuffixList(accept_encoded_idn=False)


@functools.lru_cache(maxsize=4096)
def registered_domain(host: str) -> str:
    """Return the part of a host name that someone registered, or the name if it has no such part."""
    return str(_suffix_list().privatesuffix(host) or host)


def is_aligned(first: str, second: str, strictly: bool = False) -> bool:
    """RFC 7489 3.1"""
    return first == second or (
        not strictly and registered_domain(first) == registered_domain(second)
    )
