"""A message as the milter receives it: field by field, then in chunks."""

from accfilter.filter.events import Body, Headers
from accfilter.filter.observer import Incident
from accfilter.filter.responses import reserved
from accfilter.filter.session import FilterSession
from accfilter.message.decoding import with_lf
from accfilter.message.headers import MAX_BLOCK_BYTES
from accfilter.protocols.milter import codec
from accfilter.protocols.service import Service
from accfilter.protocols.spool import BLOCK_BYTES, Spool

_MOST_FORGED = 100_000


class Content:
    def __init__(self, service: Service, session: FilterSession, space: bytes) -> None:
        """`space` is what the MTA has dropped after each field's colon."""
        self._service = service
        self._session = session
        self._settings = session.transaction.engine.settings
        self._colon = b":" + space
        self._lines: list[bytes] | None = []
        self._size = 0
        self._overflow: Spool | None = None
        """The fields beyond those that are read. A copy needs them too."""
        self._is_whole = True
        self._reserved = reserved(
            self._settings, follows_filter=session.transaction.message.arrival.follows_filter
        )
        self._counts: dict[bytes, int] = {}
        self.block = b""
        self.forged: list[tuple[bytes, int]] = []
        """Fields that only we may write, each with its number among those of its name."""
        self.spool: Spool | None = None
        """A copy, if one is wanted and there is room for it."""

    def fields(self, payloads: list[bytes]) -> None:
        lines = codec.header_lines(payloads, self._colon)
        for data in codec.fields_named(self._reserved.names, payloads):
            self._note_if_forged(data)
        if self._size < MAX_BLOCK_BYTES and self._lines is not None:
            self._lines.append(lines)
            self._size += len(lines)
        else:
            self._overflow = self._overflow or self._new_spool()
            self._is_whole &= self._write(self._overflow, _with_crlf(lines) + b"\r\n")

    def _note_if_forged(self, data: bytes) -> None:
        name, _, value = data.partition(b"\0")
        lowered = name.lower()
        number = self._counts[lowered] = self._counts.get(lowered, 0) + 1
        if self._reserved.covers(lowered, value) and len(self.forged) < _MOST_FORGED:
            self.forged.append((lowered, number))

    def _end_header(self, lines: list[bytes]) -> None:
        header, self._lines = with_lf(b"\n".join(lines)), None
        self.block = b"\n" + header[:MAX_BLOCK_BYTES]
        self._session.handle(Headers(self.block))
        if self._is_whole and self._session.wants_copy:
            self.spool = self._new_spool()
            self._copy(_with_crlf(header) + b"\r\n" if header else b"")
            if self._overflow is not None:
                fields = self._overflow.rewound()
                for piece in iter(lambda: fields.read(BLOCK_BYTES), b""):
                    self._copy(piece)
            self._copy(b"\r\n")

    def _new_spool(self) -> Spool:
        return Spool(self._service.spools, self._settings.limits)

    def body(self, chunk: bytes) -> None:
        if self._lines is not None:
            self._end_header(self._lines)
        if chunk:
            self._session.handle(Body(chunk))
            self._copy(chunk)

    def wants_more(self) -> bool:
        return self.spool is not None or self._session.transaction.wants_body

    def _copy(self, data: bytes) -> None:
        if self.spool is not None and not self._write(self.spool, data):
            self.close()

    def _write(self, spool: Spool, data: bytes) -> bool:
        try:
            spool.write(data)
        except OSError as error:
            self._service.incident(Incident.LIMIT_REACHED, f"cannot spool: {error.strerror}")
            return False
        return True

    def close(self) -> None:
        for spool in filter(None, (self.spool, self._overflow)):
            spool.close()
        self.spool = self._overflow = None


def _with_crlf(lines: bytes) -> bytes:
    return with_lf(lines).replace(b"\n", b"\r\n")
