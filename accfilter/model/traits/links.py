"""Traits of a body's links: whose they are, where they lead, and what they pretend."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote

from accfilter.common.networks import ascii_domain
from accfilter.common.patterns import compile_possessive
from accfilter.message.domains import registered_domain
from accfilter.message.gateways import may_hide_target
from accfilter.message.links import urls_in_text
from accfilter.message.message import Content
from accfilter.message.tags import names
from accfilter.model.features.text import ascii_lower
from accfilter.model.traits import lists
from accfilter.model.traits.standing import standing

_NEVER_CITED = ("link_to_bare_address", "link_to_look_alike")
_MOST_LINKS = 30
_LONGEST_URL = 600
# The groups are the scheme, the user, the host, the path with its query, and the fragment.
_URL = re.compile(
    r"(?:(https?):[/\\]*+|//|(?=www\.))(?:([^/\\?#]*)@)?(\[[\w:.]*+\]|[^/\\?#:]++)(?::\d*+)?"
    r"([^#]*+)#?(.*)",
    re.IGNORECASE | re.DOTALL,
)
_NUMERIC_HOST = re.compile(r"\[.*|(?:.*\.)?(?:\d++|0x[0-9a-f]++)")
_PRIVATE_HOST = re.compile(r"(?:10|127|192\.168|172\.(?:1[6-9]|2\d|3[01]))(?:\.\d++){2,3}")
_RANDOM_NAME = re.compile(r"[bcdfghjklmnpqrstvwxz]{7}|(?:\d++[a-z]++){3}|^[^aeiouy]{6,}$")
# Bulk mailers serve their customers' own host names too, and are then known only by the path.
_TRACKER_PATH = re.compile(
    r"/(?:(?:un[ie]/)?(?:ls|wf|track|asm)/(?:click|open|unsubscribe)|(?:ss|e|mk|mps2)/(?:c|o|cl|op)/"
    r"|[fq]/a/|C?[LI]0/http|e[23]t/|tr/(?:cl|op)/|\?qs=|pub/(?:cc|acc)\?|[co]/eJ|r/\?id=h|e/er\?)"
)
_SHORTEST_NAME = 5
_SITE_PREFIXES = ("", "www.")
_WORD = r"[a-z]{0,3}[aeiouy][a-z]{1,14}"
_READABLE_PATH = compile_possessive(
    rf"/(?:[a-z]{{2}}(?:[-_][a-zA-Z]{{2}})?/)?(?=[a-z_-]{{4}})(?![a-z]*[^\Waeiouy]{{5}}){_WORD}(?:[-_][a-z]++)*+"
    r"(?:[/?]|\.(?:html?|aspx?|pdf)|$)"
)
_CAMPAIGN_PATH = re.compile(r"/(?:un_?sub|opt|click|track|redir|link|offer|index|campaign|lists/)")
_PLANTED_PATH = re.compile(
    r"/(?:wp-(?:includes|admin)/|\.well-known/|wp-content/[^?]{0,200}(?:\.php|\.html?|/)(?:\?|$))"
)
_ADDRESS_IN_FRAGMENT = re.compile(r"\w(?:@|%40)[\w-]++\.\w")
_SHOWN_HOST = compile_possessive(
    r"(?:https?://|(?=www\.)|(?=[\w.-]+\.(?:com|org|gov)\b))([\w-]++(?:\.[\w-]++)++)(?:[/?#]\S*+)?"
)
_REDIRECTOR = re.compile(
    r"(?:(?:www|maps|images)\.)?google\.[a-z.]{2,6}/(?:url\?|amp/)|[\w.-]*\.translate\.goog/"
    r"|[\w.-]*\.cdn\.ampproject\.org/|(?:www\.)?bing\.com/ck/a|(?:www\.)?baidu\.com/link"
    r"|(?:www\.)?youtube\.com/(?:redirect|attribution_link)|lm?\.facebook\.com/l\.php"
    r"|(?:www\.)?linkedin\.com/(?:slink|redir/)|(?:m\.)?vk\.com/away|(?:www\.)?tiktok\.com/+link/"
    r"|(?:adclick|googleads)\.g\.doubleclick\.net/|www\.googleadservices\.com/pagead/aclk"
    r"|yandex\.[a-z]++/clck/|r\.search\.yahoo\.com/"
)
_PROFILE_SITES = names(
    "facebook.com instagram.com linkedin.com twitter.com x.com youtube.com tiktok.com "
    "pinterest.com threads.net bsky.app xing.com vk.com weibo.com line.me apple.com"
)
_IMAGE_HOSTS = names(
    "imgur.com ibb.co postimg.cc imgbox.com imageshack.com photobucket.com gyazo.com iili.io "
    "wikimedia.org twimg.com pinimg.com zupimages.net servimg.com discordapp.com"
)


class Host(NamedTuple):
    name: str
    domain: str
    owner: str
    """The domain without its public suffix, which a firm's domains in several countries share."""
    faults: tuple[str, ...]
    """The traits of a link to it."""
    is_bulk_mailer: bool
    is_well_known: bool
    is_shared: bool
    """Whether anyone can publish there, so that it says nothing about who did."""


