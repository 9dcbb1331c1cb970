"""What the body says: its visible text, its links, its attachments and its structure."""

import re

from accfilter.features.hashing import Features
from accfilter.features.text import plain
from accfilter.mail.domains import registered_domain
from accfilter.mail.markup import visible_text
from accfilter.mail.mime import Body

HEAD_CHARACTERS = 2500
TAIL_CHARACTERS = 500
_MAX_LINK_HOSTS = 12

_LINK_HOST = re.compile(r"://(?:[^\s/@<>\"']{0,64}+@)?([\w.-]{3,253})")


def extract(body: Body) -> tuple[Features, tuple[str, ...]]:
    """Return the features, and the domains that the text links to."""
    tokens = []
    for part in body.parts:
        tokens.append(f"part {part.media_type} {part.encoding[:20]}")
        if part.charset:
            tokens.append(f"charset {part.charset[:20]}")
        if part.filename:
            tokens.append(f"attachment .{part.filename.rpartition('.')[2][:8].lower()}")
    visible: list[str] = []
    hosts: dict[str, None] = {}
    for part in body.text_parts:
        for text in part.texts():
            hosts.update(dict.fromkeys(_LINK_HOST.findall(text)))
            visible.append(visible_text(text) if part.media_type == "text/html" else text)
    domains: dict[str, None] = {}
    for host in list(hosts)[:_MAX_LINK_HOSTS]:
        domain = registered_domain(host.lower().strip("."))
        ending = domain.rpartition(".")[2]
        if ending.isdigit():
            tokens.append("link to a bare address")
        else:
            domains[domain] = None
            tokens += [f"link to {domain}", f"link ends .{ending}"]
    text = plain(" ".join(visible), HEAD_CHARACTERS, TAIL_CHARACTERS, "text", tokens)
    return Features(list(dict.fromkeys(tokens)), f" {text} "), tuple(domains)
