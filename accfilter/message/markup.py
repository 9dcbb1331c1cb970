"""What a browser makes of HTML mail: the text that it shows, and the URLs that it offers or loads.

A page is split into tokens once. Most pages hide nothing, and their tags are simply left out. In a
page that may hide something, the elements are followed. Compiled.
"""

import re
from typing import NamedTuple, cast

import cython
from cython.cimports.cpython.unicode import PyUnicode_FindChar

from accfilter.message.abridging import abridged
from accfilter.message.elements import OpenElements
from accfilter.message.gateways import unwrapped, with_links_unwrapped
from accfilter.message.references import joined, literal, unescape_value, value_of
from accfilter.message.styles import StyleSheet, may_hide, urls_in
from accfilter.message.tags import FOREIGN, UNSEEN_BY_DEFAULT, UNSEEN_RAW_TEXT, URL_NAMES
from accfilter.message.tokens import Tag, Tokens

# A message's pages share these, so that more parts do not buy a sender more of our time.
MAX_CHARACTERS = 64 * 1024
MAX_STEPS = 4000
MAX_PAGE_URLS = 1000
_MAX_SHEETS = 100
_TAIL_CHARACTERS = 16 * 1024
_MAX_ANCHOR_CHARACTERS = 1000
_MAX_ANCHOR_STEPS = 24
_SPARE_TRIES = 120

_NEEDS_ELEMENTS = FOREIGN | UNSEEN_BY_DEFAULT
_HIDDEN = re.compile(rb"""hidden(?<=[\s/"']hidden)(?<!=["']hidden)(?=[\s/>=])""")
_REFRESH = re.compile(r"""\s*+[\d.]++\s*+[;,]\s*+(?i:url\s*+=\s*+)?["']?(.*)""", re.DOTALL)
_ANY_TAG = re.compile(r"<[A-Za-z/!?][^>]*+>?")
_REST_OF_TAG = re.compile(r"[^<>]{0,200}+>")
_UNOPENED_END = re.compile(r"<(?:!--|(?i:style|script))|(-)-!?>|<(/)(?i:style|script)>")


class Page(NamedTuple):
    text: str
    urls: list[str]
    hidden_characters: int
    markup: str
    """What was read, which is less than all of a long page."""


