"""What was decided about a message. The same values appear in headers, logs, metrics and history."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple


class Action(enum.StrEnum):
    ACCEPT = "accept"
    TAG = "tag"
    QUARANTINE = "quarantine"
    """Taken, kept and not delivered."""
    DEFER = "defer"
    REJECT = "reject"


class Reason(enum.StrEnum):
    HAM = "ham"
    SPAM = "spam"
    REFUSAL_FLOOR = "refusal_floor"
    DNS_EVIDENCE = "dns_evidence"
    EARLY_HAM = "early_ham"
    EARLY_SPAM = "early_spam"
    NO_OBJECTION = "no_objection"
    UNDER_LOAD = "under_load"
    NEW_SENDER = "new_sender"
    DENY_RULE = "deny_rule"
    ALLOW_RULE = "allow_rule"
    RULE = "rule"
    GTUBE = "gtube"
    DMARC = "dmarc"
    OWN_DOMAIN = "own_domain"
    COLLEAGUE = "colleague"
    LOOK_ALIKE = "look_alike"
    FORGED_CORRESPONDENT = "forged_correspondent"
    LISTED_CLIENT = "listed_client"
    LISTED_LINK = "listed_link"
    PROGRAM = "program"
    RISKY_FILE = "risky_file"
    VIRUS = "virus"
    GREYLISTED = "greylisted"
    OUTBOUND_LIMIT = "outbound_limit"
    FILTER_OFF = "filter_off"
    CORRECTED = "corrected"
    CORRESPONDENT = "correspondent"
    THREAD = "thread"
    MARKED_SPAM = "marked_spam"
    CAMPAIGN = "campaign"
    TRAP = "trap"
    NOT_FORWARDED = "not_forwarded"
    MEMORY_UNAVAILABLE = "memory_unavailable"
    NOT_KEPT = "not_kept"
    FILES_UNCHECKED = "files_unchecked"
    UNKNOWN = "unknown"
    POSTMASTER = "postmaster"
    TRUSTED_RELAY = "trusted_relay"
    LIST_MAIL = "list_mail"
    ALREADY_QUEUED = "already_queued"
    MODEL_FAULT = "model_fault"
    LOGGED_IN = "logged_in"
    LOCAL = "local"
    OWN_NETWORK = "own_network"
    UNSCORED_ERROR = "unscored_error"
    UNSCORED_OVERLOAD = "unscored_overload"


REFUSALS = (Action.REJECT, Action.DEFER)
DELIVERIES = (Action.ACCEPT, Action.TAG)
OUR_OWN_MAIL = frozenset({Reason.LOGGED_IN, Reason.LOCAL, Reason.OWN_NETWORK})
UNMARKED = OUR_OWN_MAIL | {Reason.OUTBOUND_LIMIT, Reason.FILTER_OFF}
UNSCORED = frozenset({Reason.UNSCORED_ERROR, Reason.UNSCORED_OVERLOAD})
DANGERS = frozenset({Reason.PROGRAM, Reason.VIRUS})
"""The threats that do their harm in a Junk folder too."""
THREATS = DANGERS | {
    *(Reason.DMARC, Reason.OWN_DOMAIN, Reason.COLLEAGUE, Reason.LOOK_ALIKE, Reason.RISKY_FILE),
    *(Reason.FORGED_CORRESPONDENT, Reason.LISTED_CLIENT, Reason.LISTED_LINK),
}
NO_STAGE = "none"
VERDICT_FIELD = "X-Accfilter"
CATEGORY_FIELD = "X-Accfilter-Category"
TAG_FIELD = "X-Accfilter-Tag"
THREAT_FIELD = "X-Accfilter-Threat"


class Verdict(NamedTuple):
    """Read it by name: later releases may add fields."""

    id: str
    time: float
    protocol: str
    action: Action
    """What was done."""
    verdict: Action
    """What `enforce` does with this message."""
    reason: str
    """A `Reason`, for each check that this release has."""
    rule: str | None
    stage: str
    score: float | None
    """Log-odds of spam."""
    cost: float
    category: str | None
    mode: str
    budget: float
    model: str
    client_ip: str | None
    helo: str | None
    sender: str | None
    recipients: tuple[str, ...]
    subject: str | None
    stage_seconds: tuple[float, ...]
    queue_id: str | None = None
    next_hop: str | None = None
    """The next hop's answer to the message, where the proxy relayed it."""
    evidence: dict[str, str] | None = None
    """The result of each look-up that was made."""
    is_audited: bool = False
    """An early stage would have refused it, but it was read in full to check that stage."""
    login: str | None = None
    tags: tuple[str, ...] = ()
    """Those of `train --tag` that the ham got. They have nothing to do with the action `tag`."""
    threats: tuple[str, ...] = ()
    is_unscanned: bool = False
    """It has files, and ClamAV had long been down or found it too much to scan."""
    points: float | None = None
    """`score` on the scale of `required_score`."""

    @property
    def is_refusal(self) -> bool:
        return self.action in REFUSALS

    def as_record(self) -> dict[str, Any]:
        """Return the fields that logs and history keep, ready for JSON."""
        record = self._asdict()
        del record["stage_seconds"]
        return record


class ScoredVerdict(NamedTuple):
    """A verdict with the parts of its score, which the public `Verdict` does not carry."""

    verdict: Verdict
    contributions: Sequence[tuple[str, float, bool]]
    """Each one's name, its log-odds, and whether it may reject."""
    other_verdict: str | None = None
    """`spam` or `ham`, if another filter had left its verdict in the header."""
    author: str = ""
    message_id: str = ""
    why: Sequence[str] = ()
    """The sentences of the findings that it rests on."""
    author_name: str = ""

    def contribution_records(self) -> list[dict[str, Any]]:
        """Each is the step between two rounded running totals, so that they add up to the score."""
        records, total, thousandths = [], 0.0, 0
        for name, log_odds, _ in self.contributions:
            total += log_odds
            before, thousandths = thousandths, round(total * 1000)
            records.append({"name": name, "log_odds": (thousandths - before) / 1000})
        return records

    def as_record(self) -> dict[str, Any]:
        record = self.verdict.as_record()
        record["contributions"] = self.contribution_records()
        for name in ("other_verdict", "author", "author_name", "message_id", "why"):
            if value := getattr(self, name):
                record[name] = value
        return record


class KeptMessage(NamedTuple):
    """An audit sample, or the start of a delivered message, for the store to keep."""

    record: dict[str, Any]
    """Its verdict's record, with all of its `recipients` and the `client_name`."""
    content: bytes
