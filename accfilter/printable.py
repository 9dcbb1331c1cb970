"""Showing senders' text in a log or a terminal, where it must not act as control codes."""


def printable(text: str) -> str:
    """Return `text` on one line, with every control or invisible character spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
