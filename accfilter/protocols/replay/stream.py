"""A client connection whose faults are all PeerError."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from accfilter.addresses import Address
from accfilter.protocols.smtp.client import PeerError


@contextlib.asynccontextmanager
async def connected(
    address: Address,
) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    try:
        reader, writer = await (
            asyncio.open_unix_connection(address.host)
            if address.port is None
            else asyncio.open_connection(address.host, address.port)
        )
    except OSError as error:
        raise PeerError(f"cannot connect to {address}: {error.strerror}") from None
    try:
        yield reader, writer
    except (ConnectionError, RuntimeError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        raise PeerError(f"{address} gave no proper answer") from None
    finally:
        writer.close()
