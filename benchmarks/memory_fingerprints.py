"""What fingerprints match: a campaign's later copies, and ham that they should not.

Every message is taught as a trap's, which acts for the whole site. There is no DNS, so the guards
see only a client's name, the results recorded at delivery, and the signatures that a message claims.
"""

import random
import re
import string
from collections import Counter, defaultdict
from typing import NamedTuple

from accfilter.checks import lessons
from accfilter.checks.recall import Recall
from accfilter.common.networks import NetworkSet
from accfilter.config.settings import Settings
from accfilter.corpus.sources import read_index
from accfilter.corpus.stored import recover
from accfilter.evidence.recorded import recorded_results
from accfilter.filter.engine import Engine
from accfilter.message.envelope import Envelope
from accfilter.message.headers import Header
from accfilter.message.message import BODY, Message
from accfilter.model import modelfile
from accfilter.state.memory import buckets
from accfilter.state.memory.fingerprints import Fingerprint, fingerprint_of
from accfilter.state.memory.sender import sender_of
from accfilter.state.store.contract import Memory
from benchmarks import common
from models import today

_STRANGER = Envelope("198.18.0.1", "", "bot", "bot@stranger.example")
_VARIED_MESSAGES = 2000


class Sample(NamedTuple):
    message: Message
    fingerprint: Fingerprint | None
    arrived: float


def _sample(mail):
    message = Message(mail.envelope, mail.header_block, mail.body)
    message.evidence, content = recorded_results(mail), message.content
    fingerprint = fingerprint_of(content.texts, content.text_types)
    return Sample(message, fingerprint, mail.arrival_time() or 0)


class Traps(Memory):
    """A memory that needs no store, and an engine that reads it."""

    def __init__(self, model):
        self._engine, self._entries = Engine(model, Settings()), {}
        self.index = self._engine.runtime.memory

    def buckets(self):
        return list(self._entries)

    def entries(self, bucket):
        return self._entries.get(bucket, [])

    def revise(self, bucket, revision):
        self._entries[bucket], summary = revision(self.entries(bucket))
        self.index.update({bucket: summary})

    def after(self, cursor):
        return self.index.summaries, cursor

    def take(self, message):
        taught = lessons.of_trap(self._arrived(message), self._engine.site)(None)
        buckets.remember(self, taught, self._engine.runtime.clock())

    def near(self, sample):
        """Return the signatures that it matches, before any guard."""
        found = self.index.near_copies(sample.fingerprint) if sample.fingerprint else ()
        return {signature for _, signature in found}

    def tags(self, sample):
        site = self._engine.site
        return bool(Recall(self._arrived(sample.message), site).word(site.anyone.codes))

    def _arrived(self, message):
        message.id, message.time = str(id(message)), self._engine.runtime.clock()
        message.reach(BODY, is_complete=True)
        return message


def _sources(given):
    """Return the ham and the spam, each by source and in order of arrival."""
    found, relays = (defaultdict(list), defaultdict(list)), NetworkSet([common.TREC_RELAYS])
    for number, (source, is_spam) in enumerate(read_index(given.index, slice(given.stop))):
        mail = recover(source.read(), relays)
        # The model has been trained on the first ham, and the guards know its senders.
        is_counted = number >= common.TREC_TRAINING and not common.is_mislabelled(
            _Named(source, Header(mail.header_block).subject)
        )
        if is_spam or is_counted:
            found[is_spam]["TREC"].append(_sample(mail))
    others = {"spamassassin/ham": False, "spamassassin/spam": True} | today.SOURCES
    for name, is_spam in others.items():
        mails = (recover(raw, NetworkSet()) for raw in today.messages(given.corpora, name))
        found[is_spam][name] = sorted(map(_sample, mails), key=lambda message: message.arrived)
    return found


class _Named(NamedTuple):
    source: object
    subject: str


def _share(count, total):
    return f"{count:,} ({count / total:.1%})"


def later_copies(model, spam):
    rows = []
    for name, messages in spam.items():
        traps, counts = Traps(model), Counter()
        for sample in messages:
            counts.update(
                has=bool(sample.fingerprint), near=bool(traps.near(sample)), tag=traps.tags(sample)
            )
            traps.take(sample.message)
        total = len(messages)
        rows.append((name, f"{total:,}", *(_share(count, total) for count in counts.values())))
    header = ("Spam", "messages", "with a fingerprint", "near an earlier one", "after the guards")
    common.table("Spam against the earlier spam of its source", header, rows)


