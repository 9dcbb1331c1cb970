"""What the SMTP dialogue says about a message before its content.

Throughout, None means *unknown* (this source cannot tell us) and "" means *absent* (it told us
that there is none). Only the second is evidence.
"""

import functools
import re
from typing import NamedTuple

from accfilter import networks

_QUOTED_LOCAL_PART = re.compile(r'"((?:[^"\\]|\\.)*)"(?=@|$)')
_ESCAPE = re.compile(r"\\(.)")
_SOURCE_ROUTE = re.compile(r"^@[^:]*:")


class Envelope(NamedTuple):
    client_ip: str | None = None
    client_name: str | None = None
    helo: str | None = None
    sender: str | None = None


@functools.lru_cache(maxsize=256)
def _outside_address(address: str) -> str | None:
    return None if address in networks.INTERNAL else networks.canonical(address)


def client_envelope(address: str | None, name: str | None, helo: str | None = None) -> Envelope:
    """Build an envelope from a client as an MTA reports it.

    An internal address is no evidence, and neither are the name and HELO that go with it.
    """
    client_ip = _outside_address(address) if address else None
    if client_ip is None:
        return Envelope()
    if name is not None:
        name = name.lower().rstrip(".")
        if name == "[tempunavail]":
            name = None
        elif name == "unknown" or name.startswith("["):
            name = ""
    return Envelope(client_ip, name, helo or None)


def mailbox_address(path: str) -> str:
    """Return the address in an SMTP path (RFC 5321 4.1.2), unquoted as Postfix's hooks give it."""
    address = path.strip()
    if address.startswith("<"):
        address = address[1 : address.rfind(">")] if ">" in address else address[1:]
    if (address := address.strip()).startswith("@"):
        address = _SOURCE_ROUTE.sub("", address)
    if quoted := _QUOTED_LOCAL_PART.match(address):
        return _ESCAPE.sub(r"\1", quoted[1]) + address[quoted.end() :]
    return address


def smtp_path(address: str) -> str:
    """Undo `mailbox_address`."""
    local_part, at, domain = address.rpartition("@")
    if re.search(r'[\s"<>(),;:@\\\[\]]', local_part):
        local_part = '"' + re.sub(r'(["\\])', r"\\\1", local_part) + '"'
    return re.sub(r"[\r\n\0]", "", f"<{local_part}{at}{domain}>")


def domain_of(address: str) -> str:
    """Return an address's domain in lower case, or "" if it has none."""
    _, at, domain = address.rpartition("@")
    return domain.lower().rstrip(".") if at else ""
