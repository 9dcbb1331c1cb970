"""Judging stored mail as `enforce` would have, had its first outside client connected to us."""

from accfilter.cascade.model import Model
from accfilter.config.settings import Settings
from accfilter.config.values import Mode
from accfilter.engine.judge import Judge
from accfilter.engine.transaction import Client, Transaction
from accfilter.mail.stored import StoredMail


def judge_for_stored_mail(model: Model, settings: Settings) -> Judge:
    """Every message is judged, so modes and the exemption of our own networks do not apply."""
    overrides = {"mode": Mode.ENFORCE, "recipient_modes": {}, "own_networks": ()}
    return Judge(model, settings.model_copy(update={**overrides, "allow_starter": True}))


def played(judge: Judge, mail: StoredMail) -> Transaction:
    """Play a message into a transaction, up to the point where `finish` gives the verdict."""
    envelope = mail.envelope
    transaction = Transaction(judge, "stored", Client(envelope.client_ip, envelope.client_name))
    transaction.connect()
    transaction.mail(envelope.helo, envelope.sender)
    transaction.headers(mail.header_block)
    transaction.body(mail.body)
    return transaction
