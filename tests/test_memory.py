"""What users' mail and corrections teach, and how little of it an abuser can use."""

import random
import re

import pytest

from accfilter.common.load import LoadState
from accfilter.common.networks import NetworkSet
from accfilter.demo import mail
from accfilter.evidence.signals import LookupResults
from accfilter.filter.events import Body, Connect, End, Headers, Helo, Mail, Rcpt, Route
from accfilter.filter.session import FilterSession
from accfilter.filter.stored import answered
from accfilter.state.memory import buckets, subjects
from accfilter.state.memory.corrections import correct, withdraw
from accfilter.state.memory.fingerprints import fingerprint_of
from accfilter.state.memory.subjects import Fact
from accfilter.state.memory.teaching import entry
from accfilter.state.store import open_store
from tests.dialogue import engine_with
from tests.samples import BOT, HAM, STOLEN, made, stored, with_fields

ANN, BOB, TRAP = "ann@example.net", "bob@example.net", "old@example.net"
KIM = "kim@partner.example"
REPLYING = b"In-Reply-To: <1@example.net>"
VOUCHED = {"spf": "pass", "dkim": "none"}
UNVOUCHED = {"spf": "softfail", "dkim": "none"}
LEAFLET = (
    "Dear {name}, the reading group meets again next month in the small room behind the library, "
    "and new members are welcome. Our volunteers have finished the repairs to the footbridge by the "
    "mill, so the walk along the river is open once more. Read on for the calendar of talks, rides "
    "and open days at https://{host}/n/{id} and quote {id} if you write to the editors, who thank "
    "everyone that sent in articles and corrections for this edition of the {word} bulletin."
)


def sent_by(message, sender):
    return re.sub(rb"(Return-Path: <|\nFrom: )[^>\n]*", rb"\g<1>" + sender.encode(), message)


def leaflet(seed, sender=None):
    """A copy of one mailing, from a sender of its own whom the model has not seen."""
    dice = random.Random(seed)
    domain = f"{dice.choice(['alder', 'birch', 'cedar'])}-{seed}.example"
    host = f"mail.{domain}"
    who = sender or mail.Sender(f"198.18.{64 + seed}.25", host, host, f"news@{domain}")
    text = LEAFLET.format(
        name=dice.choice(["Ann", "Robert", "Mrs Okafor"]),
        host=f"t{seed}.links.example",
        id=dice.getrandbits(48),
        word=dice.choice(["spring", "monthly", "parish"]),
    )
    return mail.message(dice, who, "newsletter").partition(b"\n\n")[0] + f"\n\n{text}\n".encode()


class Site:
    """An engine and a store, joined as the daemon joins them."""

    def __init__(self, engine, store):
        self.engine, self.store = engine, store

    def sync(self):
        runtime = self.engine.runtime
        buckets.remember(self.store.memory, runtime.observer.take().learned, runtime.clock())
        runtime.memory.update(self.store.memory.after(0)[0])
        runtime.marks.update(self.store.marks.after(0)[0])

    def play(self, message, to, login="", found=None, meanwhile=None, **client):
        """`meanwhile` is called during the last look-up."""
        sent, session = stored(message), FilterSession(Route("test"), lambda: self.engine)

        def look_up(request):
            if meanwhile and request.about_content:
                meanwhile()
            return found if isinstance(found, LookupResults) else LookupResults(found or {})

        def respond(event):
            return answered(session, event, sent, look_up)

        client = Connect(*sent.envelope[:2], may_log_in=bool(login), **client)
        response = respond(client) or respond(Helo(sent.envelope.helo))
        response = response or respond(Mail(sent.envelope.sender, login))
        refusals = [response] if response else [respond(Rcpt(address)) for address in to]
        if all(refusals):
            return refusals[-1]
        respond(Headers(sent.sent_block()))
        respond(Body(sent.body))
        response = respond(End())
        self.sync()
        return response

    def gets(self, message, *to, found=None):
        verdict = self.play(message, to or [ANN], found=found).verdict
        return f"{verdict.action} {verdict.reason}"

    def writes(self, *to, fields="", author=ANN, sender=None, login="ann@example.net", **client):
        message = (
            f"Return-Path: <{author if sender is None else sender}>\nFrom: {author}\n{fields}"
            "Message-ID: <1@example.net>\nSubject: Hello\n\nShall we meet?\n"
        )
        assert self.play(message.encode(), to, login, **client).fields_to_add() == []

    def marks(self, message, label, user=ANN, found=None):
        settings = self.engine.settings
        row = correct(self.store, settings, message, label, user, NetworkSet(), found)
        self.sync()
        return row


