"""Playing stored mail at a listener, with its original client and envelope."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable

from accfilter.mail.stored import StoredMail
from accfilter.protocols.replay import milter, policy, smtp
from accfilter.protocols.replay.answer import Answer, Target
from accfilter.protocols.shell import ProtocolError
from accfilter.protocols.smtp.client import PeerError

_PLAYERS = {"smtp": smtp.play, "milter": milter.play, "policy": policy.play}


async def play(target: Target, mail: StoredMail) -> Answer:
    try:
        async with asyncio.timeout(target.timeout):
            return await _PLAYERS[target.protocol](target, mail)
    except TimeoutError:
        return Answer("error", "", f"no answer from {target.address} within {target.timeout:g} s")
    except (PeerError, ProtocolError) as error:
        return Answer("error", "", str(error))


async def play_all(
    target: Target, mails: Iterable[StoredMail], connections: int
) -> AsyncIterator[Answer]:
    """Yield the answers in the order of the mail."""
    under_way: deque[asyncio.Task[Answer]] = deque()
    try:
        for mail in mails:
            under_way.append(asyncio.create_task(play(target, mail)))
            if len(under_way) >= connections:
                yield await under_way.popleft()
        while under_way:
            yield await under_way.popleft()
    finally:
        for task in under_way:
            task.cancel()
