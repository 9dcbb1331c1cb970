"""Who counts as one sender, for remembering senders and for holding them out of a fit."""

import hashlib

from accfilter import networks
from accfilter.features.names import MAX_NAME_LENGTH
from accfilter.mail.domains import registered_domain
from accfilter.mail.envelope import Envelope, domain_of
from accfilter.mail.headers import FieldPicker

PARDON = "pardon"

_LIST_FIELD = FieldPicker(["list-id", "list-post", "mailing-list", "x-mailing-list"]).pattern


def sender_domain(envelope: Envelope) -> str:
    return registered_domain(domain_of(envelope.sender or "")[-MAX_NAME_LENGTH:])


def neighbourhood(envelope: Envelope) -> str:
    return networks.neighbourhood(envelope.client_ip) if envelope.client_ip else ""


def fingerprint(envelope: Envelope) -> int:
    """Identify a sender's domain as sent from one pool of machines, without storing either."""
    name = envelope.client_name
    pool = registered_domain(name[-MAX_NAME_LENGTH:]) if name else neighbourhood(envelope)
    sender = f"{sender_domain(envelope)} {pool}".encode("utf-8", "replace")
    return int.from_bytes(hashlib.blake2b(sender, digest_size=8).digest())


def pardoned_network_key(envelope: Envelope) -> str:
    return f"{PARDON} {neighbourhood(envelope)}"


def pardon_key(envelope: Envelope) -> str:
    return f"{pardoned_network_key(envelope)} {(envelope.sender or '').lower()}"


def is_list_mail(header_block: bytes) -> bool:
    """Whether a discussion list passed it on. Bulk senders' List-Unsubscribe does not count."""
    return _LIST_FIELD.search(header_block) is not None
