"""Messages between the supervisor and a worker, over a socket pair that only they hold."""

import asyncio
import contextlib
import pickle
import socket
from collections.abc import AsyncIterator
from typing import Any, Self

_LENGTH_BYTES = 4


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.writelines([len(data).to_bytes(_LENGTH_BYTES), data])

    async def __aiter__(self) -> AsyncIterator[Any]:
        """Yield messages until the other end is gone."""
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
                yield pickle.loads(await self._reader.readexactly(length))

    async def close(self) -> None:
        self._writer.close()
        with contextlib.suppress(ConnectionError):
            await self._writer.wait_closed()
