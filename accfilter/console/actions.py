"""What people do to messages, the log of it, and taking it back."""

import re
from collections.abc import Callable
from functools import partial
from typing import Literal
from urllib.parse import parse_qsl, urlencode

from aiohttp import web

from accfilter.common.errors import AccfilterError
from accfilter.common.networks import NetworkSet, comparable
from accfilter.console import list_preview, lists, site_policy, wording
from accfilter.console.message_pages import records_of
from accfilter.console.search_page import MOST_CHOSEN
from accfilter.console.undoing import log_change, one_at_a_time, take_back
from accfilter.console.visit import NOT_FOUND, RefusedError, Steps, Visit
from accfilter.corpus.stored import recover
from accfilter.message.domains import is_aligned
from accfilter.message.envelope import domain_of
from accfilter.protocols.smtp.release import UnconfirmedError, release
from accfilter.state.memory import corrections
from accfilter.state.memory.subjects import outside_address
from accfilter.state.store import events
from accfilter.state.store.events import What
from accfilter.state.store.kept import kept_message
from accfilter.state.store.query import Record

_LOG_PAGE = 200
_LISTS = {"allow": "allow", "block": "deny"}
_UNCONFIRMED = (
    "the mail server did not answer, so it may have arrived. If it has not, open the message and "
    "choose “Send it again”"
)

Action = Callable[[Visit, Record], Steps | None]
"""Returns how to undo it, or None if it had been done already."""


def _mark(label: Literal["ham", "spam"], visit: Visit, record: Record) -> Steps | None:
    store, person, key = visit.store, visit.person, record["id"]
    message = kept_message(store, key)
    former = corrections.labels_of(store, visit.users, recover(message, NetworkSet()), person.owner)
    marked_at = [event.time for event in events.events_of(record) if event.what is What.LABELLED]
    if any(row.label == label and row.time in marked_at for row in former):
        return None
    saved = [corrections.saved(store, row) for row in former[:1]]
    row = corrections.correct(
        store,
        visit.settings,
        message,
        label,
        person.owner,
        NetworkSet(),
        record["evidence"],
        by=person.name,
    )
    assert row is not None
    recipients = [to for outcome in records_of(visit, key) for to in outcome["recipients"]]
    events.note(store, key, What.LABELLED, recipients, person.name, row.key, row.time)
    steps = [["label", row.key, *saved]]
    if person.is_postmaster:
        store.history.amend(key, marked=label)
        steps.append(["marked", key, *filter(None, [record.get("marked")])])
    return steps


def _release(again: bool, visit: Visit, record: Record) -> Steps | None:
    """With `again` it goes to those whose release was not confirmed, and otherwise to the rest."""
    store, person = visit.store, visit.person
    kept, message = store.quarantine.get(record["id"]), store.quarantine.content(record["id"])
    if kept is None or message is None:
        raise AccfilterError("no copy of it is kept, so ask its sender to send it again")
    lacking = [
        address
        for address in kept.record["recipients"]
        if (person.is_postmaster or person.name in visit.users.reached_by(address))
        and address not in events.served(kept)
    ]
    wanted = [address for address in lacking if (address in events.unconfirmed(kept)) == again]
    if lacking and not (wanted or again):
        raise AccfilterError(_UNCONFIRMED)
    if not wanted:
        return None
    site_policy.require_harmless(visit, kept, message)
    try:
        replies = release(
            visit.settings, store, kept, message, person.owner, wanted, again, by=person.name
        )
    except UnconfirmedError:
        visit.log(f"Sent {_named(record)} to the mail server, which did not answer.")
        raise AccfilterError(_UNCONFIRMED) from None
    taken = [address for address, reply in replies.items() if reply.is_positive]
    if taken and person.is_postmaster and record.get("marked"):
        store.history.amend(kept.key, marked="ham")
    if refusals := [f"{to} ({reply.text})" for to, reply in replies.items() if to not in taken]:
        if taken:
            visit.log(f"Released {_named(record)} to {', '.join(taken)} only.")
        raise AccfilterError(
            (f"it was released to {', '.join(taken)}, but " if taken else "")
            + f"the mail server would not take it for {', '.join(refusals)}"
        )
    return []


def _entries_for(kind: str, record: Record) -> list[str]:
    """The author is whom people mean. Allowing one for whom nothing vouches takes the envelope too."""
    author, sender = (outside_address(record.get(name) or "") for name in ("author", "sender"))
    evidence = record["evidence"] or {}
    is_vouched_for = evidence.get("dkim") == "aligned" or (
        evidence.get("spf") == "pass" and is_aligned(domain_of(author), domain_of(sender))
    )
    # A sender chooses this text, and as a wildcard it would cover other people's addresses.
    usable = [text for text in (author, sender) if "@" in text and not {"*", "?"} & {*text}]
    if not usable:
        raise AccfilterError("it has no sender that a list could hold")
    both = kind == "allow" and not is_vouched_for
    return list(dict.fromkeys(map(comparable, usable if both else usable[:1])))


def _list(kind: str, visit: Visit, record: Record) -> Steps | None:
    added = _entries_for(kind, record)
    return lists.add(visit.settings, visit.store.memory, visit.person.owner, kind, added) or None


