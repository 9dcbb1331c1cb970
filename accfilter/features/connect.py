"""What is known at CONNECT: the client's address and its verified name."""

from accfilter import networks
from accfilter.features.hashing import Features
from accfilter.features.names import MAX_NAME_LENGTH, host_tokens
from accfilter.mail.envelope import Envelope

_PREFIX_BYTES = {4: (1, 2, 3, 4), 16: (2, 4, 6, 8)}


def extract(envelope: Envelope) -> Features:
    packed = networks.pack(envelope.client_ip) if envelope.client_ip else None
    if packed is None:
        return Features([])
    tokens = [f"client in {_prefix(packed, size)}" for size in _PREFIX_BYTES[len(packed)]]
    if envelope.client_name:
        tokens += host_tokens("client name", envelope.client_name[-MAX_NAME_LENGTH:])
    elif envelope.client_name is not None:
        tokens.append("client has no verified name")
    return Features(tokens)


def _prefix(packed: bytes, size: int) -> str:
    if len(packed) == 4:
        return f"{'.'.join(map(str, packed[:size]))}/{8 * size}"
    return f"{packed[:size].hex(':', 2)}::/{8 * size}"
