"""The ways in which a client can be partly unknown.

Losing a fact can raise a score, as when a respectable name was all that spoke for an address in a
bad neighbourhood. So each view has refusal floors of its own, set on ham seen through it.
"""

from accfilter.mail.envelope import Envelope

VIEWS = ("whole client", "no name", "no HELO", "address only", "no client")
WHOLE_CLIENT, NO_NAME, NO_CLIENT = 0, 1, 4


def view_of(envelope: Envelope) -> int:
    if envelope.client_ip is None:
        return NO_CLIENT
    return (envelope.client_name is None) + 2 * (envelope.helo is None)


def seen_through(view: int, envelope: Envelope) -> Envelope:
    if view == NO_CLIENT:
        return Envelope(sender=envelope.sender)
    return envelope._replace(
        client_name=None if view & 1 else envelope.client_name,
        helo=None if view & 2 else envelope.helo,
    )