@pytest.fixture
def new_site(model, tmp_path, stack):
    def start(**settings):
        engine = engine_with(model, state_dir=tmp_path, **settings)
        return Site(engine, stack.enter_context(open_store(engine.settings)))

    return start


@pytest.fixture
def with_dns(new_site):
    return new_site(dns={"resolver": "127.0.0.1"})


REFUSED = "reject refusal_floor"
FROM_KIM = sent_by(BOT, KIM)


def test_a_reply_reaches_its_author_from_any_host(new_site):
    site, reply = new_site(), with_fields(FROM_KIM, REPLYING)
    assert site.gets(reply) == REFUSED
    site.writes("Kim+Orders@Partner.example")
    assert site.gets(reply) == "accept thread"
    assert (
        site.gets(with_fields(FROM_KIM, b"References: <0@x>\n <1@example.net>")) == "accept thread"
    )
    assert site.gets(reply, BOB) == REFUSED


def test_a_forged_correspondent_is_tagged_and_a_real_one_is_not(with_dns):
    with_dns.writes(KIM)
    assert with_dns.gets(FROM_KIM, found=UNVOUCHED) == "tag correspondent"
    assert with_dns.gets(FROM_KIM, found=VOUCHED) == "accept correspondent"
    assert with_dns.gets(FROM_KIM, found={"dkim": "aligned"}) == "accept correspondent"
    # The forger's own domain passes SPF, which says nothing of the author.
    borrowed = re.sub(rb"\nFrom: .*", b"\nFrom: " + KIM.encode(), STOLEN)
    assert with_dns.gets(borrowed, found=VOUCHED) == "tag correspondent"


@pytest.mark.parametrize(("domain", "is_read"), [("partner.example", True), ("gmail.com", False)])
def test_a_colleague_is_judged_by_the_content_unless_the_domain_is_free_mail(
    domain, is_read, new_site
):
    site = new_site()
    site.writes(f"kim@{domain}")
    verdict = site.play(sent_by(BOT, f"joe@{domain}"), [ANN]).verdict
    assert (verdict.action, verdict.stage == "body") == ("reject", is_read)


@pytest.mark.parametrize("way", ["by its name", "by earlier mail", "by the returning post"])
def test_a_message_id_from_a_public_list_lifts_no_tag(way, new_site):
    site = new_site()
    address = "roses@lists.club.example" if way == "by its name" else "roses@club.example"
    post = with_fields(
        sent_by(HAM, "bounces@club.example"), f"List-Post: <mailto:{address}>".encode()
    )
    site.writes("someone@else.example", author=BOB, login=BOB)
    if way == "by earlier mail":
        site.gets(post)
    site.writes(address, KIM)
    if way == "by the returning post":
        site.gets(re.sub(rb"Message-ID: .*", b"Message-ID: <1@example.net>", post))
    for sender in (KIM, address):
        assert site.gets(with_fields(sent_by(BOT, sender), REPLYING)).startswith("tag")
    assert site.gets(with_fields(STOLEN, REPLYING)) == "tag thread"


@pytest.mark.parametrize(
    "how",
    [
        {"fields": "Auto-Submitted: auto-replied\n"},
        {"fields": "Precedence: bulk\n"},
        {"fields": "Resent-From: ann@example.net\n"},
        {"fields": "Content-Type: multipart/report; boundary=x\n"},
        {"sender": ""},
        {"author": "stranger@far.example", "sender": ANN, "login": "", "is_local": True},
    ],
)
def test_only_mail_that_a_user_wrote_teaches(how, new_site):
    site = new_site()
    site.writes(KIM, **how)
    assert site.gets(FROM_KIM) == REFUSED
    site.writes(KIM, fields="Auto-Submitted: no\n", login="", is_local=True)
    assert site.gets(FROM_KIM) == "tag correspondent"


