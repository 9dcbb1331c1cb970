"""The threats of identity and of block lists, and what lifts each."""

import dataclasses
import re

import pytest

from accfilter.common.errors import ConfigError
from accfilter.common.load import LoadState
from accfilter.config.loading import validated
from accfilter.model.features import senders
from accfilter.state.memory import buckets, names, subjects
from accfilter.state.memory.subjects import Fact
from accfilter.state.memory.teaching import entry
from tests.dialogue import deliver, engine_with
from tests.samples import HAM, stored, with_fields
from tests.test_memory import ANN, BOB, UNVOUCHED, VOUCHED, leaflet, new_site, sent_by  # noqa: F401

DNS = {"resolver": "127.0.0.1", "prior_cap": 0}
LISTS = {**DNS, "lists": {"zen": "zen.example", "dbl": {"zone": "dbl.example", "kind": "links"}}}
KIM = "kim@meridian-freight.example"
CLIENT_LISTED = {**VOUCHED, "block:zen": "listed"}


def letter(address, name="", fields="", sender=None):
    """Ham by every word of it."""
    author = f"From: {name} <{address}>".encode()
    message = re.sub(rb"From: .*", lambda _: author, sent_by(HAM, sender or address), count=1)
    return with_fields(message, fields.encode()) if fields else message


@pytest.fixture
def firm(new_site):  # noqa: F811
    def start(**settings):
        site = new_site(**{"dns": DNS, "own_names": ["Ann Lee", "Søren Müller"], **settings})
        site.writes(KIM, "jo@acme.example", "pat@gmail.com", "al@northwind.co.uk")
        return site

    return start


def threats(site, message, found=VOUCHED, to=(ANN,)):
    return " ".join(site.play(message, to, found=found).verdict.threats)


@pytest.mark.parametrize(
    "name",
    [
        *("Ann Lee", "ann lee", "Lee, Ann", "LEE Ann", "Dr. Ann M. Lee", "Ann Lee (CEO)", "AnnLee"),
        *("Ann Lee - Managing Director", "CEO Ann Lee", "Sales | Ann Lee", "A n n  L e e", "Ann.Lee"),
        *("Аnn Lее", "𝐀𝐧𝐧 𝐋𝐞𝐞", "An\u200bn Le\u2060e", "Ann 1ee", "ꓮnn Ꮮee", "Soren Muller"),
        *("Soeren Mueller", "\u202eeeL nnA"),
    ],
)  # fmt: skip
def test_a_name_is_known_however_it_is_spelt(name):
    assert names.keys_in(name) & (names.keys_of("Ann Lee") | names.keys_of("Søren Müller"))


@pytest.mark.parametrize(
    "name", ["Ann", "Mary Ann Lee", "Ann Leeson", "Lee Annis", "Ann Lee Jones"]
)
def test_another_name_is_not(name):
    assert not names.keys_in(name) & names.keys_of("Ann Lee")


def test_a_department_is_no_name_but_a_surname_may_be_a_departments():
    assert names.keys_of("Accounts Payable") == names.keys_of("Mail Delivery Subsystem") == set()
    assert names.keys_in("Ann Sales") & names.keys_of("Ann Sales")
    assert not names.keys_in("Ann") & names.keys_of("Ann Sales")


@pytest.mark.parametrize(
    ("address", "name", "found", "expected"),
    [
        ("boss@other.example", "Ann Lee", VOUCHED, "colleague"),
        ("boss@other.example", f'"{ANN}"', VOUCHED, "colleague"),
        ("boss@other.example", "Ann Lee via Sharebox", VOUCHED, "colleague"),
        ("no-reply@sharebox.example", "Ann Lee via Sharebox", VOUCHED, ""),
        ("no-reply@sharebox.example", "Ann Lee via Sharebox", UNVOUCHED, "colleague"),
        ("boss@other.example", "Ann Lee via Example", VOUCHED, "colleague"),
        ("tracker@acme.example", "Ann Lee", VOUCHED, ""),
        ("tracker@acme.example", "Ann Lee", UNVOUCHED, "colleague"),
        ("notifications@github.com", "Ann Lee", VOUCHED, ""),
        ("ann.lee@gmail.com", "Ann Lee", VOUCHED, "colleague"),
        ("pat@gmail.com", "Ann Lee", VOUCHED, ""),
        ("pat@gmail.com", "Ann Lee", UNVOUCHED, "colleague"),
        ("pat@gmail.com", "Ann Lee", {"spf": "unknown", "dkim": "none"}, ""),
        (ANN, "Ann Lee", VOUCHED, ""),
        (ANN, "Ann Lee", UNVOUCHED, "own_domain"),
        ("it@help.example.net", "", UNVOUCHED, "own_domain"),
        (ANN, "Ann Lee", {"spf": "unknown", "dkim": "none"}, ""),
        (ANN, "Ann Lee", {**UNVOUCHED, "arc": "pass"}, ""),
    ],
)
def test_a_borrowed_name_or_domain(firm, address, name, found, expected):
    assert threats(firm(), letter(address, name), found) == expected


