"""The milter's and the policy service's dialogues, without sockets."""

import pytest

from accfilter.common.load import LoadState
from accfilter.filter.transaction import Transaction
from accfilter.protocols import policy as policy_codec
from accfilter.protocols import replay as client
from accfilter.protocols.milter import codec
from accfilter.protocols.policy import Cases, PolicyDialogue
from accfilter.protocols.service import Service
from tests.dialogue import answers, engine_with, negotiated, turns
from tests.samples import BOT, BULK, HAM, HAM_FROM_BOT_NETWORK, STOLEN, stored, with_fields

IDLE, THRIFTY, OVERLOADED = LoadState(), LoadState(0.5), LoadState(0.5, is_overloaded=True)
_ANSWERING_ALL = codec.options(codec.Options(6, 0x1FF, 0))


def letters(packets):
    return bytes(command for command, _ in packets).decode()


def test_it_asks_only_for_what_was_offered(model):
    service = Service(engine_with(model))
    assert negotiated(service)[1] == (6, 0x131, 0x18A7C0)
    dialogue, options = negotiated(service, codec.options(codec.Options(2, 0x01, 0)))
    assert options == (2, 0x01, 0)
    said = answers(dialogue, turns(with_fields(HAM, b"X-Accfilter: forged"), options))
    assert letters(said) == "c" * 13 + "ic"
    assert b"X-Accfilter\0verdict=accept" in said[-2][1]


def test_the_same_answers_byte_by_byte(model):
    dialogue, options = negotiated(Service(engine_with(model)))
    stream = b"".join(turns(HAM, options))
    assert letters(answers(dialogue, [bytes([byte]) for byte in stream])) == "ccic"


def test_the_body_is_skipped_once_decided_and_forgeries_go_from_the_last_up(model):
    engine = engine_with(model, mode="tag", threats={"program": "off", "risky_file": "off"})
    dialogue, options = negotiated(Service(engine))
    said = answers(dialogue, turns(with_fields(BOT, b"X-Accfilter: 1\nX-ACCFILTER: 2"), options))
    assert letters(said) == "csmmiic"
    assert [data[3] for command, data in said if command == codec.CHANGE_FIELD] == [2, 1]


def test_an_abort_forgets_only_the_message(model):
    service = Service(engine_with(model))
    dialogue, options = negotiated(service)
    spam, ham = turns(STOLEN, options), turns(HAM, options)
    abort = codec.packet(codec.ABORT)
    assert letters(answers(dialogue, [*spam[:-1], abort, abort])) == "cc"
    assert letters(answers(dialogue, [*ham[1:], abort, *spam[1:]])) == "cic" + "cy"
    verdicts = service.engine.runtime.observer.report.verdicts
    assert [verdict.client_ip for verdict in verdicts] == [stored(STOLEN).envelope.client_ip] * 2
    assert service.spools.in_memory == 0


def test_a_reload_in_mid_message_changes_nothing_for_that_message(model):
    service = Service(engine_with(model, mode="tag"))
    dialogue, options = negotiated(service, _ANSWERING_ALL)
    packets = turns(STOLEN, options)
    answers(dialogue, packets[:3])
    service.adopt(engine_with(model, flag_header="X-Junk"))
    assert any(b"X-Spam-Flag" in data for _, data in answers(dialogue, packets[3:]))
    assert letters(answers(dialogue, packets[1:])).endswith("y")


@pytest.mark.parametrize(("on_failure", "letter"), [("accept", "a"), ("defer", "t")])
def test_a_bug_outside_scoring_follows_the_failure_setting(on_failure, letter, model, monkeypatch):
    monkeypatch.setattr(Transaction, "take_recipient", lambda *_: 1 / 0)
    dialogue, options = negotiated(Service(engine_with(model, on_failure=on_failure)))
    assert letters(answers(dialogue, turns(HAM, options)[:3])) == "cc" + letter


@pytest.mark.parametrize(
    ("settings", "load_state", "expected"),
    [
        ({}, IDLE, "CME"),
        ({"store": {"quarantine_days": 0}}, IDLE, "CMBE"),
        ({}, THRIFTY, "CMRBE"),
        ({}, OVERLOADED, "RE"),
        ({"on_failure": "defer"}, OVERLOADED, "CMRE"),
        ({"refuse_at": "rcpt"}, IDLE, "RE"),
        ({"refuse_at": "rcpt", "dns": {"resolver": "127.0.0.1"}}, IDLE, "RE"),
        ({"refuse_at": "rcpt", "dns": {"resolver": "127.0.0.1"}}, OVERLOADED, "MRE"),
        ({"mode": "tag", "dns": {"resolver": "127.0.0.1"}}, IDLE, "MBE"),
        ({"mode": "tag"}, THRIFTY, "MBE"),
        ({"mode": "tag", "profiles": {"example.net": {"mode": "enforce"}}}, IDLE, "RBE"),
        ({"mode": "tag", "on_failure": "defer"}, IDLE, "CMRBE"),
        ({"mode": "observe", "on_failure": "defer"}, IDLE, "MBE"),
    ],
)
def test_it_answers_only_where_it_might_object(settings, load_state, expected, model):
    _, options = negotiated(Service(engine_with(model, load_state, **settings)))
    events = [event for event, _ in client.turns(stored(HAM), "a@example.net", options.flags)]
    assert bytes(events).decode() == expected


@pytest.mark.parametrize("before", [{"mode": "observe"}, {"refuse_at": "rcpt"}])
def test_enforcing_by_a_reload_in_mid_session_refuses_at_the_next_answer(before, model):
    service = Service(engine_with(model, **before))
    dialogue, options = negotiated(service)
    service.adopt(engine_with(model))
    assert letters(answers(dialogue, turns(BOT, options)[:1])) == "y"
    assert [verdict.action for verdict in service.engine.runtime.observer.report.verdicts] == [
        "reject"
    ]


