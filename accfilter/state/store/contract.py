"""The repositories that every store offers, and the types of their rows.

Calls block, so the daemon makes them from a thread of their own. Each raises StoreError if the
store cannot be used. A damaged record is no such error: it is read as missing, and `Store.damage`
reports it by name.
"""

import abc
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from isal import isal_zlib

from accfilter.common.errors import StoreError
from accfilter.state.store.damage import Damage, whole
from accfilter.state.store.query import ANY_THREAT, Outcome, Query, Record, without_other_verdicts

_DELETES_A_BATCH = 20

Mark = tuple[str, float]
"""A key, and when it expires."""
Batches = Iterator[None]
"""Long work that does one short transaction at each step, and nothing unless it is iterated."""


@dataclass(frozen=True)
class Row:
    """Describes some content. Each field is a column; a new one needs a default, and no migration."""

    key: str
    time: float
    size: int

    is_compressed: ClassVar[bool] = False
    """For content that soon expires, compressing costs more than it saves."""

    def as_json(self) -> dict[str, Any]:
        """Return the fields after `size`, as Redis and backups hold them."""
        return {_json_name(column.name): getattr(self, column.name) for column in fields(self)[3:]}

    @classmethod
    def from_json(cls, key: str, time: float, size: int, values: dict[str, Any]) -> Self:
        names = [column.name for column in fields(cls)[3:] if _json_name(column.name) in values]
        return cls(key, time, size, **{name: values[_json_name(name)] for name in names})

    def checked(self) -> Self:
        """Return a row that has been read, or raise ValueError if it is damaged."""
        return self

    def packed(self, content: bytes) -> bytes:
        """ISA-L writes zlib's format several times faster, but has no level that only stores."""
        return isal_zlib.compress(content, 1) if self.is_compressed else zlib.compress(content, 0)


def _json_name(name: str) -> str:
    return "pardon" if name == "allow_entry" else name  # It is stored under this name.


@dataclass(frozen=True)
class KeptMail(Row):
    """A quarantined message or an audit sample, under its verdict's id."""

    record: Record
    state: str | None = None
    """How far its release has got."""
    released_to: list[str] | None = None

    def as_json(self) -> dict[str, Any]:
        given = {name: value for name, value in super().as_json().items() if value is not None}
        return {**given.pop("record"), **given}

    @classmethod
    def from_json(cls, key: str, time: float, size: int, values: dict[str, Any]) -> Self:
        record = dict(values)
        state, released_to = record.pop("state", None), record.pop("released_to", None)
        return cls(key, time, size, record, state, released_to)

    def checked(self) -> Self:
        whole(self.record)
        return self


@dataclass(frozen=True)
class Label(Row):
    """A person's word that a message is ham or spam."""

    label: str
    user: str = ""
    allow_entry: str | None = None
    """The pardon that an earlier release learned from it, which is migrated into the memory."""
    evidence: dict[str, str] = field(default_factory=dict)
    buckets: list[int] = field(default_factory=list)
    """Those of the memory's buckets that have entries learned from it."""
    has_content: bool = True
    """If only the envelope was kept, there is nothing to train on."""
    by: str | None = None
    """Which postmaster gave it, if it is the site's and they signed in by name."""

    is_compressed = True

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in super().as_json().items() if name != "by" or value}


@dataclass(frozen=True)
class TrainingMail(Row):
    """A message of the first training set."""

    label: str
    category: str = ""
    evidence: dict[str, str] = field(default_factory=dict)
    tags: list[str] | None = None
    """None if the set was kept with no tags at all."""

    is_compressed = True


@dataclass(frozen=True)
class Extract(Row):
    """What training could use of a delivered message, under its verdict's id."""

    is_compressed = True


@dataclass(frozen=True)
class StoredExample(Row):
    """A labelled message for training. Its time is when it was stored."""

    label: str
    origin: str
    """How it got its label."""
    arrived: float = 0.0
    user: str = ""
    category: str = ""
    evidence: dict[str, str] = field(default_factory=dict)
    tags: list[str] | None = None
    """None if nobody has said which it has."""

    is_compressed = True


