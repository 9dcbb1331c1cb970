"""Where mail is played, and what came back."""

import itertools
import re
from typing import NamedTuple, Self

from accfilter.addresses import Address
from accfilter.mail.envelope import Envelope, smtp_path

_STAGE = re.compile(r"\bstage[ =](\w+)")
_ACTION = re.compile(r"\baction=(\w+)")
_ports = itertools.cycle(range(1024, 65536))


class Target(NamedTuple):
    protocol: str
    address: Address
    recipient: str = "replay@accfilter.invalid"
    handover: str = "auto"
    """How an SMTP server learns the client: `auto`, `xclient`, `xforward`, `proxy` or `none`."""
    timeout: float = 60


class Answer(NamedTuple):
    action: str
    """`accept`, `tag`, `defer`, `reject`, or `error` if there was no proper answer."""
    step: str
    """What was answered: `connect`, `mail`, `rcpt` or `data`."""
    text: str

    @classmethod
    def of(cls, step: str, text: str) -> Self:
        """Read an SMTP reply, or the value of our header."""
        stamped = _ACTION.search(text)
        default = stamped[1] if stamped else "accept"
        return cls({"5": "reject", "4": "defer"}.get(text[:1], default), step, text)

    @property
    def stage(self) -> str | None:
        found = _STAGE.search(self.text)
        return found[1] if found else None


def client_port() -> int:
    return next(_ports)


def sender_path(envelope: Envelope) -> str:
    """Return the argument of MAIL FROM. SMTP has no way to say that the sender is unknown."""
    return smtp_path(envelope.sender or "")
