"""As much of a message as has arrived. Every check and scorer reads it, so it is parsed once."""

import re
from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import cached_property
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from accfilter.common.verdict import Reason
from accfilter.message.domains import is_aligned, is_signed_by_all, registered_domain
from accfilter.message.envelope import Envelope, domain_of
from accfilter.message.file_report import Report
from accfilter.message.files import Files
from accfilter.message.gateways import with_links_unwrapped
from accfilter.message.headers import NO_HEADER, Header, decode_words, header_charset
from accfilter.message.links import first_distinct, hosts_in_text, hosts_in_urls, urls_in_text
from accfilter.message.markup import (
    MAX_PAGE_URLS,
    Page,
    anchors,
    count_images,
    from_known_point,
    read_page,
    read_whole_page,
)
from accfilter.message.mime import Body, BodySample, Part
from accfilter.message.whole_body import WholeBody

Result = TypeVar("Result")
Given = ParamSpec("Given")

# The points of the SMTP dialogue at which new facts arrive.
CONNECT, MAIL, HEADERS, BODY = range(4)

MAX_ANCHORS = 30
MAX_URLS = 100

# These fold long lines anywhere, even within a host's name (RFC 5545 3.1, RFC 6350 3.2).
_CALENDARS = ("text/calendar", "text/x-vcalendar", "text/vcard", "text/x-vcard")
_FOLD = re.compile(r"\r?\n[ \t]")
_CALENDAR_ESCAPE = re.compile(r"\\([\\;,nN])")


def _unescaped(found: re.Match[str]) -> str:
    return "\n" if found[1] in "nN" else found[1]


class Content:
    """A body as its reader sees it."""

    def __init__(self, body: Body, read: Callable[[str, int], Page] = read_page) -> None:
        self.body = body
        self.parts = body.parts
        self.derived: dict[object, Any] = {}
        """What others have worked out from the content alone, for its next copy."""
        self.texts: list[str] = []
        self.text_types: list[str] = []
        """The media type of each of `texts`."""
        self.hidden_characters = 0
        """How much text the pages hide, comments, styles and scripts aside."""
        self.html = ""
        """The source of the first HTML part, abridged if it is very long."""
        self._pages: list[Page] = []
        hosts: list[str] = []
        pages = sum(
            [1 + part.has_gap for part in body.text_parts if part.media_type == "text/html"]
        )
        for part in body.text_parts:
            for index, source in enumerate(part.texts()):
                text = source
                if part.media_type == "text/html":
                    page = read(from_known_point(source) if index else source, pages)
                    self._pages.append(page)
                    self.html = self.html or page.markup
                    self.hidden_characters += page.hidden_characters
                    text = page.text
                    hosts += hosts_in_urls(page.urls) if page.urls else ()
                elif part.media_type in _CALENDARS:
                    text = _CALENDAR_ESCAPE.sub(_unescaped, _FOLD.sub("", source))
                text = with_links_unwrapped(text)
                hosts += hosts_in_text(text)
                self.texts.append(text)
                self.text_types.append(part.media_type)
        self._spelt_hosts = hosts
        self.link_hosts = first_distinct(hosts) if hosts else []
        """The first distinct hosts linked to, in order, in lower-case ASCII (IDNA 2008)."""
        self.link_domains = list(map(registered_domain, self.link_hosts))
        """One for each of the first hosts linked to. A bare address leaves its last two numbers."""

    @cached_property
    def anchors(self) -> list[tuple[str, str]]:
        """The URL and the visible text of the first links that are displayed."""
        found: list[tuple[str, str]] = []
        for page in self._pages:
            found += anchors(page, MAX_ANCHORS - len(found))
        return found

    @cached_property
    def urls(self) -> list[str]:
        """The first distinct URLs that the pages offer or load, and then those written as text."""
        found = [url for page in self._pages for url in page.urls]
        for text in self.texts:
            found += urls_in_text(text, MAX_URLS)
        return list(dict.fromkeys(found))[:MAX_URLS]

    @cached_property
    def every_link_host(self) -> tuple[set[str], bool]:
        """The hosts linked to, well beyond the first, and whether that is all of them."""
        spelt = list(dict.fromkeys([*self._spelt_hosts, *hosts_in_urls(self.urls)]))
        hosts = {name for host in spelt[:MAX_PAGE_URLS] for name in first_distinct([host])}
        counts = (len(spelt), *(len(page.urls) for page in self._pages))
        return hosts, max(counts) < MAX_PAGE_URLS

    @cached_property
    def image_count(self) -> int:
        return sum(map(count_images, self._pages))