@dataclass(frozen=True)
class SharedModel(Row):
    id: str


@dataclass(frozen=True)
class Credential(Row):
    """A sign-in link or a session of the console. Its key is a hash of the secret."""

    kind: str
    user: str
    """Empty for the postmaster."""
    expires: float


@dataclass(frozen=True)
class AuditEntry(Row):
    """Something that a person did in the console."""

    user: str
    text: str
    undo: list[list[str]] = field(default_factory=list)
    """The steps that would take it back."""


R = TypeVar("R", bound=Row)


class Table(abc.ABC, Generic[R]):
    """Rows of one type, each with its content."""

    name: str
    row_type: type[R]

    @abc.abstractmethod
    def put(self, entries: Iterable[tuple[R, bytes]], replaces: bool = True) -> None:
        """Add rows. One whose key is taken replaces that row, or else is left out."""

    @abc.abstractmethod
    def get(self, key: str) -> R | None: ...

    @abc.abstractmethod
    def content(self, key: str) -> bytes | None: ...

    @abc.abstractmethod
    def rows(self) -> list[R]:
        """Return every row, newest first."""

    def keys_by_age(self) -> list[str]:
        """Return every key, oldest first."""
        return [key for _, _, key in self._sizes()][::-1]

    @abc.abstractmethod
    def keys_starting(self, digits: str) -> list[str]:
        """Return the keys that start with these hexadecimal digits, without reading other rows."""

    def having(self, column: str, value: str) -> list[R]:
        return [row for row in self.rows() if getattr(row, column) == value]

    @abc.abstractmethod
    def update(self, old: R, new: R) -> bool:
        """Change a row, unless someone else has changed it since `old` was read."""

    @abc.abstractmethod
    def delete(self, keys: Iterable[str]) -> None: ...

    @abc.abstractmethod
    def _sizes(self) -> Iterable[tuple[float, int, str]]:
        """Yield each row's time, size and key, newest first. Whole rows could fill the memory."""

    def latest_time(self) -> float:
        return next((time for time, _, _ in self._sizes()), 0.0)

    def purge(self, before: float, most_bytes: int) -> Batches:
        """Delete what is too old, and then the oldest of what does not fit."""
        total, unwanted = 0, []
        for time, size, key in self._sizes():
            total += size
            if time < before or total > most_bytes:
                unwanted.append(key)
        for start in range(0, len(unwanted), _DELETES_A_BATCH):
            self.delete(unwanted[start : start + _DELETES_A_BATCH])
            yield


class History(abc.ABC):
    """Verdicts' records. Each comes back whole, with any keys that the store does not know."""

    @abc.abstractmethod
    def add(self, records: Sequence[Record]) -> None:
        """Add up to 1,000 records. One with the id and action of an earlier one replaces it."""

    @abc.abstractmethod
    def delete(self, records: Sequence[Record]) -> None:
        """Delete records, and what the index has of them."""

    @abc.abstractmethod
    def search(self, query: Query) -> Iterator[Record]:
        """Yield the records that match, newest first."""

    def everything(self) -> Iterator[Record]:
        """Yield every record, in any order, whatever has become of the index."""
        return self.search(Query())

    @abc.abstractmethod
    def outcomes(self, query: Query) -> Counter[Outcome]: ...

    def summary(self, query: Query) -> Counter[Outcome]:
        """Count by our own verdict, whatever another filter said."""
        return without_other_verdicts(self.outcomes(query))

    def threats(self, query: Query) -> Counter[tuple[str, Outcome]]:
        """Count each threat by our own verdict. A message with two counts for both."""
        return Counter(
            (name, (record["verdict"], record["stage"], record["action"]))
            for record in self.search(replace(query, threat=query.threat or ANY_THREAT))
            for name in record["threats"]
        )

    @abc.abstractmethod
    def purge(self, before: float) -> Batches: ...

    def meaning(self, query: Query, term: str) -> Query:
        return query.with_term(term, self.search)

    def amend(self, verdict_id: str, **changes: object) -> None:
        """Set keys in a message's records, if the history still has any."""
        if records := [record | changes for record in self.search(Query(id=verdict_id))]:
            self.add(records)


