"""A worker's own process. Its arguments are descriptors: its channel, then `listener=number`."""

import asyncio
import signal
import socket
import sys

from accfilter.daemon import runtime
from accfilter.daemon.channel import Channel
from accfilter.daemon.messages import Drain, Edition
from accfilter.daemon.worker import Worker


async def _work(channel_descriptor: str, *listeners: str) -> None:
    channel = await Channel.open(socket.socket(fileno=int(channel_descriptor)))
    named = (listener.split("=") for listener in listeners)
    sockets = {name: socket.socket(fileno=int(descriptor)) for name, descriptor in named}
    orders = aiter(channel)
    edition = await anext(orders, None)
    if not isinstance(edition, Edition):
        return
    worker = Worker(edition, sockets, channel.send)

    async def follow_orders() -> None:
        try:
            async for order in orders:
                worker.obey(order)
        finally:  # Without a supervisor nothing would be recorded, and a new one needs the ports.
            worker.obey(Drain())

    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, worker.obey, Drain())
    following = asyncio.create_task(follow_orders())
    await worker.run()
    following.cancel()
    await channel.close()


if __name__ == "__main__":
    # A terminal sends these to the whole group. They are the supervisor's to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    runtime.run(_work(*sys.argv[1:]))