@pytest.mark.parametrize("spf", ["pass", "unknown"])
def test_a_forgers_own_domain_vouches_for_nothing(firm, spf):
    forged = letter(ANN, sender="x@other.example")
    assert threats(firm(), forged, {"spf": spf, "dkim": "none"}) == "own_domain"


def test_a_bounce_from_our_provider_is_vouched_for_by_its_helo(firm):
    site = firm()
    bounce = re.sub(rb"Return-Path: .*", b"Return-Path: <>", letter("postmaster@example.net"))
    ours = re.sub(rb"Received: from \S+", b"Received: from out.example.net", bounce)
    assert [threats(site, ours), threats(site, ours, UNVOUCHED)] == ["", "own_domain"]
    assert threats(site, bounce) == "own_domain"


def test_a_sender_marked_as_ham_may_not_name_another_author(firm):
    site = firm()
    site.marks(letter("x@other.example"), "ham", found=VOUCHED)
    assert threats(site, letter(ANN, sender="x@other.example")) == "own_domain"


def test_a_list_known_from_training_vouches_but_not_its_neighbours(model):
    def gets(sender):
        post = letter("ceo@gmail.com", "Ann Lee", "List-Id: <talk.l.example>", sender)
        return deliver(engine_with(known, own_names=["Ann Lee"]), post)[1].threats

    envelope = stored(HAM).envelope
    sent = [envelope._replace(sender=name) for name in ("talk@l.example", "pat@gmail.com")]
    known = dataclasses.replace(
        model,
        list_hosts=frozenset([senders.subnet(envelope)]),
        ham_senders=frozenset(map(senders.fingerprint, sent)),
    )
    assert gets("talk@l.example") == ()
    assert gets("ceo@gmail.com") == gets("talk@other.example") == ("colleague",)


def test_without_look_ups_our_domain_is_still_not_taken_at_its_word(firm):
    assert threats(firm(dns={}), letter(ANN)) == "own_domain"


@pytest.mark.parametrize(
    ("domain", "real"),
    [
        *(
            (f"{label}.example", "meridian-freight.example")
            for label in (
                *("meridian-frieght", "meridianfreight", "meridian-freigt", "meridiann-freight"),
                *("rneridian-freight", "merldian-frelght", "meridian-fraight", "meri-dian-freight"),
                *("meridian.freight", "mеridian-frеight".encode("idna").decode()),
            )
        ),
        ("amce.example", "acme.example"),
        ("exmaple.net", "example.net"),
        ("examp1e.net", "example.net"),
    ],
)
def test_a_look_alike_is_named_with_what_it_looks_like(firm, domain, real):
    response = firm().play(letter(f"kim@{domain}"), [BOB], found=VOUCHED)
    whose = "which is yours" if real == "example.net" else "which you write to"
    assert (response.verdict.action, response.verdict.reason) == ("tag", "look_alike")
    assert domain in response.scored.why[0]
    assert response.scored.why[0].endswith(f" looks like {real}, {whose}.")
    assert ("X-Accfilter-Threat", "look_alike") in response.fields_to_add()
    assert real not in response.verdict_value()


