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


async def serve(kind, port):
    factory = (lambda: SMTP(Discarding(), hostname="bare")) if kind == "aiosmtpd" else Refusing
    server = await asyncio.get_running_loop().create_server(
        factory, "127.0.0.1", port, backlog=4096
    )
    await server.serve_forever()


if __name__ == "__main__":
    (uvloop.run if sys.argv[1] == "uvloop" else asyncio.run)(serve(sys.argv[1], int(sys.argv[2])))
