"""Going through a message's files, and the files within those.

The search goes level by level and tells each finding at once, so a bomb that ends it does not hide
the program beside it. Pictures come last, and only for as long as there is time.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from accfilter.corpus.stored import bare_message
from accfilter.files import archives, office, pages, pdf, tnef
from accfilter.message.file_kinds import HEAD_BYTES, File, Format
from accfilter.message.file_parts import FileScanner
from accfilter.message.file_report import (
    MAX_DEPTH,
    MAX_FILES,
    MAX_OPENED_FILES,
    MAX_PATH_CHARACTERS,
    MAX_UNPACKED_BYTES,
    WHOLE_MESSAGE,
    Cause,
    RiskyError,
)
from accfilter.message.headers import Header, split_message
from accfilter.message.image_sizes import is_modest
from accfilter.message.tags import names

if TYPE_CHECKING:
    from accfilter.files.links import LinkReader

MANY_FILES = 10
"""An archive with this many is taken for source code or a saved site, whose pages have scripts."""
MAX_IMAGES = 30
PICTURE_SECONDS = 1.0
"""No further page or image is begun once the search has had this much of the processor."""
_MOST_TOLD = {"program": 50, "risky": 50, "link": 200}
_MAX_URL_CHARACTERS = 2000
_PIECE_BYTES = 1 << 20
_SAVED_PAGES = names("mht mhtml")


class _Found(NamedTuple):
    path: str
    file: File
    format: Format
    depth: int


def _printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else "\ufffd" for c in text)


class Search:
    """`tell` is given ("program", path), ("risky", path, cause), ("link", url) and ("at", path).

    Without `links`, it tells ("picture",) of an image that only reading would show to be safe.
    """

    def __init__(self, tell: Callable[..., None], links: "LinkReader | None") -> None:
        self._tell, self._links = tell, links
        self._told: dict[str, set[tuple[str, ...]]] = {event: set() for event in _MOST_TOLD}
        self._containers: deque[_Found] = deque()
        self._pictures: list[_Found] = []
        self._files = self._opened = self._images = self._unpacked_bytes = 0
        self._deadline = time.process_time() + PICTURE_SECONDS

    def run(self, message: bytes) -> None:
        self._containers.append(_Found("", File((), message), Format.MAIL, 0))
        while self._containers:
            with self._blaming(found := self._containers.popleft()):
                self._open(found)
        for found in self._pictures:
            if not self._links:
                if found.format is Format.IMAGE and not is_modest(found.file.data):
                    self._tell("picture")
            elif time.process_time() < self._deadline:
                with self._blaming(found):
                    self._look_at(found, self._links)

    @contextlib.contextmanager
    def _blaming(self, found: _Found) -> Iterator[None]:
        path = found.path or WHOLE_MESSAGE
        self._tell("at", path)
        try:
            yield
        except RiskyError as error:
            self._note("risky", path, error.cause)
        except MemoryError:
            self._note("risky", path, Cause.PAST_LIMITS)
        except Exception:  # noqa: BLE001 - A parser may raise anything on a malformed file.
            self._note("risky", path, Cause.CRASHED)

    def _note(self, event: str, *details: str) -> None:
        told = self._told[event]
        if details not in told and len(told) < _MOST_TOLD[event]:
            told.add(details)
            self._tell(event, *details)

    def _note_links(self, urls: Iterable[str]) -> None:
        for url in urls:
            if url.lower().startswith(("http:", "https:", "ftp:", "www.", "//")):
                self._note("link", _printable(url[:_MAX_URL_CHARACTERS]))

    def _open(self, found: _Found) -> None:
        data = found.file.data
        match found.format:
            case Format.MAIL:
                self._open_mail(found)
            case Format.ARCHIVE:
                self._open_archive(found)
            case Format.COMPRESSED:
                self._add(found, archives.decompressed(found.file))
            case Format.TNEF:
                self._add_all(found, tnef.attachments(data))
            case Format.OLE if office.is_installer(data):
                self._note("program", found.path)
            case Format.OLE:
                self._add_all(found, office.embedded_files(data))
            case Format.PDF:
                self._pictures.append(found)
                self._add_all(found, pdf.attachments(data))
            case Format.PAGE:
                markup = pages.text_of(data)
                if self._links:
                    self._note_links(self._links.in_page(markup))
                if cause := pages.risk_of(markup):
                    raise RiskyError(cause)
            case Format.WEB_SHORTCUT:
                if (urls := pages.web_addresses(pages.text_of(data))) is None:
                    self._note("program", found.path)
                self._note_links(urls or ())

    def _look_at(self, found: _Found, links: "LinkReader") -> None:
        if found.format is Format.IMAGE:
            self._note_links(links.in_image(found.file.data))
            return
        for urls in links.in_pdf(found.file.data):
            self._note_links(urls)
            if time.process_time() > self._deadline:
                break

    def _open_mail(self, mail: _Found) -> None:
        block, body = split_message(bare_message(mail.file.data))
        if mail.depth and self._links:
            self._note_links(self._links.in_mail(block, body))
        scanner = FileScanner(Header(block), keeps_all=True)
        for start in range(0, len(body), _PIECE_BYTES):
            scanner.feed(body[start : start + _PIECE_BYTES])
        del body
        is_saved_page = mail.file.has_extension(_SAVED_PAGES)
        for file in scanner.files():
            if is_saved_page and file.media_type == "text/html":  # A browser opens this one.
                file.names = file.names or ("page.html",)
            self._add(mail, file)
        if not scanner.has_every_part:
            raise RiskyError(Cause.PAST_LIMITS)

    def _open_archive(self, archive: _Found) -> None:
        is_document = archive.file.is_document
        # What these mean depends on the files that lie beside them, so they wait for the rest.
        waiting: list[File] = []
        count = 0
        try:
            for file in archives.members(archive.file):
                count += 1
                if office.MACRO_MEMBER.fullmatch(file.name) and (is_document or "vba" in file.name):
                    self._note("risky", archive.path, Cause.MACROS)
                    self._count(file)
                elif (file.is_program and file.may_be_source_code) or file.formats == [Format.PAGE]:
                    self._count(file)
                    waiting += () if is_document else (file,)
                else:
                    self._add(archive, file)
        finally:
            # A small site or a tool has scripts too, so only an archive of nothing else is refused.
            has_others = count > sum(file.is_program for file in waiting)
            for file in waiting:
                if file.is_program and (has_others or count >= MANY_FILES):
                    self._note("risky", self._path(archive, file), Cause.SCRIPT)
                elif count < MANY_FILES:
                    self._add(archive, file)

    def _add_all(self, parent: _Found, files: Iterable[File]) -> None:
        for file in files:
            self._add(parent, file)

    def _path(self, parent: _Found, file: File) -> str:
        path = f"{parent.path}/{file.label}" if parent.path else file.label
        return _printable(path[-MAX_PATH_CHARACTERS:])

    def _count(self, file: File) -> None:
        self._files += 1
        self._unpacked_bytes += max(len(file.data) - HEAD_BYTES, 0)
        if self._files > MAX_FILES or self._unpacked_bytes > MAX_UNPACKED_BYTES:
            raise RiskyError(Cause.PAST_LIMITS)

    def _add(self, parent: _Found, file: File) -> None:
        path = self._path(parent, file)
        if file.is_program:
            self._note("program", path)
        if file.fault:
            self._note("risky", parent.path if file.fault is Cause.ENCRYPTED else path, file.fault)
        self._count(file)
        for each in file.formats:
            found = _Found(path, file, each, parent.depth + 1)
            if each is Format.IMAGE:
                self._images += 1
                self._pictures += [found] if self._images <= MAX_IMAGES else []
            elif found.depth > MAX_DEPTH or self._opened >= MAX_OPENED_FILES:
                self._note("risky", path, Cause.PAST_LIMITS)
            else:
                self._opened += 1
                self._containers.append(found)
