"""What is known at CONNECT: the client's address and its verified name."""

from accfilter import networks
from accfilter.features.hashing import Features
from accfilter.features.names import MAX_NAME_LENGTH, host_tokens
from accfilter.mail.envelope import Envelope


def extract(envelope: Envelope) -> Features:
    packed = networks.pack(envelope.client_ip) if envelope.client_ip else None
    if packed is None:
        return Features([])
    if len(packed) == 4:
        a, b, c, d = packed
        prefixes = [f"{a}/8", f"{a}.{b}/16", f"{a}.{b}.{c}/24", f"{a}.{b}.{c}.{d}/32"]
    else:
        prefixes = [f"{packed[:size].hex(':', 2)}::/{8 * size}" for size in (2, 4, 6, 8)]
    if envelope.client_name is None:
        # An address must say more when it speaks alone, so it then has weights of its own.
        return Features(
            ["client name unknown", *[f"client address alone in {own}" for own in prefixes]]
        )
    tokens = [f"client in {prefix}" for prefix in prefixes]
    if envelope.client_name:
        tokens += host_tokens("client name", envelope.client_name[-MAX_NAME_LENGTH:])
    else:
        tokens.append("client has no verified name")
    return Features(tokens)