@pytest.mark.parametrize("mode", ["observe", "enforce"])
def test_a_new_sender_that_this_session_cannot_defer_is_read_in_full(mode, model):
    service = Service(engine_with(model, mode=mode))
    dialogue, options = negotiated(service)
    service.adopt(engine_with(model, defer_new_senders=True))
    answers(dialogue, turns(HAM_FROM_BOT_NETWORK, options))
    [verdict] = service.engine.runtime.observer.report.verdicts
    assert (verdict.stage, verdict.action != "reject") == ("body", True)


async def test_what_follows_a_look_up_is_answered_after_it(model):
    dialogue, options = negotiated(Service(engine_with(model, dns={"resolver": "127.0.0.1"})))
    assert letters(answers(dialogue, [b"".join(turns(HAM, options)[:3])])) == "c"
    assert await dialogue.pending == codec.packet(codec.CONTINUE)
    dialogue.pending = None
    answers(dialogue, [b""])
    assert dialogue.pending is not None  # For the look-ups after the content.
    dialogue.pending.close()


def too_busy(model):
    late = LoadState(0.15, is_overloaded=True, may_defer=True, is_late=True)
    return Service(engine_with(model, late, load={"when_full": "accept"}))


def test_mail_that_passes_for_lack_of_room_is_still_marked(model):
    service = too_busy(model)
    dialogue, options = negotiated(service)
    said = answers(dialogue, turns(with_fields(BOT, b"X-Accfilter: forged"), options))
    assert letters(said) == "cmic"
    assert b"reason=unscored_overload" in said[2][1]
    service.engine.runtime.load_state = LoadState()
    assert letters(answers(dialogue, turns(BOT, options)[:1])) == "y"
    assert len(service.engine.runtime.observer.report.verdicts) == 2


@pytest.mark.parametrize(("seconds", "reason"), [(0.2, "unscored_overload"), (5, "refusal_floor")])
def test_a_slow_client_is_not_judged_by_a_load_that_has_passed(seconds, reason, model):
    service = too_busy(model)
    runtime = service.engine.runtime
    runtime.clock = lambda: 1000
    dialogue, options = negotiated(service)
    runtime.clock, runtime.load_state = lambda: 1000 + seconds, IDLE
    answers(dialogue, turns(BOT, options))
    assert [verdict.reason for verdict in runtime.observer.report.verdicts] == [reason]


def ask(dialogue, message, state="RCPT", **more):
    envelope = stored(message).envelope
    request = {
        "protocol_state": state,
        "client_address": envelope.client_ip,
        "client_port": "1",
        "client_name": envelope.client_name,
        "helo_name": envelope.helo,
        "sender": envelope.sender,
        "recipient": "inbox@example.net",
        "instance": "a.1" if state not in ("CONNECT", "MAIL") else "",
        **more,
    }
    reply = dialogue.receive(policy_codec.encode(request))
    assert reply.endswith(b"\n\n")
    return reply.decode().removeprefix("action=").strip()


def test_policy_queries_are_idempotent_even_across_connections(model):
    service, cases = Service(engine_with(model)), Cases()
    states = ["CONNECT", "MAIL", "RCPT", "RCPT", "DATA", "END-OF-MESSAGE", "VRFY"]
    said = [ask(PolicyDialogue(service, cases), HAM, state).split()[0] for state in states]
    assert said == ["DUNNO", "PREPEND", *["DUNNO"] * 5]
    dialogue = PolicyDialogue(service, cases)
    [refusal] = {ask(dialogue, BULK, recipient=f"{user}@example.net") for user in "aab"}
    assert refusal.startswith("550 5.7.1")
    assert ask(dialogue, BULK, recipient="postmaster@example.net").startswith("PREPEND")
    assert ask(dialogue, HAM, instance="a.2").startswith("PREPEND")
    actions = [verdict.action for verdict in service.engine.runtime.observer.report.verdicts]
    assert actions == ["accept", "reject", "accept", "accept"]


def test_policy_spares_a_client_that_may_yet_log_in(model):
    dialogue = PolicyDialogue(Service(engine_with(model)), Cases())
    assert ask(dialogue, BOT, "CONNECT", server_port="25").startswith("554")
    assert ask(dialogue, BOT, "CONNECT", server_port="587", client_port="2") == "DUNNO"
    assert ask(dialogue, BOT, sasl_username="ann") == "DUNNO"


def test_policy_never_refuses_on_what_it_has_forgotten_or_before_a_login(model):
    dialogue = PolicyDialogue(Service(engine_with(model)), Cases())
    assert ask(dialogue, BULK, "END-OF-MESSAGE") == "DUNNO"
    assert ask(dialogue, BULK, "MAIL").startswith("550")
    assert ask(dialogue, BULK, "MAIL", sasl_username="ann") == "DUNNO"


def test_shedding_does_not_give_up_the_answers_that_deferrals_need(model):
    engine = engine_with(model, LoadState(0.15, None, True, True), defer_new_senders=True)
    assert not negotiated(Service(engine))[1].flags & codec.NOT_ANSWERED[codec.RCPT]


def test_a_bug_never_defers_in_observe(model, monkeypatch):
    monkeypatch.setattr(Transaction, "take_sender", lambda *_: 1 / 0)
    service = Service(engine_with(model, mode="observe", on_failure="defer"))
    dialogue, options = negotiated(service)
    assert letters(answers(dialogue, turns(HAM, options)[:1])) == "a"
    assert ask(PolicyDialogue(service, Cases()), HAM) == "DUNNO"
