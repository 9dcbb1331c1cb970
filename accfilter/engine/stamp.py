"""How a verdict is put into words: header fields and SMTP replies. No sender's text goes in."""

import functools

from accfilter.config.settings import Settings
from accfilter.config.values import Mode
from accfilter.verdict import OUR_OWN_MAIL, Action, Reason, Verdict

VERDICT_FIELD = "X-Accfilter"
CATEGORY_FIELD = "X-Accfilter-Category"


def verdict_value(verdict: Verdict) -> str:
    score = "none" if verdict.score is None else f"{verdict.score:.2f}"
    rule = f"; rule={verdict.rule.encode('ascii', 'replace').decode()}" if verdict.rule else ""
    return (
        f"verdict={verdict.verdict}; stage={verdict.stage}; score={score}; "
        f"reason={verdict.reason}{rule}; action={verdict.action}; id={verdict.id}"
    )


def fields_to_add(verdict: Verdict, settings: Settings) -> list[tuple[str, str]]:
    if verdict.reason in OUR_OWN_MAIL:
        return []
    fields = [(VERDICT_FIELD, verdict_value(verdict))]
    if verdict.category:
        fields.append((CATEGORY_FIELD, verdict.category))
    if verdict.action is Action.TAG:
        fields.append((settings.flag_header, "YES"))
    return fields


@functools.cache
def our_names(flag_header: str | None) -> frozenset[bytes]:
    """Return, in lower case, the fields that only we may write."""
    names = filter(None, [VERDICT_FIELD, CATEGORY_FIELD, flag_header])
    return frozenset(name.lower().encode() for name in names)


def names_to_remove(verdict: Verdict, flag_header: str) -> frozenset[bytes]:
    if verdict.reason in OUR_OWN_MAIL:
        return frozenset()
    return our_names(None if verdict.mode == Mode.OBSERVE else flag_header)


def refusal_reply(verdict: Verdict, in_greeting: bool = False) -> str:
    if verdict.action is Action.DEFER:
        return f"{421 if in_greeting else 451} 4.7.1 Please try again later (id {verdict.id})"
    cause = "by local policy" if verdict.reason is Reason.DENY_RULE else "as spam"
    return (
        f"{554 if in_greeting else 550} 5.7.1 Refused {cause}. If this is wrong, give the "
        f"postmaster this reference (stage {verdict.stage}, id {verdict.id})"
    )
