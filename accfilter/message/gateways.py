"""Links that a mail gateway rewrote, to check them when they are clicked. Never raises.

A link is unwrapped only at a gateway's own host, and only from the place where that gateway keeps
the target. Any other address in the link could be a decoy.
"""

import functools
import itertools
import re
import string
from collections.abc import Callable
from urllib.parse import parse_qsl, unquote

from accfilter.message.decoding import decode_base64

_MOST_WRAPPERS = 5
_LONGEST_WRAPPER = 8000
_MOST_IN_TEXT = 500

_URL_START = re.compile(r"\s*+https?://([\w.-]{1,253}+)(?::443)?(?=[/?])")
_URL_IN_TEXT = re.compile(r"https?://[!#-;=?-~]*[\w$=/-]", re.ASCII)
_TARGET = re.compile(r"(https?):/++(.+)", re.DOTALL | re.IGNORECASE)
_DOMAIN = re.compile(r"[\w.-]{3,253}")
_PROOFPOINT_3 = re.compile(r"/v3/__(.+?)__;([\w-]*+)")
_STAND_IN = re.compile(r"\*(?:\*([A-Za-z0-9_-]))?")
_RUN_LENGTHS = f"{string.ascii_uppercase}{string.ascii_lowercase}{string.digits}-_"
_CHECK_POINT = re.compile(r"/v\d/(?:r\d++/)?___(.+?)___\.")

TargetReader = Callable[[str], str]
"""From a wrapper's path and query to its target, or to "" if it does not give one."""


def _parameter(name: str, path: str) -> str:
    """Return "" for one that is given twice, since we cannot know which the gateway takes."""
    values = [value for key, value in parse_qsl(path.partition("?")[2]) if key.lower() == name]
    return values[0] if len(values) == 1 else ""


def _from_base64(text: str) -> str:
    data = text.replace("-", "+").replace("_", "/").encode("ascii", "ignore")
    return decode_base64(data).decode("utf-8", "replace")


def _domain_only(path: str) -> str:
    domain = _parameter("domain", path)
    return f"https://{domain}/" if _DOMAIN.fullmatch(domain) else ""


def _nothing(path: str) -> str:
    return ""


def _proofpoint(path: str) -> str:
    if path.startswith("/v2/"):
        return unquote(_parameter("u", path).replace("-", "%").replace("_", "/"))
    found = _PROOFPOINT_3.match(path)
    if found is None:
        return _parameter("u", path)
    # A star stands for one character that was taken out, and `**A` for two, `**B` for three...
    taken_out = iter(_from_base64(found[2]))

    def put_back(stand_in: re.Match[str]) -> str:
        count = _RUN_LENGTHS.index(stand_in[1]) + 2 if stand_in[1] else 1
        return "".join(itertools.islice(taken_out, count))

    return _STAND_IN.sub(put_back, found[1])


def _check_point(path: str) -> str:
    found = _CHECK_POINT.match(path)
    return unquote(found[1]) if found else ""


_DOMAINS_BY_READER: dict[TargetReader, str] = {
    functools.partial(_parameter, "url"): (
        "safelinks.protection.outlook.com safelinks.protection.office365.us "
        "safelinks.protection.partner.outlook.cn trendmicro.com linklock.titanhq.com"
    ),
    functools.partial(_parameter, "u"): (
        "clicktime.symantec.com protect2.fireeye.com atpscan.global.hornetsecurity.com "
        "seclinks.cloud-security.net antiphishing.vadesecure.com urlsand.esvalabs.com "
        "scanmail.trustwave.com scanner.topsec.com link.edgepilot.com link.zixcentral.com"
    ),
    functools.partial(_parameter, "a"): "linkprotect.cudasvc.com",
    lambda path: _from_base64(_parameter("u", path)): "protection.sophos.com",
    lambda path: unquote(path[1:].partition("/")[2]): "secure-web.cisco.com",
    _proofpoint: "urldefense.proofpoint.com urldefense.com urldefense.us",
    _check_point: "protect.checkpoint.com url.avanan.click",
    _domain_only: "mimecast.com mimecastprotect.com shared.outlook.inky.com defend.egress.com",
    _nothing: "url.emailprotection.link mailanyone.net lsems.gravityzone.bitdefender.com",
}
_READERS = {
    domain: reader for reader, domains in _DOMAINS_BY_READER.items() for domain in domains.split()
}


@functools.lru_cache(maxsize=512)
def _reader_for(host: str) -> TargetReader | None:
    host = host.lower()
    while host and host not in _READERS:
        host = host.partition(".")[2]
    return _READERS.get(host)


def may_hide_target(host: str) -> bool:
    """Whether it is a gateway whose links need not say where they lead."""
    return _reader_for(host) in (_domain_only, _nothing)


def unwrapped(url: str) -> str:
    """Return where a gateway's link leads. Any other URL, or one that hides that, stays as it is."""
    for _ in range(_MOST_WRAPPERS):
        start = _URL_START.match(url, 0, _LONGEST_WRAPPER)
        if start is None or (read := _reader_for(start[1])) is None:
            break
        path, mark, fragment = url[start.end() : _LONGEST_WRAPPER].partition("#")
        if (target := _TARGET.match(read(path))) is None:
            break
        # A browser keeps the fragment through a redirect (RFC 9110 10.2.2).
        fragment = "" if "#" in target[2] else mark + fragment
        url = "%20".join(f"{target[1]}://{target[2]}{fragment}".split())
    return url


def with_links_unwrapped(text: str) -> str:
    return _URL_IN_TEXT.sub(lambda found: unwrapped(found[0]), text, _MOST_IN_TEXT)