class WholeContent:
    """A body as rules see it. Read it only once all of it has been fed to `scanner`."""

    def __init__(self, header: Header, needs_text: bool) -> None:
        self.scanner = WholeBody(header, needs_text)
        self.hosts_in_files: Collection[str] = ()

    @cached_property
    def _content(self) -> Content:
        return Content(self.scanner.finish(), read_whole_page)

    def parts(self) -> tuple[set[tuple[str, str]], bool]:
        """Return each distinct media type and file name, and whether that is all of them."""
        self.scanner.finish()
        return self.scanner.described, self.scanner.has_every_part

    def texts(self) -> tuple[list[str], bool]:
        return self._content.texts, self.scanner.has_all_text

    def link_hosts(self) -> tuple[set[str], bool]:
        hosts, is_all = self._content.every_link_host
        return hosts.union(self.hosts_in_files), is_all and self.scanner.has_all_text


_recent: deque[Content] = deque(maxlen=8)


def _content_of(body: Body) -> Content:
    """A mailing brings one body many times over, and it is read once."""
    for content in tuple(_recent):  # The store's thread reads corrections meanwhile.
        if content.body == body:
            return content
    _recent.appendleft(content := Content(body))
    return content


class Arrival(NamedTuple):
    """How a message came to us."""

    peer: str | None = None
    """The address that connected, which may be a relay of ours."""
    login: str = ""
    may_log_in: bool = False
    is_queued: bool = False
    """The sender already has its 250."""
    is_local: bool = False
    """The client is the `sendmail` command."""
    is_from_own_network: bool = False
    is_relayed: bool = False
    follows_filter: bool = False
    """Another of the site's filters may have written in the header."""
    shows_content: bool = True
    can_hold: bool = False
    """The route can put it on the MTA's hold queue."""
    is_advice: bool = False
    """The client only asks, and may have named any user."""


