"""Threats and users' reports by campaign, and taking a campaign out of inboxes."""

import itertools
import threading
import time
from dataclasses import dataclass, field

from aiohttp import web

from accfilter.common.errors import AccfilterError
from accfilter.console import wording
from accfilter.console.message_pages import records_of, with_state
from accfilter.console.search_page import PERIODS, SPANS, span_asked
from accfilter.console.visit import RefusedError, Visit
from accfilter.setup import retraction
from accfilter.state.memory.fingerprints import Fingerprint
from accfilter.state.store.events import What, states
from accfilter.state.store.kept import labels_by_id
from accfilter.state.store.query import ANY_THREAT, Query, Record

_MOST_READ = 300
_IN_A_MAILBOX = (What.PASSED, What.TAGGED, What.RELEASED, What.RESTORED)
# A second tap must plan after the first has moved its copies, and so find nothing to do.
_moving = threading.Lock()


@dataclass
class Campaign:
    """Messages with much the same text, or else with one author and subject."""

    fingerprint: Fingerprint | None
    heading: tuple[str | None, str | None]
    records: list[Record] = field(default_factory=list)
    reporters: set[str] = field(default_factory=set)
    copies: dict[str, set[str]] = field(default_factory=dict)
    """The recipients, by what last happened to their copies."""
    to_retract: list[str] = field(default_factory=list)
    retracted: list[str] = field(default_factory=list)

    def add(self, record: Record) -> None:
        self.records.append(record)
        latest = states(record)
        for recipient, event in latest.items():
            self.copies.setdefault(event.what, set()).add(recipient)
        if record.get("retracted"):
            self.retracted.append(record["id"])
        elif any(event.what in _IN_A_MAILBOX for event in latest.values()):
            self.to_retract.append(record["id"])


def _campaign_of(visit: Visit, record: Record, campaigns: list[Campaign]) -> Campaign:
    fingerprint, _ = retraction.text_and_author(visit.store, record)
    heading = record.get("author") or record["sender"], record["subject"]
    for campaign in campaigns:
        is_near = (
            fingerprint
            and campaign.fingerprint
            and fingerprint.is_near(campaign.fingerprint.signature)
        )
        if is_near or heading == campaign.heading:
            return campaign
    campaigns.append(Campaign(fingerprint, heading))
    return campaigns[-1]


def show(visit: Visit) -> web.Response:
    period = span_asked(visit, "week")
    history, since = visit.store.history, time.time() - PERIODS[period]
    reports = {
        key: users
        for key, labels in labels_by_id(visit.store, since).items()
        if (users := {label.user for label in labels if label.label == "spam" and label.user})
    }
    # Refused threats can be a flood, and must not push out those that reached a mailbox.
    sources = [
        (record for key in reports for record in history.search(Query(id=key))),
        *(
            history.search(Query(since=since, threat=ANY_THREAT, action=action))
            for action in wording.ACTIONS
        ),
    ]
    read = [list(itertools.islice(source, _MOST_READ)) for source in sources]
    records = {(record["id"], record["action"]): record for some in read for record in some}
    for key in {key for record in records.values() for key in record.get("retracted_with", ())}:
        records |= {(key, record["action"]): record for record in history.search(Query(id=key))}
    campaigns: list[Campaign] = []
    for record in sorted(records.values(), key=lambda record: -record["time"]):
        campaign = _campaign_of(visit, record, campaigns)
        campaign.add(with_state(visit, record))
        campaign.reporters |= reports.get(record["id"], set())
    return visit.page(
        "threats",
        period=period,
        spans=SPANS,
        campaigns=sorted(campaigns, key=lambda campaign: not campaign.to_retract),
        is_cut=any(len(some) == _MOST_READ for some in read),
    )


def retract(visit: Visit) -> web.Response:
    """Show the copies, and move them once that is confirmed."""
    ids = list(dict.fromkeys(map(str, visit.form.getall("id", []))))
    is_undo, is_confirmed = bool(visit.asked("undo")), bool(visit.asked("confirmed"))
    named = [records_of(visit, key)[0] for key in ids]
    if not named:
        raise RefusedError(400, "No message was chosen")
    if visit.site.is_demo:
        raise RefusedError(
            409,
            "The demo has no mailboxes",
            "On a mail server, this lists the copies, and then moves them to Junk.",
        )
    copies: dict[tuple[str, str, tuple[str, str]], retraction.Copy] = {}
    notes: list[str] = []
    with _moving:
        try:
            for record in named:
                if any(verdict_id == record["id"] for verdict_id, _, _ in copies):
                    continue
                plan = retraction.plan(visit.store, visit.settings, record["id"], True, is_undo)
                if is_confirmed:
                    retraction.carry_out(visit.store, plan, record["id"], visit.person.name)
                copies = {(c.record["id"], c.user, c.place): c for c in plan.copies} | copies
                notes += plan.notes
                visit.notices += (("failed", f"{fault}.") for fault in plan.faults)
        except AccfilterError as error:
            visit.notices.append(("failed", f"That stopped short: {error}."))
    moves = sum(not copy.why_left for copy in copies.values())
    if is_confirmed:
        where, what = "back" if is_undo else "to Junk", wording.subject(named[0])[:60]
        done = visit.log(f"Moved {moves} {where}: “{what}” ({named[0]['id']}).") if moves else ""
        if not visit.notices:
            return visit.redirect("/threats", done=done)
        visit.done = visit.store.audit.get(done)
        return visit.page("error", 409, title="Not all of that could be done", advice="")
    return visit.page(
        "retract",
        ids=ids,
        is_undo=is_undo,
        copies=list(copies.values()),
        moves=moves,
        notes=list(dict.fromkeys(notes)),
    )