class Link(NamedTuple):
    host: Host
    scheme: str
    user: str
    path: str
    fragment: str
    label: str


@functools.lru_cache(maxsize=1024)
def host_of(spelling: str) -> Host:
    name = ascii_domain(unquote(spelling).lower()[-253:]).strip(".")
    if _NUMERIC_HOST.fullmatch(name):
        bare = () if _PRIVATE_HOST.fullmatch(name) else ("link_to_bare_address",)
        return Host(name, name, name, bare, False, False, False)
    domain = registered_domain(name)
    owner = domain.partition(".")[0]
    is_hosted = lists.is_public_host(name)
    is_bulk_mailer = lists.is_bulk_mailer(name) or (lists.is_platform(name) and not is_hosted)
    is_shortener = not is_bulk_mailer and lists.is_shortener(name)
    is_free = not is_bulk_mailer and (is_hosted or lists.is_free_subdomain(name))
    is_shared = is_shortener or is_free
    is_well_known = not is_shared and lists.is_well_known(name)
    faults = ["link_is_shortened"] if is_shortener else ["link_to_free_host"] if is_free else []
    if not (is_shared or is_well_known or is_bulk_mailer):
        if lists.has_abused_suffix(name):
            faults.append("link_to_abused_tld")
        if lists.imitates_brand(name):
            faults.append("link_to_look_alike")
        elif not owner.startswith("xn--") and _RANDOM_NAME.search(owner):
            faults.append("link_to_random_name")
    return Host(name, domain, owner, tuple(faults), is_bulk_mailer, is_well_known, is_shared)


def _parsed(url: str, label: str = "") -> Link | None:
    found = _URL.match(url[:_LONGEST_URL].strip())
    if found is None:
        return None
    scheme, user, host, path, fragment = found.groups("")
    return Link(host_of(host), scheme.lower(), user, path, fragment, label)


