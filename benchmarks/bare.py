"""Servers that do nothing, to compare with: `python -m benchmarks.bare KIND PORT`."""

import asyncio
import sys

import uvloop
from aiosmtpd.smtp import SMTP


class Refusing(asyncio.Protocol):
    def connection_made(self, transport):
        transport.write(b"554 5.7.1 Refused\r\n")
        transport.close()


class Discarding:
    async def handle_DATA(self, server, session, envelope):
        return "250 OK"


def protocol_for(kind):
    if kind == "milter":
        from benchmarks.bare_milter import Answering  # noqa: PLC0415 - Only this kind may load it.

        return Answering
    return (lambda: SMTP(Discarding(), hostname="bare")) if kind == "aiosmtpd" else Refusing


async def serve(factory, port):
    server = await asyncio.get_running_loop().create_server(
        factory, "127.0.0.1", port, backlog=4096
    )
    await server.serve_forever()


if __name__ == "__main__":
    run = uvloop.run if sys.argv[1] in ("uvloop", "milter") else asyncio.run
    run(serve(protocol_for(sys.argv[1]), int(sys.argv[2])))
