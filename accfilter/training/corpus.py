"""Gathering labelled examples from mailboxes: leaving out what is not evidence, and sampling."""

import functools
import os
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from accfilter.errors import MailboxError
from accfilter.mail.folders import Role, role_of_message
from accfilter.mail.sources import Finder, Source, read_index
from accfilter.mail.stored import recover
from accfilter.networks import NetworkSet
from accfilter.parallel import ordered_map
from accfilter.training.examples import Example, example_of

MAX_MESSAGES = 30_000
_HEADER_BYTES = 16 * 1024

Progress = Callable[[str, int, int], None]
"""Called with the name of a task, the steps done and the steps in all."""


def no_progress(task: str, done: int, total: int) -> None:
    """Ignore progress."""


class Labelled(NamedTuple):
    source: Source
    is_spam: bool
    is_whole_account: bool = False
    """Its path was given as both ham and spam, so only the account's own filing tells which."""


@dataclass(frozen=True)
class Mailboxes:
    ham: Sequence[str] = ()
    spam: Sequence[str] = ()
    index: str | None = None
    index_range: slice = field(default_factory=lambda: slice(None))
    trusted: NetworkSet = field(default_factory=NetworkSet)
    max_messages: int = MAX_MESSAGES


@dataclass
class Corpus:
    examples: list[Example] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    """How many files or messages were left out, by reason."""


def gather(mailboxes: Mailboxes, progress: Progress = no_progress) -> Corpus:
    with Finder() as finder:
        return read(find(finder, mailboxes), mailboxes, progress)


def find(finder: Finder, mailboxes: Mailboxes) -> list[Labelled]:
    labelled = []
    if mailboxes.index is not None:
        entries = read_index(mailboxes.index, mailboxes.index_range)
        labelled += [Labelled(source, is_spam) for source, is_spam in entries]
    both = set(map(os.path.realpath, mailboxes.ham)) & set(map(os.path.realpath, mailboxes.spam))
    for is_spam, paths in ((False, mailboxes.ham), (True, mailboxes.spam)):
        for path in dict.fromkeys(paths):
            is_whole_account = os.path.realpath(path) in both
            labelled += (Labelled(found, is_spam, is_whole_account) for found in finder.find(path))
    # A spam folder may lie inside a ham folder under a name that we do not know.
    spam_places = {
        _place(item.source) for item in labelled if item.is_spam and not item.is_whole_account
    }
    return [item for item in labelled if item.is_spam or _place(item.source) not in spam_places]


def read(labelled: list[Labelled], mailboxes: Mailboxes, progress: Progress) -> Corpus:
    corpus = Corpus()
    wanted = []
    for item in labelled:
        # An mbox may be an export whose messages carry their own filing.
        is_open = item.source.role is Role.RECEIVED and item.is_whole_account
        if not is_open and (reason := _unwanted(item, item.source.role)):
            corpus.skipped[reason] += 1
        else:
            wanted.append(item)
    if len(wanted) > mailboxes.max_messages:
        sampled = _sample(wanted, mailboxes.max_messages, progress)
        corpus.skipped["beyond the sample"] = len(wanted) - len(sampled)
        wanted = sampled
    results = ordered_map(functools.partial(_read_one, mailboxes.trusted), wanted)
    for done, result in enumerate(results, 1):
        if isinstance(result, Example):
            corpus.examples.append(result)
        else:
            corpus.skipped[result] += 1
        progress("Reading mail", done, len(wanted))
    corpus.skipped.pop(_OTHER_CLASS, None)
    return corpus


_OTHER_CLASS = "read as the other class"


def _place(source: Source) -> tuple[str, tuple[int, int] | None]:
    return os.path.abspath(source.path), source.span


def _unwanted(item: Labelled, role: Role) -> str | None:
    if role is Role.NOT_EVIDENCE:
        return str(role.value)
    if item.is_whole_account:
        return _OTHER_CLASS if item.is_spam != (role is Role.JUNK) else None
    return "junk among the ham" if role is Role.JUNK and not item.is_spam else None


def _read_one(trusted: NetworkSet, item: Labelled) -> Example | str:
    try:
        mail = recover(item.source.read(), trusted)
    except MailboxError as error:
        return f"unreadable ({str(error).rpartition(': ')[2]})"
    if not mail.is_mail():
        return "not mail"
    role = role_of_message(mail.stored_block) or item.source.role
    return _unwanted(item, role) or example_of(item.source, mail, item.is_spam)


def _arrival_time(item: Labelled) -> float | None:
    """Return when a message came (0 if unknown), or None if it would not be used."""
    try:
        mail = recover(item.source.read(_HEADER_BYTES), NetworkSet())
    except MailboxError:
        return None
    role = role_of_message(mail.stored_block) or item.source.role
    return None if _unwanted(item, role) else mail.arrival_time() or 0.0


def _sample(items: list[Labelled], limit: int, progress: Progress) -> list[Labelled]:
    """Keep each class's newest mail, which is most like tomorrow's, and a spread of the rest."""
    dated: tuple[list[tuple[float, int]], ...] = ([], [])
    for index, arrived in enumerate(ordered_map(_arrival_time, items)):
        if arrived is not None:
            dated[items[index].is_spam].append((arrived, index))
        progress("Sampling", index + 1, len(items))
    kept = []
    for own, other in (dated, dated[::-1]):
        share = min(len(own), max(limit // 2, limit - len(other)))
        own.sort(reverse=True)
        newest = share * 2 // 3
        kept += own[:newest] + random.Random(0).sample(own[newest:], share - newest)
    return [items[index] for index in sorted(index for _, index in kept)]
