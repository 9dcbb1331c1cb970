"""Holding a message until it is scored: in memory while that is cheap, on disk beyond."""

import errno
import io
import tempfile
from dataclasses import dataclass
from typing import IO

from accfilter.config.settings import Limits
from accfilter.corpus.stored import bare_message
from accfilter.message.headers import MAX_BLOCK_BYTES, split_message

BLOCK_BYTES = 64 * 1024
_MOST_IN_MEMORY = 512 * 1024


@dataclass
class SpoolAccount:
    in_memory: int = 0
    on_disk: int = 0


class Spool:
    def __init__(self, account: SpoolAccount, limits: Limits) -> None:
        self._account = account
        self._limits = limits
        self._file: IO[bytes] = io.BytesIO()
        self._is_on_disk = False
        self.size = 0

    def write(self, data: bytes) -> None:
        """Append, or raise OSError if there is no room."""
        account = self._account
        if not self._is_on_disk and (
            self.size + len(data) > _MOST_IN_MEMORY
            or account.in_memory + len(data) > self._limits.buffered_bytes
        ):
            held = self.rewound().read()
            self.close()
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 - It lives until `close`.
            self._is_on_disk = True
            data = held + data
        if self._is_on_disk and account.on_disk + len(data) > self._limits.spooled_bytes:
            raise OSError(errno.ENOSPC, "limits.spooled_bytes reached")
        self._charge(len(data))
        self._file.write(data)
        if self._is_on_disk:
            self._file.flush()

    def rewound(self) -> IO[bytes]:
        self._file.seek(0)
        return self._file

    def close(self) -> None:
        self._charge(-self.size)
        try:
            self._file.close()
        except OSError:  # Closing flushes, and the disk may be full. The content is not wanted.
            return

    def _charge(self, size: int) -> None:
        self.size += size
        if self._is_on_disk:
            self._account.on_disk += size
        else:
            self._account.in_memory += size


def message_start(file: IO[bytes]) -> tuple[bytes, bytes]:
    """Read a message's header block, and the first piece of its body."""
    start = file.read(2 * MAX_BLOCK_BYTES)
    if start.endswith(b"\r"):
        start += file.read(1)
    return split_message(bare_message(start))
