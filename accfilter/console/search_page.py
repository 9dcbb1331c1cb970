"""Finding mail."""

import datetime
import itertools
import math
import time

from aiohttp import web

from accfilter.console import wording
from accfilter.console.message_pages import PAGE, found, with_state
from accfilter.console.visit import Visit
from accfilter.state.store.query import ANY_THREAT, Query

PERIODS = {"hour": 3600, "day": 86_400, "week": 7 * 86_400, "month": 30 * 86_400}
SPANS = ("day", "week", "month")
MOST_CHOSEN = 1000


def span_asked(visit: Visit, default: str) -> str:
    return visit.asked("period") if visit.asked("period") in SPANS else default


def _query(given: dict[str, str], before: str) -> Query:
    since = time.time() - PERIODS[given["period"]] if given["period"] in PERIODS else 0.0
    until = float(before or "inf")
    if math.isnan(until):
        raise ValueError("that is not a time")
    if given["day"]:
        start = datetime.datetime.fromisoformat(f"{given['day']}T00:00")
        since, until = start.timestamp(), min(until, (start + datetime.timedelta(1)).timestamp())
    return Query(
        threat=given["threat"] if given["threat"] in (ANY_THREAT, *wording.THREATS) else None,
        action=given["action"] if given["action"] in wording.ACTIONS else None,
        since=since,
        until=math.nextafter(until, 0),
    )


def search(visit: Visit) -> web.Response:
    given = {name: visit.asked(name)[:300] for name in ("q", "action", "threat", "period", "day")}
    most = MOST_CHOSEN if visit.asked("all") else PAGE
    try:
        matches = found(visit, _query(given, visit.asked("before")), given["q"])
        rows = list(itertools.islice(matches, most + 1))
    except (ValueError, OverflowError) as error:
        rows = []
        visit.notices.append(("failed", f"That search cannot be read: {error}."))
    return visit.page(
        "messages",
        400 if visit.notices else 200,
        rows=[with_state(visit, record) for record in rows[:most]],
        given=given,
        periods=PERIODS,
        older=visit.url("/messages", **given, before=rows[most - 1]["time"]) if rows[most:] else "",
        before=visit.asked("before"),
        has_selected_all=bool(visit.asked("all")),
    )
