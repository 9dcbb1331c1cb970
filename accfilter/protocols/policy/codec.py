"""Policy requests and replies: lines of `name=value`, then an empty line. No I/O."""

import re
from collections.abc import Iterator, Mapping

from accfilter.protocols.shell import ProtocolError

MAX_REQUEST_BYTES = 64 * 1024

_END = re.compile(rb"\n\r?\n")


class Decoder:
    def __init__(self) -> None:
        self._buffer = bytearray()
        self._searched = 0

    def requests(self, data: bytes) -> Iterator[dict[str, str]]:
        """Yield each whole request. Those that the caller does not take stay for the next call."""
        self._buffer += data
        while end := _END.search(self._buffer, self._searched, MAX_REQUEST_BYTES):
            lines = self._buffer[: end.start()].decode("utf-8", "replace").split("\n")
            del self._buffer[: end.end()]
            self._searched = 0
            pairs = (line.removesuffix("\r").partition("=") for line in lines)
            yield {name: value for name, equals, value in pairs if equals}
        if len(self._buffer) >= MAX_REQUEST_BYTES:
            raise ProtocolError(f"a policy request of over {MAX_REQUEST_BYTES} bytes")
        self._searched = max(len(self._buffer) - 2, 0)


def encode(attributes: Mapping[str, str]) -> bytes:
    lines = (
        f"{name}={value}".replace("\n", " ").replace("\r", " ")
        for name, value in attributes.items()
    )
    return ("\n".join(lines) + "\n\n").encode("utf-8", "replace")