@pytest.mark.parametrize(
    ("domain", "alone", "with_reply_elsewhere"),
    [
        ("northwind.com", "", "look_alike"),
        ("meridian-freight-billing.example", "", "look_alike"),
        ("meridian-freight.example.pay.example", "", "look_alike"),
        ("meridian-travel.example", "", ""),
        ("acne.example", "", ""),
        ("mail.meridian-freight.example", "", ""),
        ("ymail.com", "", ""),
    ],
)
def test_another_suffix_or_an_added_word_takes_a_second_sign(
    firm, domain, alone, with_reply_elsewhere
):
    site = firm()
    assert threats(site, letter(f"lee@{domain}")) == alone
    diverted = letter(f"lee@{domain}", fields="Reply-To: lee@other.example")
    assert threats(site, diverted) == with_reply_elsewhere


def test_a_long_name_a_name_with_accents_and_one_just_written_to(firm):
    site = firm(own_domains=["müller-bau.example"])
    fraud = letter("a@rnillimill-militaria-limited.example")
    assert threats(site, letter("a@muller-bau.example")) == "look_alike"
    site.writes("a@millimill-militaria-limited.example")
    assert threats(site, fraud) == "look_alike"
    assert threats(site, letter("a@southwlnd.example")) == ""
    site.writes("a@southwind.example")
    assert threats(site, letter("a@southwlnd.example")) == "look_alike"


def test_what_the_memory_learns_during_a_look_up_counts_for_that_message(firm):
    site = firm()

    def reason(message, meanwhile=None):
        return site.play(message, [ANN], found=VOUCHED, meanwhile=meanwhile).verdict.reason

    twin = "meridian-frieght.example"
    assert reason(letter(f"kim@{twin}"), lambda: site.writes(f"lee@{twin}")) == "ham"
    stranger = "new@elsewhere.example"
    offer = letter(stranger, "Ann Lee")
    assert reason(letter("x@elsewhere.example", "Ann Lee")) == "colleague"
    assert reason(offer, lambda: site.marks(offer, "ham", found=VOUCHED)) in ("ham", "corrected")
    site.marks(leaflet(1), "spam")
    assert reason(leaflet(2)) == "campaign"
    assert reason(leaflet(3), lambda: site.marks(leaflet(1), "ham")) == "ham"


def test_a_look_alike_in_reply_to(firm):
    diverted = letter(KIM, fields="Reply-To: kim@meridian-frieght.example")
    assert threats(firm(), diverted, UNVOUCHED) == "look_alike"


@pytest.mark.parametrize(
    "fraud", [letter("kim@meridian-frieght.example"), letter("boss@other.example", "Ann Lee")]
)
def test_a_reply_does_not_end_it_but_not_spam_does(firm, fraud):
    site, address = firm(), stored(fraud).envelope.sender
    threat = threats(site, fraud)
    site.writes(address)
    assert threat
    assert threats(site, with_fields(fraud, b"In-Reply-To: <1@example.net>")) == threat
    site.marks(fraud, "ham", found=VOUCHED)
    assert site.gets(fraud, found=VOUCHED).startswith("accept")
    assert threats(site, fraud, UNVOUCHED) == threats(site, fraud, to=[BOB]) == threat


def test_an_allowed_sender_lifts_it_only_when_authenticated(firm):
    site, fraud = (
        firm(allow={"senders": ["boss@other.example"]}),
        letter("boss@other.example", "Ann Lee"),
    )
    assert [threats(site, fraud, found) for found in (VOUCHED, UNVOUCHED)] == ["", "colleague"]


def test_a_correspondent_who_has_always_been_authenticated(firm):
    site, reply = firm(), letter(KIM, fields="In-Reply-To: <1@example.net>")
    assert threats(site, letter(KIM)) == ""
    # A thread's id leaks with one hacked mailbox, so it lifts nothing.
    assert site.gets(reply, found=UNVOUCHED) == "tag forged_correspondent"
    assert threats(site, letter(KIM), UNVOUCHED) == "forged_correspondent"
    assert threats(site, letter(KIM), {"spf": "unknown", "dkim": "none"}) == ""
    habits = [
        threats(site, letter("jo@acme.example"), found) for found in (UNVOUCHED, VOUCHED, UNVOUCHED)
    ]
    assert habits == ["", "", ""]