def read_page(markup: str, pages: int = 1) -> Page:
    """`pages` is how many share the limits. Past those, the end of the page is still read."""
    room, steps = MAX_CHARACTERS // pages, MAX_STEPS // pages
    tags: dict[str, Tag] = {}
    if len(markup) <= room:
        return _read(markup, steps, tags)
    start, position = abridged(markup, room, tags)
    page = _read(start, steps, tags)
    tail = markup[position:]
    if len(tail) > (length := _TAIL_CHARACTERS // pages):
        tail = from_known_point(tail[-length:])
    return _followed_by(page, tail)._replace(markup=start + tail)


def read_whole_page(markup: str, pages: int = 1) -> Page:
    """Read a page of any length, for a rule that must not miss a passage of it."""
    return _read(markup, MAX_STEPS // pages, {})


def from_known_point(tail: str) -> str:
    """Return the end of a long page, less the rest of a comment, style or tag that began before."""
    found = _UNOPENED_END.search(tail)
    found = found if found and found.lastindex else _REST_OF_TAG.match(tail)
    return tail[found.end() :] if found else tail


def _followed_by(page: Page, rest: str) -> Page:
    """Add markup that is past a limit. Nothing in it is taken to be hidden."""
    if not rest:
        return page
    more = _read(rest, 0, {})
    return page._replace(text=f"{page.text} {more.text}", urls=page.urls + more.urls)


def _read(markup: str, steps: int, tags: dict[str, Tag]) -> Page:
    source = Tokens(markup, tags)
    tokens = list(source)
    styles = [(tag, text) for tag, text in source.raw_texts if tag.name == "style"]
    sheets = [_as_applied(text, tag) for tag, text in styles[:_MAX_SHEETS]]
    # The model goes by the first few hosts, and a frame's or a script's come after all others.
    unusual = [tag for tag in source.distinct if tag.is_unusual]
    notable = [tag for tag in source.distinct if not (tag.is_dull or tag.is_unusual)] + unusual
    css = _css(notable, sheets)
    if steps and (
        may_hide(css)
        or not _NEEDS_ELEMENTS.isdisjoint([tag.name for tag in unusual])
        or _HIDDEN.search(markup.encode().lower())
    ):
        elements = OpenElements(StyleSheet(sheets, steps // 3))
        rest = _rest(markup, elements.read(iter(tokens), source, steps), elements)
        displayed = elements.displayed
        urls = _urls(displayed, _css(displayed, sheets) if "//" in css else "")
        # Nobody can follow a link that is not displayed, but an image there is loaded all the same.
        urls += filter(None, [tag.value("src") for tag in elements.undisplayed])
        page = Page(joined(elements.pieces), urls, elements.hidden_characters, markup)
        return _followed_by(page, rest)
    return Page(_all_text(tokens), _urls(notable, css), 0, markup)


def _rest(markup: str, position: int, elements: OpenElements) -> str:
    """Return what there were no steps left for, from the end of any block that is not displayed."""
    if position < len(markup) and (name := elements.undisplayed_block()):
        position = max(position, markup.find(f"</{name}>", position))
    return markup[position:]


def _all_text(tokens: list[str | Tag]) -> str:
    """A line's break leaves one space, which stands for the dull tags and spaces after it too."""
    pieces: list[str] = []
    after_break: cython.Py_ssize_t = 0  # How many pieces there were then. 0 once anything follows.
    holder: str = ""
    for token in tokens:
        if not isinstance(token, str):
            if after_break and token.is_dull:
                del pieces[after_break:]
            elif token.breaks_line:
                pieces.append(" ")
                after_break = len(pieces)
            else:
                after_break, holder = 0, token.name if token.opens_raw_text else ""
        elif holder:
            if holder not in UNSEEN_RAW_TEXT:
                pieces.append(" " + literal(holder, token))
            holder = ""
        else:
            pieces.append(token)
            if after_break and not _is_blank(token):
                after_break = 0
    return joined(pieces)


@cython.cfunc
def _is_blank(text: str) -> cython.bint:
    index: cython.Py_ssize_t = 0
    while index < len(text) and text[index] in "\t\n\f\r ":
        index += 1
    return index == len(text)


def _as_applied(sheet: str, tag: Tag) -> str:
    """Return a style sheet under the condition that its tag sets."""
    if tag.value("type").lower() not in ("", "text/css"):
        return ""
    return f"@media {media}{{{sheet}}}" if (media := tag.value("media")) else sheet


def _css(tags: list[Tag], sheets: list[str]) -> str:
    inline = [
        written for tag in tags for name, written in tag.attributes if name == "style" and written
    ]
    return ";".join([unescape_value(";".join(inline)), *sheets]).lower()


def _urls(tags: list[Tag], css: str) -> list[str]:
    urls: list[str] = []
    lists: list[str] = []
    contents: list[str] = []
    name: str
    for tag in tags:
        for name, written in tag.attributes:
            if not written:
                continue
            if name in URL_NAMES and len(urls) < MAX_PAGE_URLS:
                urls.append(unwrapped(value_of(written)))
            elif name in ("srcset", "content"):
                (lists if name == "srcset" else contents).append(written)
    for written in lists[:MAX_PAGE_URLS]:
        urls += value_of(written).split(",", 8)
    for written in contents[:MAX_PAGE_URLS]:
        if refresh := _REFRESH.match(value_of(written)):
            urls.append(refresh[1])
    return urls + urls_in(css) if "//" in css else urls


@cython.cfunc
def _next_tag(markup: str, start: cython.Py_ssize_t, name: str) -> cython.Py_ssize_t:
    """Return the place of the next start tag of that name, even within a comment, or else -1."""
    while (start := _next_opening(markup, start)) >= 0 and not _is_name(markup, start + 1, name):
        start += 1
    return start


@cython.cfunc
@cython.inline
def _next_opening(markup: str, start: cython.Py_ssize_t) -> cython.Py_ssize_t:
    found: cython.Py_ssize_t = PyUnicode_FindChar(markup, "<", start, len(markup), 1)
    return found


@cython.cfunc
def _is_name(markup: str, start: cython.Py_ssize_t, name: str) -> cython.bint:
    end: cython.Py_ssize_t = start + len(name)
    if end > len(markup) or (end < len(markup) and markup[end] not in "\t\n\f\r />"):
        return False
    index: cython.Py_ssize_t = start
    while index < end and ord(markup[index]) | 32 == ord(name[index - start]):
        index += 1
    return index == end


def anchors(page: Page, limit: int) -> list[tuple[str, str]]:
    """Return the URL and the text of the first links."""
    found: list[tuple[str, str]] = []
    offered = set(page.urls)
    markup: str = page.markup
    tags: dict[str, Tag] = {}
    source = Tokens(markup, tags)
    start: cython.Py_ssize_t = 0
    tries: cython.Py_ssize_t = 4 * limit + _SPARE_TRIES
    while tries > 0 and len(found) < limit and (start := _next_tag(markup, start, "a")) >= 0:
        tag = cast(Tag, next(source.starting_at(start)))
        start += len(tag.source)
        if len(tag.source) <= len("<a>"):
            continue
        tries -= 1
        end: cython.Py_ssize_t = _anchor_end(markup, start)
        hrefs = [written for name, written in tag.attributes if name == "href" and written]
        # A link in a comment, a script or an element that is not displayed is not among the URLs.
        if hrefs and (url := unwrapped(value_of(hrefs[0]))) in offered:
            text = _anchor_text(markup[start:end][:_MAX_ANCHOR_CHARACTERS], page, tags)
            found.append((url.strip(), with_links_unwrapped(" ".join(text.split()))))
        start = end
    return found


@cython.cfunc
def _anchor_end(markup: str, start: cython.Py_ssize_t) -> cython.Py_ssize_t:
    """One link ends the one before it. Of what it holds, only the first 40 tags are read."""
    end: cython.Py_ssize_t = start - 1
    for _ in range(41):
        end = _next_opening(markup, end + 1)
        if end < 0 or _is_name(markup, end + 1 + markup.startswith("</", end), "a"):
            break
    return end if end >= 0 else len(markup)


def _anchor_text(markup: str, page: Page, tags: dict[str, Tag]) -> str:
    if "<" not in markup:
        return joined([markup])
    if not page.hidden_characters:
        return joined([_ANY_TAG.sub("", markup)])
    source, elements = Tokens(markup, tags), OpenElements(StyleSheet([], 0))
    rest = _rest(markup, elements.read(source, source, _MAX_ANCHOR_STEPS), elements)
    text = joined(elements.pieces)
    return f"{text} {_all_text(list(Tokens(rest, tags)))}" if rest else text


def count_images(page: Page) -> int:
    """A quick count, which includes those in comments and hidden elements."""
    markup: str = page.markup
    count: cython.Py_ssize_t = 0
    start: cython.Py_ssize_t = -1
    while (start := _next_tag(markup, start + 1, "img")) >= 0:
        count += 1
    return count
