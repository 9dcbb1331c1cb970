"""The mail that is worth a postmaster's look: to label it, and before going live."""

import itertools
import time

from aiohttp import web

from accfilter.common.points import AT_THRESHOLD, points_of
from accfilter.common.verdict import DANGERS
from accfilter.console import running
from accfilter.console.message_pages import with_state
from accfilter.console.search_page import PERIODS, SPANS, span_asked
from accfilter.console.visit import Visit
from accfilter.message.envelope import domain_of
from accfilter.state.memory import going_live
from accfilter.state.store.events import What, events_of
from accfilter.state.store.query import Query, Record

_TO_REVIEW, _RECENT, _MOST_LISTED = 40, 2000, 200


def _is_settled(record: Record) -> bool:
    happened = {event.what for event in events_of(record)}
    return bool(record.get("marked")) or What.RELEASED in happened


def review(visit: Visit) -> web.Response:
    """Uncertainty sampling: a label teaches most where the score was nearest to going the other way."""
    store = visit.store
    kept = [row.record for table in (store.samples, store.quarantine) for row in table.rows()]
    # A label trains only if some of the message's text is kept.
    extracts = {row.key for row in store.extracts.rows()}
    recent = itertools.islice(store.history.search(Query()), _RECENT)
    candidates = [
        (abs(points - AT_THRESHOLD), record)
        for record in (*kept, *(record for record in recent if record["id"] in extracts))
        if (points := points_of(record)) is not None and record["sender"] and not record["rule"]
    ]
    by_domain: dict[tuple[str, str], Record] = {}
    for _, record in sorted(candidates, key=lambda pair: pair[0]):
        by_domain.setdefault((domain_of(record["sender"]), record["verdict"]), record)
    latest = (next(store.history.search(Query(id=r["id"])), r) for r in by_domain.values())
    waiting = itertools.islice(itertools.filterfalse(_is_settled, latest), _TO_REVIEW)
    return visit.page("review", rows=[with_state(visit, record) for record in waiting])


def go_live(visit: Visit) -> web.Response:
    period = span_asked(visit, "week")
    query = Query(since=time.time() - PERIODS[period])
    stopped = visit.store.history.summary(Query(since=query.since, would_reject=True))
    return visit.page(
        "go_live",
        daemon=running.ask(visit),
        period=period,
        spans=SPANS,
        dangers=DANGERS,
        seen=visit.store.history.summary(query).total(),
        stopped=stopped.total(),
        rows=going_live.would_reject(visit.store, query, _MOST_LISTED),
    )
