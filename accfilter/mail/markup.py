"""The text that a reader of HTML mail sees.

Regular expressions rather than a parser: each one here is linear on any input, whereas tree
builders are quadratic on deep nesting.
"""

import html
import re

_UNSEEN = re.compile(
    r"<(?:!--.*?(?:-->|\Z)|(style|script|title)\b.*?(?:</\1\s*>|(?=<body)|\Z))",
    re.IGNORECASE | re.DOTALL,
)
_BREAKING_TAG = re.compile(r"</?(?:br|p|div|t[dhr]|li|h\d|hr|table)\b[^<>]*+>", re.IGNORECASE)
# Inline tags leave no space behind: `vi<b></b>agra` reads as one word.
_TAG = re.compile(r"<[A-Za-z/!?][^<>]*+>")
# `html.unescape` raises on a number too long for `int`.
_LONG_NUMBER = re.compile(r"&#0*+(\d{0,8})\d*")


def visible_text(markup: str) -> str:
    text = _TAG.sub("", _BREAKING_TAG.sub(" ", _UNSEEN.sub("", markup))).replace("&nbsp;", " ")
    try:
        return html.unescape(text)
    except ValueError:
        return html.unescape(_LONG_NUMBER.sub(r"&#\1", text))
