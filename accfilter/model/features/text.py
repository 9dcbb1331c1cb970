"""Preparing running text in any script, and describing host names and other identifiers."""

import functools
import unicodedata

import cython

from accfilter.message.domains import registered_domain

_LOOKALIKES = str.maketrans(
    "\u0430\u0435\u043e\u0440\u0441\u0443\u0445\u0456\u0455\u0458\u03bf\u03b1\u03bd\u03b9",
    "aeopcyxisjoavi",
)
# Normalizing is slow and leaves ASCII as it is, so a run of ASCII this long is passed over.
_LONG_ASCII_RUN = cython.declare(cython.Py_ssize_t, 16)
MAX_NAME_LENGTH = 255


@cython.cfunc
@cython.wraparound(False)
def _single_spaced(text: str, at: cython.Py_ssize_t, enough: cython.Py_ssize_t) -> str:
    """Return the words from `at` on. Stop once there are more than `enough` characters."""
    size: cython.Py_ssize_t = len(text)
    start: cython.Py_ssize_t
    end: cython.Py_ssize_t
    char: cython.Py_UCS4
    before: cython.Py_UCS4
    is_unusual: cython.bint
    runs = []
    while enough >= -1:
        while at < size and text[at].isspace():
            at += 1
        if at == size:
            break
        start, end = at, min(size, at + enough + 2)
        # A run goes on over single spaces, which saves a string for every word.
        before = text[at]
        while at < end:
            char = text[at]
            # With `and` and `or`, the processor would guess wrong at every space.
            is_unusual = (char < " ") | (char > "~") | ((char == " ") & (before == " "))
            if is_unusual and char.isspace():
                break
            before = char
            at += 1
        at -= before == " "
        runs.append(text[start:at])
        enough -= at - start + 1
    return " ".join(runs)


@cython.ccall
@cython.wraparound(False)
def sample(text: str, head: cython.Py_ssize_t, tail: cython.Py_ssize_t) -> str:
    """Return the start and the end, with single spaces. The middle of a long text is not touched."""
    start = _single_spaced(text, 0, head + tail)
    if len(start) <= head + tail:
        return start
    at: cython.Py_ssize_t = len(text)
    missing: cython.Py_ssize_t = tail
    while at and missing > 0:
        at -= 1
        missing -= not text[at].isspace()
    end = _single_spaced(text, at, len(text))
    return f"{start[:head]} {end[len(end) - tail :]}"


def ascii_lower(text: str) -> str:
    """Return lower case, with `?` for all but ASCII. It is quicker to make and to search."""
    return text.encode("ascii", "replace").lower().decode()


@cython.cfunc
@cython.inline
def _is_invisible(char: cython.Py_UCS4) -> cython.bint:
    return char >= "\u00ad" and (
        char in "\u00ad\u034f\u061c\u180e\ufeff"
        or "\u200b" <= char <= "\u200f"
        or "\u202a" <= char <= "\u202e"
        or "\u2060" <= char <= "\u2069"
        or "\ufe00" <= char <= "\ufe0f"
    )


@cython.cfunc
@cython.inline
def _is_latin(char: cython.Py_UCS4) -> cython.bint:
    return "a" <= char <= "z" or "A" <= char <= "Z"


@cython.cfunc
@cython.wraparound(False)
def _visible(text: str) -> tuple[str, bool]:
    """Remove the invisible characters, and say whether any stood between Latin letters."""
    at: cython.Py_ssize_t
    start: cython.Py_ssize_t = 0
    before: cython.Py_UCS4 = " "
    runs, is_inside = [], False
    for at in range(len(text)):
        if _is_invisible(text[at]):
            if at > start:
                runs.append(text[start:at])
                before = text[at - 1]
            start = at + 1
            if start < len(text) and _is_latin(before) and _is_latin(text[start]):
                is_inside = True
    runs.append(text[start:])
    return "".join(runs), is_inside


@cython.cfunc
def _has_styled_letter(text: str) -> cython.bint:
    char: cython.Py_UCS4
    for char in text:  # noqa: SIM110 - A generator would not be compiled to a plain loop.
        if "\u24b6" <= char <= "\u24e9" or "\U0001d400" <= char <= "\U0001d7ff":
            return True
    return False


@cython.cfunc
def _mixes_alphabets(text: str) -> cython.bint:
    """Whether a Greek or Cyrillic letter stands beside a Latin one."""
    char: cython.Py_UCS4
    before: cython.Py_UCS4 = " "
    for char in text:
        if ("\u0370" <= char <= "\u04ff" and "a" <= before <= "z") or (
            "\u0370" <= before <= "\u04ff" and "a" <= char <= "z"
        ):
            return True
        before = char
    return False


@cython.cfunc
@cython.wraparound(False)
def _normalized(text: str) -> str:
    """Return the NFKC form."""
    at: cython.Py_ssize_t = 0
    done: cython.Py_ssize_t = 0
    start: cython.Py_ssize_t
    last: cython.Py_ssize_t
    runs = []
    while at < len(text):
        if text[at] > "\x7f":
            start, last = max(at - 1, done), at  # An accent joins the letter before it.
            while at < min(len(text), last + _LONG_ASCII_RUN):
                if text[at] > "\x7f":
                    last = at
                at += 1
            runs += [text[done:start], unicodedata.normalize("NFKC", text[start : last + 1])]
            done = last + 1
        else:
            at += 1
    runs.append(text[done:])
    return "".join(runs)


def plain(text: str, head: int, tail: int, role: str, tokens: list[str]) -> str:
    """Return the start and end of `text` as a reader sees it, and add any disguises to `tokens`."""
    if text.isascii():
        return sample(text, head, tail).lower()
    text, hides_inside_words = _visible(text)
    if hides_inside_words:
        tokens.append(f"{role} has invisible characters inside words")
    text = sample(text, head, tail)
    if _has_styled_letter(text):
        tokens.append(f"{role} has styled letters")
    text = _normalized(text).lower()
    if _mixes_alphabets(text):
        tokens.append(f"{role} mixes alphabets inside words")
        text = " ".join(
            [
                word.translate(_LOOKALIKES) if _mixes_alphabets(word) else word
                for word in text.split()
            ]
        )
    return text


@cython.ccall
def shape(text: str) -> str:
    """Reduce text to its runs of lower case, upper case, digits and marks: `Ab-12` is `Aa-9`."""
    char: cython.Py_UCS4
    kind: cython.Py_UCS4
    before: cython.Py_UCS4 = " "
    kinds: list[str] = []
    for char in text[:80]:
        if _is_latin(char):
            kind = "a" if char >= "a" else "A"
        elif "0" <= char <= "9":
            kind = "9"
        else:
            kind = "?" if 0xD800 <= ord(char) <= 0xDFFF else char
        if kind != before or not kinds:
            kinds.append(kind)
        before = kind
    return "".join(kinds[:24])


@cython.ccall
def words(text: str) -> list[str]:
    """Return the first runs of two letters or more."""
    at: cython.Py_ssize_t
    start: cython.Py_ssize_t = 0
    found = []
    for at in range(len(text) + 1):
        if at == len(text) or not text[at].isalnum() or text[at].isdecimal():
            if at - start >= 2:
                found.append(text[start:at])
            start = at + 1
    return found[:8]


@functools.lru_cache(maxsize=512)
def host_tokens(role: str, host: str) -> tuple[str, ...]:
    domain = registered_domain(host)
    prefix = host.removesuffix(domain)
    char: cython.Py_UCS4
    digits: cython.int = 0
    for char in host:
        digits += "0" <= char <= "9"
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
