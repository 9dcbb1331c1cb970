"""Telling that a display name is a given person's, however it is spelt or disguised."""

import functools
import re
import unicodedata
from importlib import resources

from accfilter.model.traits.spelling import skeleton, skeleton_words

_LONGEST_NAME = 200
_MOST_WORDS = 5
# What these set apart says who the person is or where they work: `Ann Lee (CEO)`, `Sales | Ann Lee`.
_SEPARATOR = re.compile(
    r"""[()\[\]{}<>|/:;,@"]|\s[-–—·•]\s|\s(?:at|from|of|via)\s""", re.IGNORECASE
)
_TITLES = frozenset(
    skeleton_words(
        "mr mrs ms miss mx dr prof sir dame herr frau mme mlle sr sra jr phd mba cpa esq md ceo cfo "
        "coo cto cio vp chief executive financial officer managing director president chairman "
        "chair founder owner partner manager office private personal mobile account accounts "
        "accounting payable receivable billing invoices finance payroll purchasing orders sales "
        "marketing customer client care service services support technical tech help desk front "
        "reception info enquiries human resources hr it team department dept admin administrator "
        "system subsystem mail mailer daemon postmaster delivery no reply"
    )
)
_SPELT_OUT = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa", "æ": "ae"})
_RIGHT_TO_LEFT = re.compile("\u202e([^\u202c]*)")


@functools.cache
def _confusables() -> dict[int, str]:
    text = (resources.files(__package__) / "confusables.txt").read_text("utf-8")
    lines = (line.split() for line in text.splitlines() if not line.startswith("#"))
    return {int(code, 16): latin for latin, *codes in lines for code in codes}


def as_seen(text: str) -> str:
    """Return a form in which texts that a reader could confuse are equal (UTS 39, section 4)."""
    if not text.isascii():
        shown = (letter for letter in text if unicodedata.category(letter) != "Cf")
        text = unicodedata.normalize("NFD", "".join(shown)).translate(_confusables())
    return skeleton(text)


def keys_of(full_name: str) -> set[str]:
    """Return the forms of a user's name: with the surname last or first, and no middle names."""
    return {key for spelling in _spellings(full_name) for key in _orders(spelling)}


def _spellings(name: str) -> set[str]:
    """Müller is also written Mueller."""
    return {name} if name.isascii() else {name, name.casefold().translate(_SPELT_OUT)}


def _orders(name: str) -> set[str]:
    whole = skeleton_words(as_seen(name))
    words = _plain(whole)
    # One Latin word, such as Ann, is many people's name, and every firm has an Accounts Payable.
    if len(words) < 2:
        is_named = words and len(whole) > 1 and min(map(len, whole)) > 1  # As in Ann Sales.
        return {"".join(whole)} if is_named else {word for word in words if not word.isascii()}
    first, *_, last = words
    orders = (words, [*words[1:], first], [last, *words[:-1]], [first, last], [last, first])
    return set(map("".join, orders))


@functools.lru_cache(maxsize=512)
def keys_in(display_name: str) -> frozenset[str]:
    """Spaces and marks are dropped, since `A n n L e e` and `Ann.Lee` read as `Ann Lee` does."""
    keys: set[str] = set()
    shown = _RIGHT_TO_LEFT.sub(lambda found: found[1][::-1], display_name[:_LONGEST_NAME])
    for name in _spellings(shown):
        pieces = [skeleton_words(as_seen(piece)) for piece in _SEPARATOR.split(name)]
        pieces.append([word for piece in pieces[:2] for word in piece])  # As in `Lee, Ann`.
        keys.update("".join(words) for piece in pieces for words in (piece, _plain(piece)))
    return frozenset(keys)


def goes_with(full_name: str, local_part: str) -> bool:
    """Whether an address is made from a person's name, as `ann`, `alee` and `al` are of Ann Lee."""
    whole = skeleton_words(as_seen(re.sub(r"\d", "", local_part)))
    for spelling in _spellings(full_name[:_LONGEST_NAME]):
        words = _plain(skeleton_words(as_seen(spelling)))
        if 1 < len(words) <= _MOST_WORDS:
            first, *_, last = words
            forms = {first, last, "".join(words), "".join(word[0] for word in words)}
            forms |= {first + last, first[0] + last, first + last[0], last + first, last + first[0]}
            if "".join(whole) in forms:
                return True
    return False


def without_remarks(display_name: str) -> str:
    """Return `Ann Lee` for `Ann Lee (Sales)` and for `Lee, Ann`."""
    pieces = _SEPARATOR.split(display_name[:_LONGEST_NAME])
    return " ".join(pieces[:2]) if len(pieces[0].split()) < 2 else pieces[0]


def _plain(words: list[str]) -> list[str]:
    """Leave out titles and initials."""
    return [word for word in words if word not in _TITLES and (len(word) > 1 or not word.isascii())]


def has_word_of(address: str, service: str) -> bool:
    seen = as_seen(address)
    return any(len(word) > 2 and word in seen for word in skeleton_words(service[:_LONGEST_NAME]))
