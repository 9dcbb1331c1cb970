"""Registered domains, by the Public Suffix List, and whether two domains are aligned."""

import contextlib
import functools
from collections.abc import Collection

from publicsuffixlist import PublicSuffixList

from accfilter.common.networks import ascii_domain

_MAX_LABEL_LENGTH = 63


@functools.cache
def _suffix_list() -> PublicSuffixList:
    # Adding the punycode spellings triples the time to load the list, and few hosts need them.
    return PublicSuffixList(accept_encoded_idn=False)


def _as_listed(label: str) -> str:
    with contextlib.suppress(UnicodeError):
        if label.startswith("xn--") and len(label) <= _MAX_LABEL_LENGTH:
            spelt = label[4:].encode().decode("punycode")
            return label if spelt.isascii() else spelt
    return label


@functools.lru_cache(maxsize=2048)
def registered_domain(host: str) -> str:
    """Return the part of a host name that someone registered, or else all of it, in ASCII form."""
    name = ascii_domain(host)
    if name.count(".") < 2:  # Whether or not it is a public suffix, the answer is all of it.
        return name
    if "xn--" not in name:
        return _suffix_list().privatesuffix(name) or name
    labels = name.removesuffix(".").split(".")
    found = _suffix_list().privatesuffix(".".join(map(_as_listed, labels)))
    return ".".join(labels[-1 - found.count(".") :]) if found else name


def is_aligned(first: str, second: str, strictly: bool = False) -> bool:
    """Whether two domains count as one sender's for DMARC (RFC 7489 3.1, RFC 8616 6)."""
    compared = ascii_domain if strictly else registered_domain
    return compared(first) == compared(second)


def is_within(domain: str, parent: str) -> bool:
    return f".{ascii_domain(domain)}".endswith(f".{ascii_domain(parent)}")


def is_signed_by_all(signers: Collection[str], authors: Collection[str]) -> bool:
    """Whether there are authors, and each has an aligned signer. A client may show any of them."""
    return bool(authors) and all(
        any(is_aligned(signer, author) for signer in signers) for author in authors
    )
