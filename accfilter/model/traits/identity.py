"""Traits of the From field: its domain, its local part, and how its name fits them."""

import functools
import re
from typing import NamedTuple

from accfilter.common.patterns import compile_possessive
from accfilter.message.headers import Mailbox
from accfilter.message.tags import names
from accfilter.model.traits import lists, people
from accfilter.model.traits.disguise import disguise_traits
from accfilter.model.traits.spelling import readable_label, skeleton, skeleton_words
from accfilter.model.traits.standing import MAX_HOST_LENGTH, Standing, standing

_MAX_NAME_LENGTH = 100
_LONG_GIVEN_NAME = 7
_LONG_LOCAL_PART = 25
_SUSPECT = names(
    "author_domain_imitates_brand display_name_borrows_brand author_subdomain_looks_random "
    "header_has_invisible_characters header_mixes_alphabets"
)
_FITS_LOCAL_PART = "the name fits the local part, which is no trait by itself"
_PERSON_IN_ROLE = "a person writes from a shared address, which is no trait either"
_USUAL_SUFFIX = re.compile(
    r"..|xn--.*|com|net|org|app|dev|tech|aero|bank|cat|coop|museum|eus|gal|scot|swiss|example|test"
)
_NOTICE_ROLE = re.compile(
    r"no[t._-]{0,2}(?:reply|respond)|ne.?pas.?repondre|nao.?respond|invoic|billing|receipt"
    r"|notif|rechnung|buchhaltung|bestell|fa[ck]tur|fattur|commande|pedido|reserv|booking|statement"
    r"|(?<![a-z])(?:orders?|payments?|account(?:s|ing)?|tickets?|shipping|zakaz)(?![a-z])"
)
_GENERAL_ROLE = re.compile(
    r"(?<![a-z])(?:info|hello|hi|hey|hallo|hola|bonjour|team|[ck]onta[ck]to?|support|help(?:desk)?"
    r"|(?:customer|kunden)?(?:service|care)|news(?:letters?)?|updates?|digest|editors?|office|sales"
    r"|shop|store|press|events|community|noc)(?![a-z])"
)
# Staff answer from these too (RFC 2142 has some), but the address alone says nothing for a message.
_OTHER_ROLE = re.compile(
    r"support|service|helpdesk|kundendienst|[ei]nquir|recruit|re[cz]ep[ct]i|se[ck]retar|customer"
    r"|(?<![a-z])(?:abuse|admin|administration|(?:host|post|web)master|security|it|tech|desk|hr|jobs?"
    r"|careers?|people|payroll|finance|legal|privacy|marketing|media|mail|post|feedback|success|cs"
    r"|returns|claims|quotes?|purchasing|dispatch|warranty|repairs?|parts|members(?:hip)?|studio"
    r"|hilfe|vertrieb|verkauf|einkauf|buero|kanzlei|praxis|personal|bewerbung|accueil|sav|aide"
    r"|assistance|commercial|compta|soporte|ayuda|ventas|atencion|suporte|vendas|atendimento|sac"
    r"|contato|comercial|assistenza|vendite|amministrazione|verkoop|biuro|pomoc)(?![a-z])"
)
_DEPARTMENT = re.compile(
    r"\b(?:support|billing|security|helpdesk|admin(?:istrator)?|department|dept|bank|invoice"
    r"|payments?|orders?|no.?reply|notifications?|customer)\b"
)
# These are in too many names and domains to tie one to the other.
_COMMON_WORDS = frozenset(
    skeleton_words(
        "the and for com net org inc llc ltd team mail email news info online support service "
        "services customer account your from via alert alerts offer offers deal deals"
    )
)
_DIGITS_AMID_LETTERS = re.compile(r"[0-9][a-z]++[0-9]++[a-z]|[a-z][0-9]++[a-z]++[0-9]")
_MANY_DIGITS = re.compile(r"[0-9]{5}")
_DIGITS_OR_HYPHENS = re.compile(r"[0-9]|-[^-]*+-[^-]*+-")
_ADDRESS_IN_NAME = compile_possessive(r"@([a-z0-9-]++(?:\.[a-z0-9-]++)++)")
_SYMBOLS = re.compile(r"[$*~#]{2}|\$[0-9]|!!|^[-_.*#=~!]|[\u2190-\u2bff\U0001f300-\U0001faff]")
# Müller's domain may be `mueller` as well as `muller`.
_AS_IN_ADDRESSES = str.maketrans(
    {"ä": "ae", "ö": "oe", "ü": "ue", "ß": "ss", "æ": "ae", "ø": "oe", "å": "aa"}
)
_CAPITAL = re.compile(r"[A-Z]")
_LATIN = re.compile(r"[a-z0-9]+")