def _random_word(dice, alphabet=string.ascii_lowercase):
    return "".join(dice.choices(alphabet, k=dice.randint(4, 9)))


def _with_words_replaced(dice, text, count):
    words = text.split()
    for place in dice.sample(range(len(words)), min(count, len(words))):
        words[place] = _random_word(dice)
    return " ".join(words)


def _personalised(dice, text):
    text = re.sub(r"\d+", lambda _: _random_word(dice, string.digits), text)
    text = re.sub(r"://[\w.-]+", lambda _: f"://{_random_word(dice)}.example", text)
    name, reference = _random_word(dice), f"{_random_word(dice)}{dice.getrandbits(32)}"
    return f"Dear {name} {_random_word(dice)}, {text} Sent to {name}@example.org, id {reference}"


_VARIATIONS = {
    "a name, every number and every host": _personalised,
    "the same, and 3 words": lambda dice, text: _with_words_replaced(
        dice, _personalised(dice, text), 3
    ),
    "5% of the words": lambda dice, text: _with_words_replaced(dice, text, len(text.split()) // 20),
    "10% of the words": lambda dice, text: _with_words_replaced(
        dice, text, len(text.split()) // 10
    ),
    "20% of the words": lambda dice, text: _with_words_replaced(dice, text, len(text.split()) // 5),
    "100 random words added": lambda dice, text: " ".join(
        [text, *(_random_word(dice) for _ in range(100))]
    ),
}


def variations(spam):
    dice = random.Random(0)
    distinct = {
        sample.fingerprint.signature: sample
        for each in spam.values()
        for sample in each
        if sample.fingerprint
    }
    chosen, rows = dice.sample(list(distinct.values()), _VARIED_MESSAGES), []
    for name, vary in _VARIATIONS.items():
        matched = 0
        for message, original, _ in chosen:
            texts = [vary(dice, text) for text in message.content.texts]
            if copy := fingerprint_of(texts, message.content.text_types):
                is_found = not set(copy.bands).isdisjoint(original.bands)
                matched += is_found and copy.is_near(original.signature)
        rows.append((name, f"{matched / len(chosen):.1%}"))
    common.table(f"{len(chosen):,} distinct spam texts, varied", ("Changed", "still matched"), rows)


def ham_against_spam(model, ham, spam):
    traps = Traps(model)
    for messages in spam.values():
        for sample in messages:
            traps.take(sample.message)
    rows = []
    for name, messages in ham.items():
        near = list(filter(traps.near, messages))
        rows.append((name, f"{len(messages):,}", len(near), sum(map(traps.tags, near))))
    title = f"Ham against all {sum(map(len, spam.values())):,} spam"
    common.table(title, ("Ham", "messages", "near a spam", "after the guards"), rows)


def _copied(message):
    """A spammer keeps the From and the body, but cannot have the client or the signature."""
    author = sender_of(message).author
    copy = Message(_STRANGER, f"\nFrom: {author}".encode())
    copy.content = message.content
    return copy


def ham_against_ham(model, ham):
    rows = []
    for name, messages in ham.items():
        copied, real, counts, domains = Traps(model), Traps(model), Counter(), defaultdict(set)
        for sample in messages:
            domain = sender_of(sample.message).author_domain
            near = {each for signature in copied.near(sample) for each in domains[signature]}
            counts.update(same=domain in near, other=bool(near - {domain}))
            counts.update(copied=copied.tags(sample), real=real.tags(sample))
            copied.take(_copied(sample.message))
            real.take(sample.message)
            if sample.fingerprint:
                domains[sample.fingerprint.signature].add(domain)
        rows.append((name, f"{len(messages):,}", *counts.values()))
    header = (
        *("Ham", "messages", "near its own domain's", "near another domain's"),
        *("tagged, if strangers copied all to a trap", "tagged, if all reached a trap itself"),
    )
    common.table("Ham against the earlier ham of its source", header, rows)


def run(given):
    model, (ham, spam) = modelfile.load(common.trec_model(given)), _sources(given)
    later_copies(model, spam)
    variations(spam)
    ham_against_spam(model, ham, spam)
    ham_against_ham(model, ham)
