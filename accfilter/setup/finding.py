"""The result of one of `doctor`'s checks."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "warn", "FAIL"]
    text: str
    fix: str = ""