class MarkLog(abc.ABC):
    """Keys that expire, in the order they were set, so that each daemon can keep a copy."""

    @abc.abstractmethod
    def set(self, marks: Iterable[Mark]) -> None: ...

    @abc.abstractmethod
    def after(self, cursor: int) -> tuple[list[Mark], int]:
        """Return the marks set since `cursor`, which starts at 0, and the next cursor."""

    @abc.abstractmethod
    def purge(self, before: float) -> Batches: ...


class Entry(NamedTuple):
    """One thing that is remembered, under the hash of what it is about."""

    bucket: int
    key: bytes
    user: str
    origin: str
    """The label or the login that taught it."""
    value: bytes
    time: float
    expires: float

    @property
    def identity(self) -> tuple[bytes, str, str]:
        return self.key, self.user, self.origin


Revision = Callable[[list[Entry]], tuple[list[Entry], bytes]]
"""From a bucket's entries to those that it is to hold, and their summary."""
Summaries = dict[int, bytes]


class Memory(abc.ABC):
    """Entries in buckets. Each bucket has a summary, of which every daemon keeps a copy."""

    @abc.abstractmethod
    def buckets(self) -> list[int]:
        """Return those that have entries."""

    @abc.abstractmethod
    def entries(self, bucket: int) -> list[Entry]: ...

    @abc.abstractmethod
    def revise(self, bucket: int, revision: Revision) -> None:
        """Change a bucket and its summary at once. `revision` may be called more than once."""

    @abc.abstractmethod
    def after(self, cursor: int) -> tuple[Summaries, int]:
        """Return the summaries changed since `cursor`, which starts at 0, and the next cursor."""


class Store(abc.ABC):
    name: str
    """Where it is, without any password."""
    damage: Damage
    is_shared = False
    """Whether other hosts may use it too."""

    def __init__(self, history: History, marks: MarkLog, memory: Memory) -> None:
        self.history, self.marks, self.memory = history, marks, memory
        self.quarantine = self._table("quarantine", KeptMail)
        self.samples = self._table("samples", KeptMail)
        self.labels = self._table("corrections", Label)
        self.first_set = self._table("first_set", TrainingMail)
        self.extracts = self._table("extracts", Extract)
        self.examples = self._table("examples", StoredExample)
        self.models = self._table("models", SharedModel)
        self.credentials = self._table("credentials", Credential)
        self.audit = self._table("audit", AuditEntry)

    @property
    def tables(self) -> dict[str, Table[Any]]:
        return {table.name: table for table in vars(self).values() if isinstance(table, Table)}

    @abc.abstractmethod
    def _table(self, name: str, row_type: type[R]) -> Table[R]: ...

    def snapshot(self) -> AbstractContextManager[object]:
        """Within it, reads see the store as it was at one moment, if this kind of store can."""
        return nullcontext()

    def durably(self) -> AbstractContextManager[object]:
        """Within it, each write outlasts a power cut, if this kind of store can be asked for that."""
        return nullcontext()

    def generation(self) -> object:
        """Return a value that changes whenever the store may have gone back to an older state.

        A reader that keeps a copy must then start again from cursor 0.
        """
        return None

    def require_lasting(self) -> None:  # noqa: B027 - Only a server can be set to forget.
        """Raise StoreError if the store may drop data by itself."""

    def latest_time(self) -> float:
        """Return when mail or a label was last stored, or 0."""
        newest = next(self.history.search(Query()), {"time": 0.0})
        tables = self.quarantine, self.labels, self.examples
        return float(max(newest["time"], *(table.latest_time() for table in tables)))

    @abc.abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def require_known_format(name: str, version: int, newest: int) -> None:
    if version > newest:
        raise StoreError(
            f"the store {name} was written by a newer accfilter (format {version}; this release "
            f"reads up to {newest}); upgrade accfilter"
        )