_ACTIONS: dict[str, tuple[Action, str]] = {
    "release": (partial(_release, False), "Released {}"),
    "again": (partial(_release, True), "Released {}"),
    "ham": (partial(_mark, "ham"), "Marked {} as not spam"),
    "spam": (partial(_mark, "spam"), "Marked {} as spam"),
    "allow": (partial(_list, "allow"), "Allowed the sender of {}"),
    "block": (partial(_list, "deny"), "Blocked the sender of {}"),
}
_IN_ITS_FAVOUR = ("release", "again", "ham", "allow")


def _named(record: Record) -> str:
    return f"“{wording.subject(record)[:60]}” from {wording.author(record)} ({record['id']})"


def _failed(visit: Visit) -> web.Response:
    return visit.page("not_done", 409, back=_back_url(visit))


def _preview(visit: Visit, do: str, chosen: list[Record]) -> web.Response:
    kind, added = _LISTS[do], []
    for record in chosen:
        try:
            if do in _IN_ITS_FAVOUR:
                site_policy.require_leave(visit, record["id"])
            entries = _entries_for(kind, record)
            lists.require_fit(visit.settings, kind, entries)
            added += entries
        except AccfilterError as error:
            visit.notices.append(("failed", f"{_named(record)}: {error}."))
    if not added:
        return _failed(visit)
    owner, back = visit.person.owner, _back_url(visit)
    return list_preview.page(visit, owner, kind, list(dict.fromkeys(added)), "/messages", back)


@one_at_a_time
def act(visit: Visit) -> web.Response:
    do, ids = visit.asked("do"), list(dict.fromkeys(map(str, visit.form.getall("id", []))))
    if do not in _ACTIONS or len(ids) > MOST_CHOSEN:
        raise RefusedError(400, "That cannot be done", f"Choose up to {MOST_CHOSEN:,} messages.")
    if not ids:
        return _back(visit, unticked="1")
    action, sentence = _ACTIONS[do]
    # All are looked up first, so that one forbidden id leaves everything undone.
    chosen = [records_of(visit, key)[0] for key in ids]
    if do in _LISTS and visit.asked("preview"):
        return _preview(visit, do, chosen)
    texts: list[str] = []
    logged: list[tuple[str, bool]] = []
    notes: dict[str, None] = {}
    for record in chosen:
        try:
            if do in _IN_ITS_FAVOUR:
                site_policy.require_leave(visit, record["id"])
            steps = action(visit, record)
        except AccfilterError as error:
            visit.notices.append(("failed", f"{_named(record)}: {error}."))
            continue
        said = list(site_policy.still_in_force(record, do != "allow")) * (do in _IN_ITS_FAVOUR)
        notes |= dict.fromkeys(said)
        texts.append(" ".join([f"{sentence.format(_named(record))}.", *said]))
        if steps is not None:  # Each has a line of the log, so that it can be undone alone.
            logged.append((visit.log(texts[-1], steps), bool(steps)))
    key = logged[0][0] if logged else ""
    if texts[1:]:
        text = " ".join([f"{sentence.format(wording.count(len(texts), 'message'))}.", *notes])
        parts = [["entry", part] for part, can_be_undone in logged if can_be_undone]
        key = log_change(visit, text, parts, bool(logged))
    elif texts and not logged:
        key = log_change(visit, texts[0], [], False)
    if visit.notices:
        visit.done = visit.store.audit.get(key)
        return _failed(visit)
    return _back(visit, done=key)


def _back_url(visit: Visit, **more: str) -> str:
    """Return the page that the form was on. Only our own paths are followed."""
    path, _, query = visit.asked("back").partition("?")
    is_ours = re.fullmatch(r"(/[a-z0-9-]+){1,2}", path)
    kept = [(name, value) for name, value in parse_qsl(query) if name not in ("done", "unticked")]
    query = urlencode([*kept, *(pair for pair in more.items() if pair[1])])
    return visit.url(path if is_ours else "/messages") + f"?{query}" * bool(query)


def _back(visit: Visit, **more: str) -> web.Response:
    return web.Response(status=303, headers={"Location": _back_url(visit, **more)})


@one_at_a_time
def undo(visit: Visit) -> web.Response:
    store, person = visit.store, visit.person
    entry = store.audit.get(visit.asked("entry"))
    if entry is None or not (person.is_postmaster or entry.user == person.name):
        raise RefusedError(*NOT_FOUND)
    try:
        is_change = take_back(store, entry)
    except AccfilterError as error:
        visit.notices.append(("failed", str(error)))
        return _failed(visit)
    return _back(visit, done=visit.log(f"Undid: {entry.text}") if is_change else entry.key)


def activity(visit: Visit) -> web.Response:
    person = visit.person
    entries = [
        entry
        for entry in visit.store.audit.rows()
        if person.is_postmaster or entry.user == person.name
    ]
    page = int(asked) if (asked := visit.asked("page")).isdecimal() and len(asked) < 9 else 0
    start = page * _LOG_PAGE
    return visit.page(
        "activity",
        entries=entries[start : start + _LOG_PAGE],
        older=visit.url("/activity", page=page + 1) if entries[start + _LOG_PAGE :] else "",
    )
