"""What `enforce` does with a message, and why."""

from typing import NamedTuple

from accfilter.verdict import Action, Reason


class Ruling(NamedTuple):
    action: Action
    reason: Reason
    rule: str | None = None