class Author(NamedTuple):
    name: str
    address: str
    standing: Standing
    label: str
    """The first label of the registered domain."""
    suspect: bool
    """The domain looks disposable, or the field borrows a brand."""
    credible: bool
    """It is a firm that writes in its own name, or a well-known one. None of this is verified."""
    traits: tuple[str, ...]
    name_fits_only_local_part: bool = False

    @property
    def doubtful(self) -> bool:
        """Whether anything about the field speaks against it."""
        return self.suspect or "display_name_unrelated_to_address" in self.traits


@functools.lru_cache(maxsize=512)
def read_author(mailbox: Mailbox) -> Author:
    name, address = mailbox.name[:_MAX_NAME_LENGTH], mailbox.address
    host = mailbox.domain[-MAX_HOST_LENGTH:]
    origin = standing(host)
    label = origin.domain.partition(".")[0]
    found = disguise_traits(name) if "@" not in name else []
    if _SYMBOLS.search(name):
        found.append("display_name_has_symbols")
    if not host:
        return Author(name, "", origin, "", suspect=False, credible=False, traits=tuple(found))
    local_part = address.rpartition("@")[0].partition("+")[0][:_MAX_NAME_LENGTH]
    found += _domain_traits(host)
    named = _name_trait(name, local_part, host) if name else None
    suspect = origin.disposable or not _SUSPECT.isdisjoint([*found, named])
    if origin.free_mail and _DEPARTMENT.search(f"{name.lower()} {local_part}"):
        found.append("department_at_free_mail")
    role = None if origin.free_mail or suspect else _role_trait(local_part, named)
    if role:
        found.append(role)
    elif not origin.reputable:
        found += _local_part_traits(local_part)
    only_local = named in ("display_name_is_local_part", _FITS_LOCAL_PART)
    is_firms_name = named == "display_name_matches_domain"
    # `Billing <billing@…>` is a firm's department, with no name but its domain.
    if (role and only_local) or (suspect and is_firms_name):
        named, only_local = None, False
    if named and named not in (_FITS_LOCAL_PART, _PERSON_IN_ROLE):
        found.append(named)
    credible = not suspect and (origin.reputable or is_firms_name or bool(role and not named))
    return Author(name, address, origin, label, suspect, credible, tuple(found), only_local)


def _role_trait(local_part: str, named: str | None) -> str | None:
    if not _NOTICE_ROLE.search(local_part):
        return "author_is_role_address" if _GENERAL_ROLE.search(local_part) else None
    is_somebody = named in ("display_name_unrelated_to_address", _PERSON_IN_ROLE)
    return "author_is_role_address" if is_somebody else "author_is_notice_address"


@functools.lru_cache(maxsize=512)
def _domain_traits(host: str) -> tuple[str, ...]:
    origin = standing(host)
    if origin.institution:
        return ("author_at_institution",)
    if origin.free_mail or origin.service:
        return ()
    label, ending = origin.domain.partition(".")[0], host.rpartition(".")[2]
    found = ["author_at_org"] if ending == "org" and not origin.disposable else []
    if origin.well_known:
        return tuple(found)
    if origin.free_subdomain:
        found.append("author_at_free_subdomain")
    elif origin.abused_suffix:
        found.append("author_suffix_is_abused")
    elif not _USUAL_SUFFIX.fullmatch(ending):
        found.append("author_suffix_is_new")
    if origin.random:
        found.append("author_domain_looks_random")
    elif not label.startswith("xn--") and _DIGITS_OR_HYPHENS.search(label):
        found.append("author_domain_has_digits")
    above = host.removesuffix(origin.domain).split(".")
    if any(_is_random(word) for word in above if not word.startswith("xn--")):
        found.append("author_subdomain_looks_random")
    if lists.imitates_brand(host):
        found.append("author_domain_imitates_brand")
    return tuple(found)