class Message:
    """The attributes are None, empty or false until the session learns otherwise."""

    id = ""
    time = 0.0
    arrival = Arrival()
    ours: Reason | None = None
    """How we know that the site itself sent it."""
    is_written_here = False
    """It is ours, and no field shows that it came from outside. Final once the header is read."""
    lacks_room = False
    """A stranger sent it while too much other mail was waiting to be read."""
    recipients: Collection[str] = ()
    stage = CONNECT
    """How far it has been read."""
    is_complete = False
    """No more of it will be read, though that may be short of its body."""
    looked_up = -1
    """The stage after which the last look-ups were made."""
    signers: list[str] | None = None
    """The domains whose signatures were verified. None if nobody checks signatures."""
    dmarc_failure: str | None = None
    resolved_name: str | None = None
    """The client's name by our look-up, for a route on which nobody else looks it up."""
    whole: WholeContent | None = None
    _body_size = 0

    def __init__(
        self,
        envelope: Envelope,
        header_block: bytes = b"",
        body: bytes = b"",
        evidence: Mapping[str, str] | None = None,
    ) -> None:
        self.envelope = envelope
        self.header = Header(header_block) if header_block else NO_HEADER
        self.evidence = dict(evidence) if evidence else {}
        """The result of each look-up that has been made."""
        self._worked_out: dict[Hashable, Any] = {}
        self._lasting: dict[Hashable, Any] = {}
        if body:
            self.feed(body)

    def reach(self, stage: int, is_complete: bool = False, looked_up: int | None = None) -> None:
        """Say that more is known, so that what was worked out from less no longer holds."""
        if self.stage < HEADERS and stage > self.stage:
            self._lasting = {}
        self.stage, self.is_complete = stage, is_complete
        self.looked_up = self.looked_up if looked_up is None else looked_up
        self._worked_out = {}

    def once(self, key: Hashable, work_out: Callable[[], Result]) -> Result:
        """Work something out once for all checks and recipients, until more is known."""
        if key not in self._worked_out:
            self._worked_out[key] = work_out()
        result: Result = self._worked_out[key]
        return result

    def lasting(
        self,
        work_out: Callable[Concatenate["Message", Given], Result],
        *given: Given.args,
        **named: Given.kwargs,
    ) -> Result:
        """As `once`, for what no look-up changes. It holds until the envelope or the header comes."""
        if work_out not in self._lasting:
            self._lasting[work_out] = work_out(self, *given, **named)
        result: Result = self._lasting[work_out]
        return result

    @property
    def client(self) -> str | None:
        """The address that lists and rules go by. Unlike the envelope's, it may be an internal one."""
        if not self.arrival.is_relayed or self.ours:
            return self.arrival.peer
        return self.envelope.client_ip if self.stage >= HEADERS else None

    @property
    def client_name(self) -> str | None:
        name = self.envelope.client_name
        return self.resolved_name if name is None else name

    @property
    def would_bounce(self) -> bool:
        """Whether a server of ours has already taken it."""
        return self.arrival.is_queued or self.arrival.is_relayed

    @property
    def subject(self) -> str:
        """As a reader is shown it. Unlike the header's, it goes by the first text part's charset."""
        is_in_doubt = self._body_size and not self.header.block.isascii()
        if not is_in_doubt or (charset := self._scanner.text_charset) is None:
            return self.header.subject
        return decode_words(self.header.line(b"subject"), header_charset(charset))

    @property
    def passes_spf(self) -> bool:
        return self.evidence.get("spf") == "pass"

    @property
    def is_signed_by_author(self) -> bool:
        return self.evidence.get("dkim") == "aligned" or bool(
            self.signers and is_signed_by_all(self.signers, self.header.author_domains)
        )

    @property
    def authenticated_domains(self) -> list[str]:
        """The envelope sender's if it passes SPF, and those whose signatures were verified."""
        by_spf = self.passes_spf and domain_of(self.envelope.sender or "")
        return list(filter(None, (by_spf or "", *(self.signers or ()))))

    def is_authenticated(self, domain: str) -> bool:
        """Whether SPF or DKIM vouches for a domain, or for one that is aligned with it."""
        # A result that was recorded at delivery may say `aligned`, and name no signer.
        authors = self.header.author_domains if self.evidence.get("dkim") == "aligned" else ()
        return any(is_aligned(domain, name) for name in (*self.authenticated_domains, *authors))

    @property
    def is_author_authenticated(self) -> bool:
        """Of several authors a mail client may show any, so then all must have signed."""
        if self.is_signed_by_author or not self.passes_spf:
            return self.is_signed_by_author
        authors = self.header.author_domains
        return len(authors) == 1 and self.is_authenticated(authors[0])

    def read_whole(self, with_text: bool) -> None:
        """Have the body read beyond the sample that is scored. Call this before it comes."""
        self.whole = WholeContent(self.header, with_text)

    @cached_property
    def files(self) -> Files:
        """The session sets this once the body has been read."""
        return Files()

    def take_report(self, report: Report) -> None:
        """The links in its files count for rules and block lists. The model does not see them."""
        self.files.take(report)
        if self.whole is not None:
            self.whole.hosts_in_files = self.files.link_hosts

    def feed(self, piece: bytes) -> None:
        self._body_size += len(piece)
        self._scanner.feed(piece)
        if self.whole is not None:
            self.whole.scanner.feed(piece)

    @property
    def size(self) -> int:
        return len(self.header.block) + self._body_size

    @property
    def parts(self) -> list[Part]:
        """The first of every kind. Read this and `content` only once the whole body has been fed."""
        return self._body.parts

    @cached_property
    def content(self) -> Content:
        return _content_of(self._body)

    @cached_property
    def _scanner(self) -> BodySample:
        return BodySample(self.header)

    @cached_property
    def _body(self) -> Body:
        return self._scanner.finish()
