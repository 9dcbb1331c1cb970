"""What the listeners of one process share: the current engine, and the count of their work."""

import asyncio
import errno
import os
import resource
import socket
import ssl
from collections import Counter
from typing import TYPE_CHECKING, Protocol

from accfilter.common.errors import ConfigError
from accfilter.common.networks import NetworkSet
from accfilter.config.settings import Settings
from accfilter.evidence.signals import LookupResults
from accfilter.files.client import Opener
from accfilter.filter import fetching, file_fetches, signing
from accfilter.filter.engine import Engine
from accfilter.filter.events import Body, End, Event, Headers, Kept, Route
from accfilter.filter.observer import Incident
from accfilter.filter.responses import Response
from accfilter.filter.session import FilterSession
from accfilter.protocols.scheduler import Scheduler
from accfilter.protocols.spool import BLOCK_BYTES, Spool, SpoolAccount, message_start
from accfilter.state.store.quarantine_spool import QuarantineSpool

if TYPE_CHECKING:
    from accfilter.evidence.checker import DnsChecker

_SPARE_DESCRIPTORS = 16


class Connection(Protocol):
    def close_when_idle(self) -> None:
        """Close now if no message is under way, or else as soon as it is finished."""

    def abort(self) -> None:
        """Close now."""

    def check_time(self, now: float) -> None:
        """Close if a time limit has passed. Called now and then, which is cheaper than timers."""


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_certificate is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(settings.tls_certificate, settings.tls_key, password="")
    except OSError as error:
        raise ConfigError(
            f"cannot use tls_certificate {settings.tls_certificate} with tls_key "
            f"{settings.tls_key}: {error.strerror}; both must be readable PEM, with no passphrase"
        ) from None
    return context


class Service:
    def __init__(self, engine: Engine) -> None:
        self.connections: set[Connection] = set()
        self.per_client: Counter[str] = Counter()
        self.spools = SpoolAccount()
        self.scheduler = Scheduler()
        self._quarantine = QuarantineSpool(engine.settings.state_dir)
        self.in_flight = 0
        """Messages that wait for DNS, the opener or clamd."""
        self.at_next_hop = 0
        self.is_draining = False
        self._descriptor_limit = 0
        self.dns_checker: DnsChecker | None = None
        self.opener = Opener()
        self.adopt(engine)

    def adopt(self, engine: Engine) -> None:
        settings = engine.settings
        self.tls_context = tls_context(settings)
        self.engine = engine
        self._most_held = settings.load.most_held / settings.workers
        engine.runtime.has_room_for = self._has_room_for
        self.hostname = settings.hostname or socket.gethostname()
        self.xforward_peers = NetworkSet(settings.xforward_peers)
        self.xclient_peers = NetworkSet(settings.xclient_peers)
        self.proxy_protocol_peers = NetworkSet(settings.proxy_protocol_peers)

    def close(self) -> None:
        self.opener.close()
        self._quarantine.close()

    def _has_room_for(self, subnet: str) -> bool:
        is_overloaded = self.engine.runtime.load_state.is_overloaded
        return self.scheduler.has_room_for(subnet, self._most_held, is_overloaded)

    def incident(self, kind: Incident, detail: str) -> None:
        self.engine.runtime.observer.incident(kind, detail)

    def new_session(self, route: Route) -> FilterSession:
        return FilterSession(route, lambda: self.engine)

    async def respond(self, session: FilterSession, event: Event) -> Response | None:
        """Pass an event on, and wait for whatever the response depends on."""
        response = session.handle(event)
        return await self.wait_for(session) if session.is_waiting else response

    async def decide(
        self,
        session: FilterSession,
        spool: Spool,
        queue_id: str | None = None,
        headers: Headers | None = None,
    ) -> Response:
        """Show a session a spooled message, with `headers` in place of its own if they are given."""
        file, transaction = spool.rewound(), session.transaction

        def read_start() -> bool:
            block, piece = message_start(file)
            session.handle(headers or Headers(block))
            return read(piece)

        def read(piece: bytes) -> bool:
            session.handle(Body(piece))
            return transaction.wants_body and file.tell() < spool.size

        # A large message is read a block at a turn, so that it does not hold up the others.
        has_more = await self.scheduler.run(transaction, read_start)
        while has_more:
            has_more = await self.scheduler.run(transaction, lambda: read(file.read(BLOCK_BYTES)))
        response = await self.respond(session, End(queue_id, file))
        assert response is not None
        return response

    async def wait_for(self, session: FilterSession) -> Response | None:
        """Do what a session waits for, and return its response."""
        response = None
        while session.look_up is not None:
            # Waiting counts as backlog, so a resolver that falls behind gets fewer look-ups.
            self.in_flight += 1
            try:
                found = await self._fetched(session.look_up, session.transaction.engine)
            finally:
                self.in_flight -= 1
            response = session.handle(found)
        if session.to_keep:
            response = await self._keep(session)
        if session.to_sign:
            message, runtime = session.transaction.message, session.transaction.engine.runtime
            response = session.handle(await signing.answer(session.to_sign, message, runtime))
        return response

    async def _keep(self, session: FilterSession) -> Response | None:
        assert session.to_keep is not None
        record, copy = session.to_keep
        most_bytes = session.transaction.engine.settings.store.quarantine_size
        try:
            if copy is None:
                raise OSError(errno.ENOSPC, "there was no room to spool it")
            await asyncio.wrap_future(self._quarantine.keep(record, copy, most_bytes))
        except Exception as error:  # noqa: BLE001 - With no answer, Postfix would deliver it.
            cause = f"a message was deferred, since its copy could not be kept: {error}"
            self.incident(Incident.STORE_FAILED, cause)
            return session.handle(Kept(is_safe=False))
        return session.handle(Kept(is_safe=True))

    async def _fetched(self, request: fetching.Request, engine: Engine) -> fetching.Answer:
        if isinstance(request, file_fetches.FileRequest):
            return await file_fetches.answer(request, self.opener, engine.runtime)
        if self.dns_checker is None:  # A reload may just have switched look-ups off.
            return LookupResults({})
        return await self.dns_checker.look_up(request)

    def has_room(self) -> bool:
        count, self.scheduler.has_new_client = len(self.connections), True
        if count >= self.engine.settings.limits.connections:
            self.incident(
                Incident.LIMIT_REACHED, "limits.connections reached; turning clients away"
            )
            return False
        # A connection holds at most three descriptors: its own, the next hop's and a spool file.
        return 3 * count + 4 * _SPARE_DESCRIPTORS < self._descriptor_limit or self.has_descriptors()

    def has_descriptors(self) -> bool:
        """Say whether some are left for health checks and the store, and warn if not.

        At the limit itself, the event loop resets every new connection and tells nobody.
        """
        limit = self._descriptor_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        try:
            os.close(lowest_free := os.open(os.devnull, os.O_RDONLY))
        except OSError:
            lowest_free = limit
        if lowest_free < limit - _SPARE_DESCRIPTORS:
            return True
        self.incident(
            Incident.DESCRIPTOR_LIMIT,
            f"nearly all of the {limit} file descriptors allowed are open; turning clients away. "
            "Raise the limit (LimitNOFILE, ulimit -n) or lower limits.connections",
        )
        return False