def _is_random(word: str) -> bool:
    return _DIGITS_AMID_LETTERS.search(word) is not None or lists.looks_random(word)


def _local_part_traits(local_part: str) -> list[str]:
    if _is_random(local_part):
        return ["local_part_looks_random"]
    if _MANY_DIGITS.search(local_part):
        return ["local_part_has_digits"]
    return ["local_part_is_long"] if len(local_part) >= _LONG_LOCAL_PART else []


def _name_trait(name: str, local_part: str, host: str) -> str | None:
    origin = standing(host)
    if "@" in name and (shown := _ADDRESS_IN_NAME.search(name.lower())):
        # A mailing list puts its member's address in the name, followed by "via".
        is_honest = standing(shown[1]).domain == origin.domain or " via " in name
        return None if is_honest else "display_name_has_other_address"
    words = skeleton_words(name)
    other_words = [] if name.isascii() else skeleton_words(name.lower().translate(_AS_IN_ADDRESSES))
    if lists.borrows_brand(name, host) and not (
        people.is_namesake(name, local_part, host) and _fits(words, other_words, local_part)
    ):
        return "display_name_borrows_brand"
    if origin.free_mail:
        return None
    label = readable_label(origin.domain.partition(".")[0])
    label = skeleton(label).replace("-", "")
    if _matches(name, words, label) or (other_words and _matches(name, other_words, label)):
        return "display_name_matches_domain"
    # A name in another script cannot be compared with a Latin address.
    if origin.reputable or not _LATIN.fullmatch("".join(words)):
        return None
    local = "".join(skeleton_words(local_part))
    # `Ann Lee <ann.lee@…>` and `Ann <ann@…>` are how people write.
    if "".join(words) == local and local_part.isalnum() and len(local) > _LONG_GIVEN_NAME:
        return "display_name_is_local_part"
    if _fits(words, other_words, local_part, host.removesuffix(origin.domain)):
        return _FITS_LOCAL_PART
    is_shared = any(role.search(local_part) for role in (_GENERAL_ROLE, _NOTICE_ROLE, _OTHER_ROLE))
    is_staff = is_shared and people.is_person(name)
    return _PERSON_IN_ROLE if is_staff else "display_name_unrelated_to_address"


def _fits(words: list[str], other_words: list[str], local_part: str, subdomain: str = "") -> bool:
    """Whether an address has a name's initials, or one of its words in either spelling."""
    local, initials = "".join(skeleton_words(local_part)), _initials(words)
    if local in (initials, "".join(words)) or (len(local) == 3 and local[::2] == initials):
        return True
    rest = f"{local} {skeleton(subdomain)}"
    return any(
        word[:5] in rest
        for word in words + other_words
        if len(word) > 2 and (word == local or word not in _COMMON_WORDS)
    )


def _initials(words: list[str]) -> str:
    return "".join([word[0] for word in words])


def _matches(name: str, words: list[str], label: str) -> bool:
    """Whether a name spells a domain's label, a good part of it, or its initials."""
    if label in words or (len(label) > 3 and label in "".join(words)):
        return True
    shared = sum(
        len(word) for word in set(words) - _COMMON_WORDS if len(word) > 2 and word in label
    )
    if shared > 3 and shared * 3 >= len(label):
        return True
    if words and len(words[0]) > 2 and words[0] not in _COMMON_WORDS and label.startswith(words[0]):
        return True
    initials = (_initials(words), skeleton("".join(_CAPITAL.findall(name))))
    return any(
        len(short) > 2 and (label.startswith(short) or (len(label) > 2 and label in short))
        for short in initials
    )