def test_logins_and_aliases_are_one_user(new_site):
    site = new_site(users={ANN: "alee, Sales@example.net"})
    site.writes(KIM, author="sales@example.net", login="alee")
    assert site.gets(FROM_KIM, "Ann+x@example.net") == "tag correspondent"
    site.marks(HAM, "spam", "ALee")
    assert site.gets(HAM, "sales@example.net") == "tag marked_spam"


def test_a_correction_acts_for_its_user_until_it_is_withdrawn(new_site):
    site = new_site()
    labels = [site.marks(HAM, "spam"), site.marks(BOT, "ham")]
    assert [site.gets(HAM), site.gets(BOT)] == ["tag marked_spam", "accept corrected"]
    assert [site.gets(HAM, BOB)[:6], site.gets(BOT, BOB)] == ["accept", REFUSED]
    assert site.gets(BOT.replace(b"[198.19.68.", b"[198.19.69.")) == REFUSED
    for label in labels:
        withdraw(site.store, label.key)
    assert not any(site.store.memory.after(0)[0].values())


def test_the_later_word_stands(new_site):
    site, message = new_site(), sent_by(HAM, KIM)
    site.writes(KIM, login="ann")
    site.marks(message, "spam", "ann")
    assert site.gets(with_fields(message, REPLYING)) == "tag marked_spam"
    site.writes(KIM, login="ann")
    assert site.gets(sent_by(leaflet(1), KIM)).startswith("accept")


def test_marking_a_forgery_leaves_the_real_sender_alone(with_dns):
    with_dns.marks(FROM_KIM, "spam", found=UNVOUCHED)
    assert with_dns.gets(sent_by(HAM, KIM), found=UNVOUCHED) == "tag marked_spam"
    assert with_dns.gets(sent_by(HAM, KIM), found=VOUCHED).startswith("accept")


def signed_by(message, domain):
    return with_fields(message, f"DKIM-Signature: v=1; d={domain}; s=a; b=x".encode())


def test_a_mark_on_mail_that_was_never_checked_leaves_the_real_sender_alone(with_dns):
    real = sent_by(HAM, KIM)
    with_dns.marks(FROM_KIM, "spam")
    assert with_dns.gets(real, found=VOUCHED).startswith("accept")
    assert with_dns.gets(real, found=UNVOUCHED) == "tag marked_spam"
    with_dns.marks(real, "spam")
    assert with_dns.gets(real, found=VOUCHED) == "tag marked_spam"
    with_dns.marks(signed_by(FROM_KIM, "partner.example"), "spam", BOB)
    assert with_dns.gets(real, BOB, found=VOUCHED).startswith("accept")


def test_without_dns_a_marked_forgery_spares_the_domains_own_host_and_a_known_subnet(new_site):
    site, real = new_site(), leaflet(1)
    site.marks(sent_by(BOT, stored(real).envelope.sender), "spam")
    assert site.gets(real).startswith("accept")
    site.marks(FROM_KIM, "ham")
    site.marks(sent_by(HAM, KIM), "spam")
    assert [site.gets(FROM_KIM), site.gets(sent_by(HAM, KIM))] == [
        "accept corrected",
        "tag marked_spam",
    ]
    site.marks(FROM_KIM + b"more", "spam")
    assert not site.gets(FROM_KIM).startswith("accept")


def test_a_login_and_its_address_can_each_overrule_the_other(new_site):
    site = new_site()
    site.marks(HAM, "spam", "ann")
    site.marks(HAM + b"1", "ham", f"Ann Lee <{ANN}>")
    assert site.gets(HAM).startswith("accept")
    site.marks(HAM + b"2", "spam", "ann")
    assert site.gets(HAM) == "tag marked_spam"


