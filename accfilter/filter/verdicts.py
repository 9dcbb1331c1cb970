"""Writing a decision up as a verdict, for the header, the log and the history."""

from collections.abc import Iterable
from itertools import islice

from accfilter.checks.findings import UNSCANNED, Decision, Points, Score
from accfilter.common.verdict import (
    NO_STAGE,
    THREATS,
    UNMARKED,
    UNSCORED,
    Action,
    Reason,
    ScoredVerdict,
    Verdict,
)
from accfilter.config.values import Mode
from accfilter.filter.points import of_score
from accfilter.filter.transaction import Transaction
from accfilter.message.envelope import MAX_FACT_LENGTH
from accfilter.message.message import BODY, CONNECT, HEADERS, MAIL

MOST_RECORDED_RECIPIENTS = 100
_NOT_JUDGED = UNMARKED | UNSCORED


def score_of(transaction: Transaction, decision: Decision) -> Score | None:
    if decision.score or decision.reason in _NOT_JUDGED or transaction.message.ours:
        return decision.score
    points = [finding for finding in decision.findings if isinstance(finding, Points)]
    return transaction.scoring.so_far(points)


def write_up(
    transaction: Transaction,
    decision: Decision,
    action: Action,
    mode: Mode,
    recipients: Iterable[str] = (),
    queue_id: str | None = None,
) -> ScoredVerdict:
    engine, message, scoring = transaction.engine, transaction.message, transaction.scoring
    address, _, helo, sender = message.envelope
    score, stage = decision.score, _stage_of(transaction, decision)
    is_sorted = score and decision.action is Action.ACCEPT
    category, tags = scoring.category_and_tags(score) if score and is_sorted else (None, ())
    header = message.header
    # By position, since naming this many fields takes as long as scoring a client.
    verdict = Verdict(
        message.id,
        engine.runtime.clock(),
        transaction.route.protocol,
        action,
        decision.action,
        decision.reason,
        decision.rule,
        NO_STAGE if stage is None else engine.model.feature_set.stage_names[stage],
        round(score.total * 1000) / 1000 if score else None,
        scoring.cost,
        category,
        mode,
        transaction.load.budget,
        engine.model.identity,
        address or message.arrival.peer,
        helo,
        sender,
        tuple(islice(recipients, MOST_RECORDED_RECIPIENTS)),
        message.subject[:200] if message.stage >= HEADERS else None,
        tuple(scoring.cascade.seconds[: len(scoring.cascade.features)]),
        queue_id and queue_id[:64],
        None,
        dict(message.evidence) if transaction.site.looks_up else None,
        scoring.is_audited,
        message.arrival.login or None,
        tags,
        decision.threats,
        UNSCANNED in decision.findings,
        of_score(score, transaction.site) if score else None,
    )
    has_opinion = decision.action is not Action.DEFER and decision.reason not in _NOT_JUDGED
    return ScoredVerdict(
        verdict,
        score.contributions if score else (),
        transaction.other_verdict if has_opinion else None,
        header.author.address[-MAX_FACT_LENGTH:],
        header.message_id[:MAX_FACT_LENGTH].decode("utf-8", "replace"),
        decision.sentences(),
        header.author.name[:100],
    )


def _stage_of(transaction: Transaction, decision: Decision) -> int | None:
    """How far the score had got says nothing of a refusal that did not go by it."""
    if decision.action is Action.REJECT and decision.reason is Reason.DENY_RULE:
        return CONNECT if ".networks:" in (decision.rule or "") else MAIL
    if decision.action is Action.REJECT and decision.reason in (Reason.RULE, *THREATS):
        return BODY if transaction.message.stage >= HEADERS else MAIL
    return decision.score.stage if decision.score else None
