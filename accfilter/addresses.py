"""Where a listener or a next hop is: a TCP host and port, or a unix socket."""

from typing import TYPE_CHECKING, NamedTuple, Self

from accfilter import networks

if TYPE_CHECKING:
    import asyncio


class Address(NamedTuple):
    host: str
    """A host, or a socket's path when there is no port."""
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `HOST:PORT`, `PORT` (on loopback), `[IPv6]:PORT`, `unix:PATH`, or Postfix's `inet:`."""
        text = text.strip()
        if text.startswith(("unix:", "/")) and text != "unix:":
            return cls(text.removeprefix("unix:"))
        host, _, port = text.removeprefix("inet:").rpartition(":")
        is_bare_ipv6 = ":" in host and not host.startswith("[")
        if not (port.isascii() and port.isdigit()) or int(port) > 65535 or is_bare_ipv6:
            raise ValueError(f"{text!r} is not HOST:PORT, [IPv6]:PORT or unix:PATH")
        return cls(host.strip("[]") or "127.0.0.1", int(port))

    def __str__(self) -> str:
        if self.port is None:
            return f"unix:{self.host}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def socket_end(transport: "asyncio.BaseTransport", end: str) -> tuple[str, int]:
    """Return one end's address and port. A unix socket counts as loopback."""
    name = transport.get_extra_info(end)
    if not isinstance(name, tuple):
        return "127.0.0.1", 0
    return (networks.canonical(name[0]) or name[0]) if ":" in name[0] else name[0], name[1]