def test_a_login_teaches_no_namesake_at_another_domain(new_site):
    site = new_site()
    site.writes(KIM, author="ann.lee@example.net", login="ann")
    assert [site.gets(FROM_KIM), site.gets(FROM_KIM, "ann@other.example")] == [
        "tag correspondent",
        REFUSED,
    ]


@pytest.mark.parametrize("user", ["<>", " ", ".", "\0"])
def test_an_odd_name_is_not_the_postmaster(user, new_site):
    site = new_site()
    site.marks(HAM, "spam", user)
    assert site.gets(HAM).startswith("accept")


def test_ham_follows_its_signer_to_another_network(with_dns):
    signed = {"spf": "none", "dkim": "aligned"}
    first, second = (
        re.sub(rb"Return-Path: <[^@]*@[^>]*", b"Return-Path: <b%d@bulk.example" % seed, message)
        for seed, message in enumerate([FROM_KIM, sent_by(made(mail.bot, "spam", 5), KIM)])
    )
    with_dns.marks(first, "ham", found=signed)
    assert with_dns.gets(second, found=signed) == "accept corrected"
    assert with_dns.gets(second, found=UNVOUCHED).startswith("reject")


def test_it_takes_three_users_or_the_postmaster_to_act_for_the_site(new_site):
    site = new_site()
    for seed in range(20):
        site.marks(leaflet(seed), "spam", "eve@example.net")
        site.marks(HAM + b"%d" % seed, "spam", "eve@example.net")
    site.marks(HAM, "spam", BOB)
    site.marks(leaflet(1), "spam", BOB)
    assert [site.gets(HAM)[:6], site.gets(leaflet(30))[:6]] == ["accept"] * 2
    site.marks(HAM, "spam", "cy@example.net")
    site.marks(leaflet(2), "spam", "cy@example.net")
    assert [site.gets(HAM), site.gets(leaflet(30))] == ["tag marked_spam", "tag campaign"]
    site.marks(HAM, "ham")
    assert site.gets(HAM).startswith("accept")
    site.marks(BOT, "ham", "")
    assert site.gets(BOT, BOB) == "accept corrected"


def test_several_recipients_must_agree_and_learn_nothing_of_each_other(new_site):
    site = new_site()
    site.marks(STOLEN, "ham")
    site.marks(leaflet(1), "spam")
    shared = site.play(STOLEN, [ANN, BOB])
    assert (shared.verdict.action, shared.verdict.reason) == ("tag", "spam")
    assert "reason=spam;" in shared.fields_to_add()[0][1]
    assert site.gets(leaflet(1), ANN, BOB).startswith("accept")
    site.marks(leaflet(1), "spam", BOB)
    assert site.gets(leaflet(1), ANN, BOB) == "tag marked_spam"


def test_reputation_is_bounded_and_shared_hosts_earn_none(with_dns):
    def reputation(sender):
        scored = with_dns.play(sent_by(HAM, sender), [ANN], found=VOUCHED).scored
        return [part for part in scored.contributions if part[0].startswith("reputation")]

    for number in range(12):
        for domain in ("nag.example", "gmail.com"):
            with_dns.marks(sent_by(leaflet(number), f"n{number}@{domain}"), "spam", found=VOUCHED)
    [(name, log_odds, may_reject)] = reputation("new@nag.example")
    assert (name, 1.9 < log_odds <= 2, may_reject) == ("reputation:spf", True, False)
    assert reputation("new@gmail.com") == []


def test_a_trap_tags_near_copies_for_everyone_and_affects_no_other_recipient(new_site):
    site = new_site(traps=[TRAP])
    assert site.gets(leaflet(1), TRAP, ANN).startswith("accept")
    assert site.gets(BOT, TRAP, ANN) == "tag trap"
    assert [site.gets(leaflet(seed), BOB) for seed in range(2, 8)] == ["tag campaign"] * 6
    assert site.gets(made(mail.legitimate_sender, "newsletter")).startswith("accept")
    site.engine.runtime.load_state = LoadState(0.15)
    assert site.play(leaflet(9), [TRAP]).verdict.stage == "body"


