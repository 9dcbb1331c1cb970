"""Judging stored mail as `enforce` would have, had its first outside client connected to us."""

from collections.abc import Mapping

from accfilter.cascade.model import Model
from accfilter.cascade.overlay import Overlay
from accfilter.config.dns import Dns
from accfilter.config.settings import Learning, Settings
from accfilter.config.values import Mode
from accfilter.engine.client import Client
from accfilter.engine.judge import Judge
from accfilter.engine.transaction import Transaction
from accfilter.mail.stored import StoredMail


def judge_for_stored_mail(
    model: Model,
    settings: Settings,
    personal: Mapping[str, Overlay] | None = None,
    dns: Dns | None = None,
) -> Judge:
    """Every message is judged, the same each time: no modes, no exemptions, no audits."""
    overrides = {
        "mode": Mode.ENFORCE,
        "allow_starter": True,
        "recipient_modes": {},
        "own_networks": (),
        "learning": Learning(),
        "dns": dns or Dns(),
    }
    return Judge(model, settings.model_copy(update=overrides), personal=personal)


def played(judge: Judge, mail: StoredMail, recipient: str | None = None) -> Transaction:
    """Play a message into a transaction, up to the point where `finish` gives the verdict."""
    envelope = mail.envelope
    client = Client(envelope.client_ip, envelope.client_name, has_named_recipient=True)
    transaction = Transaction(judge, "stored", client)
    transaction.connect()
    transaction.mail(envelope.helo, envelope.sender)
    if recipient is not None:
        transaction.recipient_accepted(recipient)
    transaction.headers(mail.header_block)
    transaction.body(mail.body)
    return transaction
