"""What the listeners of one process share: the current judge, and the count of their work."""

import socket
import ssl
from collections import Counter
from typing import TYPE_CHECKING, Protocol

from accfilter.config.settings import Settings
from accfilter.engine.events import Incident
from accfilter.engine.judge import Judge
from accfilter.engine.transaction import Transaction
from accfilter.errors import ConfigError
from accfilter.evidence.signals import Question
from accfilter.networks import NetworkSet
from accfilter.protocols.spool import Spool, SpoolAccount
from accfilter.store.contract import Item, Shelf
from accfilter.verdict import Action, Verdict

if TYPE_CHECKING:
    from accfilter.evidence.investigator import Investigator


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
    def __init__(self, judge: Judge) -> None:
        self.connections: set[Connection] = set()
        self.per_client: Counter[str] = Counter()
        self.spools = SpoolAccount()
        self.in_flight = 0
        """Messages that wait for our verdict."""
        self.at_next_hop = 0
        self.is_draining = False
        self.investigator: Investigator | None = None
        self.adopt(judge)

    def adopt(self, judge: Judge) -> None:
        settings = judge.settings
        self.tls_context = tls_context(settings)
        self.judge = judge
        self.hostname = settings.hostname or socket.gethostname()
        self.xforward_peers = NetworkSet(settings.xforward_peers)
        self.xclient_peers = NetworkSet(settings.xclient_peers)
        self.proxy_protocol_peers = NetworkSet(settings.proxy_protocol_peers)

    def incident(self, kind: Incident, detail: str) -> None:
        self.judge.around.observer.incident(kind, detail)

    async def look_up(
        self, transaction: Transaction, question: Question, spool: Spool | None = None
    ) -> None:
        """Waiting counts as backlog, so a resolver that falls behind gets fewer questions."""
        if self.investigator is None:  # A reload has just switched look-ups off.
            return
        if question.is_signed and spool and spool.size <= transaction.judge.settings.dns.dkim_size:
            question = question._replace(message=spool.rewound().read())
        self.in_flight += 1
        try:
            transaction.informed(await self.investigator.investigate(question))
        finally:
            self.in_flight -= 1

    def keep_if_wanted(
        self, transaction: Transaction, verdict: Verdict, spool: Spool | None
    ) -> None:
        storage = transaction.judge.settings.store
        is_quarantined = verdict.action is Action.REJECT and storage.quarantine_days > 0
        shelves = [Shelf.QUARANTINE] * is_quarantined + [Shelf.SAMPLES] * verdict.is_audited
        if not shelves or spool is None or spool.size > storage.message_size:
            return
        facts = {
            **verdict.as_record(),
            "recipients": list(transaction.recipients.accepted),
            "client_name": transaction.client_name,
        }
        message = spool.rewound().read()
        for shelf in shelves:
            item = Item(shelf, verdict.id, verdict.time, len(message), facts)
            self.judge.around.observer.kept(item, message)

    def has_room(self) -> bool:
        if len(self.connections) < self.judge.settings.limits.connections:
            return True
        self.incident(Incident.LIMIT_REACHED, "limits.connections reached; turning clients away")
        return False