def test_a_newsletter_copied_into_a_trap_is_still_delivered(new_site):
    site, real = new_site(traps=[TRAP]), leaflet(1)
    author = stored(real).envelope.sender
    site.gets(leaflet(1, mail.bot(random.Random(1))._replace(mailbox=author)), TRAP)
    assert site.gets(real).startswith("accept")
    assert site.gets(leaflet(2)) == "tag campaign"
    assert site.gets(leaflet(3, mail.legitimate_sender(random.Random(1)))).startswith("accept")


def test_a_mark_on_a_copy_does_not_tag_a_sender_of_training_ham(new_site):
    site = new_site()
    site.marks(leaflet(1), "spam")
    assert site.gets(leaflet(2)) == "tag campaign"
    assert site.gets(leaflet(3, mail.legitimate_sender(random.Random(1)))).startswith("accept")


def test_a_copied_newsletter_is_delivered_from_a_bulk_mailer_if_it_is_signed(new_site):
    site, author = new_site(traps=[TRAP], dns={"resolver": "127.0.0.1"}), "news@shop.example"
    site.gets(leaflet(1, mail.bot(random.Random(1))._replace(mailbox=author)), TRAP)
    signed = signed_by(sent_by(leaflet(2), author), "shop.example")
    assert site.gets(signed, found={"spf": "none", "dkim": "fail"}) == "tag campaign"
    assert site.gets(signed, found={"spf": "none", "dkim": "aligned"}).startswith("accept")
    site.engine.site.looks_up = False
    assert site.gets(signed).startswith("accept")
    assert site.gets(sent_by(leaflet(2), author)) == "tag campaign"


@pytest.mark.parametrize(
    "message",
    [
        re.sub(rb"Return-Path: <[^>]*", b"Return-Path: <", leaflet(1)),
        with_fields(leaflet(1), b"Auto-Submitted: auto-replied"),
        with_fields(leaflet(1), b"List-Post: <mailto:roses@club.example>"),
    ],
    ids=["bounce", "vacation reply", "list"],
)
def test_backscatter_and_list_mail_at_a_trap_are_no_campaign(message, new_site):
    site = new_site(traps=[TRAP])
    assert site.gets(message, TRAP) == "tag trap"
    assert site.gets(leaflet(2)).startswith("accept")


def test_without_its_memory_a_worker_only_tags(new_site):
    site = new_site()
    site.engine.runtime.memory.is_complete = False
    assert site.gets(BOT) == "tag memory_unavailable"


def test_switched_off_it_learns_nothing(new_site):
    site = new_site(memory={"enabled": False})
    site.writes(KIM)
    site.marks(HAM, "spam")
    assert site.store.memory.after(0)[0] == {}


def test_entries_expire_and_one_user_cannot_push_out_anothers(new_site):
    memory, day = new_site().store.memory, buckets.DAY
    flood = [
        entry(subjects.Subject(7, number.to_bytes(6)), "eve", "", Fact.WRITTEN, day, 9)
        for number in range(2000)
    ]
    theirs = entry(subjects.Subject(7, b"theirs"), ANN, "", Fact.WRITTEN, 0, 3)
    buckets.remember(memory, [theirs, *flood], day)
    assert (theirs in memory.entries(7), len(memory.entries(7))) == (True, 512)
    list(buckets.expire(memory, 4 * day, 4.001 * day))
    assert {kept.user for kept in memory.entries(7)} == {"eve"}


def test_a_short_text_has_no_fingerprint_and_any_script_has_one():
    assert fingerprint_of(["See the attached invoice."], ["text/plain"]) is None
    first = (
        "Ваш счёт будет заблокирован, если вы не подтвердите пароль сегодня до конца рабочего дня"
    )
    second = "Собрание жильцов состоится в четверг вечером во дворе, приходите вместе с соседями"
    one, copy, other = (
        fingerprint_of([text], ["text/plain"]) for text in (first, f"{first} ref-81723", second)
    )
    assert (one.is_near(copy.signature), one.is_near(other.signature)) == (True, False)
