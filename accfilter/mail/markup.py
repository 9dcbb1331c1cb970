"""The text that a reader of HTML mail sees.

Regular expressions rather than a parser: each one here is linear on any input, whereas tree
builders are quadratic on deep nesting. They skip by one excluded character at a time, which `re`
does many times faster than by a set or a lazy dot.
"""

import html
import re

# As in a browser, a tag or a comment that is never closed runs to the end.
_REST_OF_TAG = r"[^>]*+>?"
_COMMENT = r"!--[^-]*+(?:-(?!->)[^-]*+)*+(?:-->)?"
_UNSEEN_ELEMENT = r"(?=[sStT])(?i:(style|script|title)\b[^<]*+(?:<(?!/\1\s*+>|body)[^<]*+)*+)"
_BREAKING_NAME = r"/?+(?:[bBhH][rR]|[pP]|[dD][iI][vV]|[tT](?i:[dhr]|able)|[lL][iI]|[hH]\d)\b"
# Inline tags leave no space behind: `vi<b></b>agra` reads as one word.
_TRACELESS = re.compile(
    rf"<(?:{_COMMENT}|{_UNSEEN_ELEMENT}|(?!{_BREAKING_NAME})[A-Za-z/!?]{_REST_OF_TAG})", re.ASCII
)
_BREAKS = re.compile(rf"<[A-Za-z/]{_REST_OF_TAG}(?:\s*+<[A-Za-z/]{_REST_OF_TAG})*+", re.ASCII)
# `html.unescape` raises on a number too long for `int`.
_LONG_NUMBER = re.compile(r"&#0*+(\d{0,8})\d*")


def visible_text(markup: str) -> str:
    text = _BREAKS.sub(" ", _TRACELESS.sub("", markup))
    if "&" not in text:
        return text
    text = text.replace("&nbsp;", " ")
    try:
        return html.unescape(text)
    except ValueError:
        return html.unescape(_LONG_NUMBER.sub(r"&#\1", text))