def test_not_spam_ends_it_for_a_correspondent_who_took_on_a_bulk_mailer(firm):
    site, news = firm(), letter(KIM, sender="bounce@sendgrid.net")
    assert [threats(site, letter(KIM)), threats(site, news)] == ["", "forged_correspondent"]
    site.marks(news, "ham", found=VOUCHED)
    assert threats(site, news) == ""


def test_only_a_list_that_a_user_writes_to_vouches(firm):
    site = firm()
    post = letter(ANN, "Ann Lee", "List-Post: <mailto:talk@l.example>", "talk-bounces@l.example")
    assert [threats(site, post), threats(site, post)] == ["own_domain"] * 2
    site.writes("talk@l.example")
    assert [threats(site, post), threats(site, post, UNVOUCHED)] == ["", "own_domain"]


def test_a_listed_client_is_refused_but_a_correspondent_only_tagged(firm, model):
    step, verdict = deliver(engine_with(model, dns=LISTS), HAM, found=CLIENT_LISTED)
    assert (step, verdict.action, verdict.threats) == ("mail", "reject", ("listed_client",))
    site = firm(dns=LISTS, allow={"senders": ["bill@other.example"]})
    assert site.gets(HAM, found=CLIENT_LISTED) == "reject listed_client"
    assert site.gets(HAM, found={**VOUCHED, "block:zen": "weak_50"}) == "accept ham"
    assert site.gets(letter(KIM), found=CLIENT_LISTED) == "tag listed_client"
    by_mailer = letter(KIM, sender="bounce@mailer.example")
    assert site.gets(by_mailer, found=CLIENT_LISTED) == "tag listed_client"
    assert site.gets(letter("bill@other.example"), found=CLIENT_LISTED).startswith("accept")
    assert site.gets(HAM, "postmaster@example.net", found=CLIENT_LISTED) == "tag listed_client"


def test_a_listed_link_is_tagged_from_a_correspondent_too(firm):
    found = {**VOUCHED, "links:dbl": "listed"}
    assert firm(dns=LISTS).gets(letter(KIM), found=found) == "tag listed_link"


@pytest.mark.parametrize("load", [LoadState(0), LoadState(0.15, is_overloaded=True)])
def test_no_budget_lowers_a_threat(model, load):
    engine = engine_with(model, load, dns=LISTS, own_names=["Ann Lee"])
    verdict = deliver(engine, letter("boss@other.example", "Ann Lee"), found=VOUCHED)[1]
    assert (verdict.action, verdict.threats) == ("tag", ("colleague",))
    assert verdict.stage != "body" or load.is_overloaded
    assert deliver(engine, HAM, found={**VOUCHED, "links:dbl": "listed"})[1].action == "tag"
    assert deliver(engine, HAM, found=CLIENT_LISTED)[1].action == "reject"


@pytest.mark.parametrize(
    ("response", "mode", "fields", "expected"),
    [
        ("reject", "enforce", "", "reject"),
        ("reject", "enforce", "List-Id: <a.example>", "tag"),
        ("reject", "tag", "", "tag"),
        ("reject", "observe", "", "accept"),
        ("Off", "enforce", "", "accept"),
        (False, "enforce", "", "accept"),
    ],
)
def test_the_postmaster_chooses_the_response(model, response, mode, fields, expected):
    engine = engine_with(model, mode=mode, own_names=["Ann Lee"], threats={"colleague": response})
    assert deliver(engine, letter("boss@other.example", "Ann Lee", fields))[1].action == expected


def test_a_response_that_cannot_work_is_an_error():
    with pytest.raises(ConfigError, match=r"threats\.program needs a quarantine"):
        validated({"threats": {"program": "quarantine"}, "store": {"quarantine_days": 0}})
    with pytest.raises(ConfigError, match=r"threats\.dmarc: tag"):
        validated({"dns": {"dmarc": "tag"}})


def test_domains_stored_by_an_earlier_release_are_guarded(firm):
    site = firm()
    hashed = entry(subjects.domain("southwind.example"), ANN, "", Fact.WRITTEN, 2e9, 1)
    buckets.remember(site.store.memory, [hashed], 0)
    site.sync()
    assert threats(site, letter("a@southwlnd.example")) == "look_alike"