class Links:
    """What a reader can click, and what the page loads.

    A reader of HTML never sees its plain alternative, so links there cannot dilute the page's.
    """

    def __init__(self, content: Content, shown: str, html: str, author: Host | None) -> None:
        """`author` is the From domain, unless it is missing or anyone can have it."""
        self.author = author
        self._hosts, self._html = content.link_hosts, html
        anchors = content.anchors if "href" in html or len(html) > 10_000 else []
        self.offered = [link for anchor in dict.fromkeys(anchors) if (link := _parsed(*anchor))]
        if not self.offered and (content.link_hosts or "://[" in shown):
            if "<area" in html:
                # The page spells a link otherwise if a gateway rewrote it.
                urls = [
                    url
                    for url in content.urls[:_MOST_LINKS]
                    if ascii_lower(url[:20]) in html
                    or not any(url in text for text in content.texts)
                ]
            else:
                urls = urls_in_text(shown, _MOST_LINKS) or [
                    f"//{host}" for host in content.link_hosts if host in shown
                ]
            self.offered = [link for url in dict.fromkeys(urls) if (link := _parsed(url))]

    def _loads_from(self, hosts: Iterable[Host]) -> bool:
        """Whether any serves the page's images or styles. Ask last, since it searches the page."""
        return any(host.name in self._html for host in hosts)

    def is_authors(self, host: Host) -> bool:
        author = self.author
        if author is None or host.domain == author.domain:
            return author is not None
        # A firm may write from `firm-mail.example` or `firm.de`, and link to `firm.com`.
        shorter, longer = sorted((host.owner, author.owner), key=len)
        is_akin = shorter == longer or (len(shorter) >= _SHORTEST_NAME and shorter in longer)
        return is_akin and not host.faults and not author.faults

    def traits(self, names_author: bool) -> list[str]:
        if not self.offered:
            return []
        hosts = {link.host for link in self.offered}
        at_author = {host for host in hosts if self.is_authors(host)}
        tracked = {
            link.host
            for link in self.offered
            if link.host.is_bulk_mailer or (not link.host.faults and _TRACKER_PATH.match(link.path))
        }
        expected = at_author | tracked
        has_site = bool(at_author) and any(
            link.host in at_author and _is_site_page(link) for link in self.offered
        )
        # A throwaway domain links to itself too, but has neither a name nor a site.
        is_home = has_site or any(names_author or host.is_well_known for host in at_author)
        # A newsletter cites all kinds of places among its own links, and answers for none of them.
        usual = sum(link.host in expected for link in self.offered) if is_home or tracked else 0
        is_citing = usual >= 3 and usual > sum(bool(link.host.faults) for link in self.offered)
        found: list[str] = []
        for host in dict.fromkeys([link.host for link in self.offered]):
            if host in at_author and (is_home or host.is_shared):
                continue
            found += [name for name in host.faults if not is_citing or name in _NEVER_CITED]
        for link in self.offered:
            found += self._tricks(link, link.host in expected)
        if not tracked and all(link.scheme == "http" for link in self.offered):
            found.append("links_are_plain_http")
        others = set(map(host_of, self._hosts)) - hosts if self._html else set()
        if not is_home:
            found += self._sameness(hosts, bool(tracked), others)
            if self._loads_from(
                host for host in others if host.domain in _IMAGE_HOSTS and not self.is_authors(host)
            ):
                found.append("images_are_borrowed")
        if not expected and (self.author or self.offered[0].label):
            found.append("links_avoid_author")
        if is_home:
            found.append("links_to_author")
        if has_site:
            found.append("links_to_authors_site")
        if tracked or self._loads_from(host for host in others if host.is_bulk_mailer):
            found.append("links_through_bulk_mailer")
        if len(hosts) > 2 and len({host.domain for host in hosts} & _PROFILE_SITES) >= 2:
            found.append("links_to_profiles")
        return found

    def counted_in_header(self) -> set[str]:
        """Return the faults that only the From domain has, and that the header has counted."""
        author = self.author
        if author is None or not author.faults:
            return set()
        origin = standing(author.name)
        counted = {"link_to_abused_tld": origin.abused_suffix, "link_to_random_name": origin.random}
        others = (link.host for link in self.offered if link.host.domain != author.domain)
        elsewhere = {name for host in others for name in host.faults}
        return {name for name, is_counted in counted.items() if is_counted} - elsewhere

    def _tricks(self, link: Link, is_expected: bool) -> list[str]:
        found, host = [], link.host
        if link.user:
            found.append("link_has_userinfo")
        if link.fragment and _ADDRESS_IN_FRAGMENT.search(link.fragment) and not is_expected:
            found.append("link_fragment_has_address")
        if ("/wp-" in link.path or "/." in link.path) and _PLANTED_PATH.search(link.path):
            found.append("link_to_planted_page")
        if is_expected:
            return found
        if (host.is_well_known or host.is_shared) and _REDIRECTOR.match(host.name + link.path):
            found.append("link_through_redirector")
        if "." in link.label and (shown := _SHOWN_HOST.fullmatch(link.label[:200].lower())):
            named = host_of(shown[1])
            # A gateway that we cannot unwrap may keep the real host in its URL. Or it hides that,
            # and then only a label that is worth forging counts.
            is_wrapped = (host.is_well_known and named.domain in link.path) or (
                may_hide_target(host.name) and not named.is_well_known
            )
            if named.owner != host.owner and not is_wrapped and not self._counts_clicks(host):
                found.append("link_text_names_other_domain")
        return found

    def _counts_clicks(self, host: Host) -> bool:
        """Whether it looks like a click tracker that no list has: it gives each link its own code."""
        return (
            not host.faults and len({link.path for link in self.offered if link.host == host}) > 3
        )

    def _sameness(self, hosts: set[Host], is_tracked: bool, others: set[Host]) -> list[str]:
        """A real sender has several pages to offer, and a campaign has one."""
        if len(hosts) > 1 or len(self.offered) < 2:
            return []
        [host] = hosts
        if host.is_well_known and not host.is_bulk_mailer:
            return []
        labels = {link.label for link in self.offered}
        if len(labels) >= 3 and len({link.path for link in self.offered}) == 1:
            return ["links_share_one_target"]
        has_words = not host.is_shared and any(map(_has_readable_path, self.offered))
        if is_tracked or has_words or len(labels) < 2 or self._loads_from(others):
            return []
        return ["links_are_codes_at_one_host"]


def _has_readable_path(link: Link) -> bool:
    return bool(_READABLE_PATH.match(link.path)) and not _CAMPAIGN_PATH.match(link.path)


def _is_site_page(link: Link) -> bool:
    """Whether it is a home page, or has words for a path. A campaign's links have only codes."""
    if link.path in ("", "/") or link.path.startswith(("/?utm_", "?utm_")):
        return not link.fragment and link.host.name.removesuffix(link.host.domain) in _SITE_PREFIXES
    return _has_readable_path(link)
