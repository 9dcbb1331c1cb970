"""What the store gets of a message: a quarantined copy's record, an audit sample, or an extract."""

import io
from typing import IO, Any

from accfilter.common.verdict import KeptMessage, Reason, ScoredVerdict
from accfilter.corpus.extracts import MOST_BYTES_READ
from accfilter.filter.transaction import Transaction


def record_for(transaction: Transaction, scored: ScoredVerdict) -> dict[str, Any]:
    """Add what a release needs. A trap is sent nothing, unless the copy was kept for it."""
    is_for_traps = scored.verdict.reason is Reason.TRAP
    recipients = scored.verdict.recipients if is_for_traps else transaction.recipients
    return scored.as_record() | {
        "recipients": list(recipients),
        "client_name": transaction.message.client_name,
    }


def keep_sample(transaction: Transaction, scored: ScoredVerdict, copy: IO[bytes]) -> None:
    engine = transaction.engine
    if copy.seek(0, io.SEEK_END) <= engine.settings.store.message_size:
        copy.seek(0)
        engine.runtime.observer.kept(KeptMessage(record_for(transaction, scored), copy.read()))


def offer_start(transaction: Transaction, scored: ScoredVerdict, body_start: bytes) -> None:
    """Somebody may yet label the message by its id. Under load, mail comes first."""
    engine = transaction.engine
    if engine.settings.store.extract_days and transaction.load.budget >= 1:
        start = b"%b\n\n%b" % (transaction.message.header.block[1:], body_start[:MOST_BYTES_READ])
        engine.runtime.observer.delivered(KeptMessage(record_for(transaction, scored), start))
