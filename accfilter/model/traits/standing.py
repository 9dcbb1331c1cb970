"""What a domain's name alone says about whoever sends from it."""

import functools
import re
from typing import NamedTuple

from accfilter.message.domains import registered_domain
from accfilter.message.envelope import domain_of
from accfilter.model.traits import lists

MAX_HOST_LENGTH = 253

_INSTITUTION = re.compile(
    r"(?:gov|edu|mil|int|(?:gov|gouv|gob|govt|go|gv|gc|edu|ac|mil|nhs)\.[a-z]{2})"
)


class Standing(NamedTuple):
    domain: str
    """The registered domain."""
    free_mail: bool
    well_known: bool
    institution: bool
    """Only governments and schools can register under its suffix."""
    service: bool
    """It sends mail for paying customers."""
    abused_suffix: bool
    free_subdomain: bool
    random: bool

    @property
    def disposable(self) -> bool:
        """Whether it looks made to be used once."""
        return self.abused_suffix or self.free_subdomain or self.random

    @property
    def reputable(self) -> bool:
        return self.well_known or self.service or self.institution


@functools.lru_cache(maxsize=1024)
def standing(host: str) -> Standing:
    """The host is in lower-case ASCII, and the caller has cut it to MAX_HOST_LENGTH."""
    domain = registered_domain(host)
    label, _, suffix = domain.partition(".")
    free_mail, well_known = lists.is_free_mail(host), lists.is_well_known(host)
    institution = _INSTITUTION.fullmatch(suffix) is not None
    service = lists.is_bulk_mailer(host) or lists.is_platform(host)
    unknown = not (free_mail or well_known or institution or service)
    return Standing(
        domain,
        free_mail,
        well_known,
        institution,
        service,
        abused_suffix=unknown and lists.has_abused_suffix(host),
        free_subdomain=unknown and lists.is_free_subdomain(host) and not _sends_for_itself(domain),
        random=unknown and not label.startswith("xn--") and lists.looks_random(label),
    )


def standing_of(address: str) -> Standing:
    return standing(domain_of(address)[-MAX_HOST_LENGTH:])


def _sends_for_itself(domain: str) -> bool:
    """Whether mail from a subdomain is the provider's, as from `mail.squarespace.com`."""
    return domain != "onmicrosoft.com" and lists.is_well_known(domain)
