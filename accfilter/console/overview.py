"""The postmaster's first page."""

import asyncio
import itertools
import math
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor, wait

from aiohttp import web

from accfilter.config.settings import Settings
from accfilter.console import running
from accfilter.console.search_page import PERIODS, SPANS, span_asked
from accfilter.console.visit import Site, Visit
from accfilter.setup.doctor import examine
from accfilter.setup.postfix_checks import Finding
from accfilter.state.store.query import Outcome, Query

_DOCTOR_SECONDS, _WAIT_FOR_DOCTOR_SECONDS = 300, 0.5
_LARGE_HISTORY, _SUMMARY_SECONDS = 20_000, 60
_LOAD_SECONDS, _LOAD_RECORDS = 600, 2000
_doctor = ThreadPoolExecutor(1)


def _findings(settings: Settings) -> list[Finding]:
    async def collect() -> list[Finding]:
        return [finding async for finding in examine(settings) if finding.level != "ok"]

    return sorted(asyncio.run(collect()), key=lambda finding: finding.level)


def checkup(site: Site) -> Future[list[Finding]]:
    """The checks may wait for DNS, so they run aside, and a page shows the latest that it can."""
    return site.cached("doctor", _DOCTOR_SECONDS, lambda: _doctor.submit(_findings, site.settings))


def _checked(site: Site) -> list[Finding] | None:
    wait([findings := checkup(site)], _WAIT_FOR_DOCTOR_SECONDS)
    return findings.result() if findings.done() else None


def _outcomes(visit: Visit, period: str) -> Counter[Outcome]:
    def count() -> Counter[Outcome]:
        return visit.store.history.summary(Query(since=time.time() - PERIODS[period]))

    is_large = visit.site.cached(period, _SUMMARY_SECONDS, count).total() > _LARGE_HISTORY
    return visit.site.cached(period, _SUMMARY_SECONDS * is_large, count)


def _threats(visit: Visit, period: str, is_large: bool) -> dict[str, Counter[str]]:
    """Return each threat's messages by what enforce does, the commonest threat first."""
    query = Query(since=time.time() - PERIODS[period])
    found = visit.site.cached(
        f"threats {period}", _SUMMARY_SECONDS * is_large, lambda: visit.store.history.threats(query)
    )
    threats: dict[str, Counter[str]] = {}
    for (name, (verdict, _, _)), count in found.items():
        threats.setdefault(name, Counter())[verdict] += count
    return dict(sorted(threats.items(), key=lambda pair: -pair[1].total()))


def overview(visit: Visit) -> web.Response:
    if not visit.person.is_postmaster:
        return visit.redirect("/messages")
    store, now = visit.store, time.time()
    period = span_asked(visit, "day")
    outcomes = {span: _outcomes(visit, span) for span in SPANS}
    actions: dict[str, Counter[str]] = {span: Counter() for span in SPANS}
    refused_at: Counter[str] = Counter()
    going_live: Counter[str] = Counter()
    for span, counts in outcomes.items():
        for (verdict, stage, action), count in counts.items():
            actions[span][action] += count
            if span == period:
                refused_at[stage] += count * (verdict == "reject")
                going_live[verdict] += count * (verdict != action)
    recent = store.history.search(Query(since=now - _LOAD_SECONDS))
    latest = list(itertools.islice(recent, _LOAD_RECORDS))
    seconds = now - latest[-1]["time"] if len(latest) == _LOAD_RECORDS else _LOAD_SECONDS
    return visit.page(
        "overview",
        daemon=running.ask(visit),
        file_mode=visit.settings.mode,
        period=period,
        actions=actions,
        refused_at=+refused_at,
        going_live=+going_live,
        threats=_threats(visit, period, outcomes[period].total() > _LARGE_HISTORY),
        labels=Counter(
            row.label for row in store.labels.rows() if row.time > now - PERIODS[period]
        ),
        a_minute=math.ceil(60 * len(latest) / max(seconds, 1)),
        lowest_budget=min((record["budget"] for record in latest), default=1),
        put_off=sum(record["reason"] in ("under_load", "unscored_overload") for record in latest),
        findings=[] if visit.site.is_demo else _checked(visit.site),
        is_demo=visit.site.is_demo,
    )
