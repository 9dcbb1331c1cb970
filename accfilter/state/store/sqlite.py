"""The store of one host: a single SQLite file that only its owner can read."""

import contextlib
import dataclasses
import io
import itertools
import json
import time
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from accfilter.common.files import hand_to_owner_of_folder, remove_staged, staged
from accfilter.common.verdict import DELIVERIES
from accfilter.state.store import contract, sqlite_file
from accfilter.state.store.contract import Batches, Entry, Mark, R, Revision, Summaries
from accfilter.state.store.damage import Damage, record_from
from accfilter.state.store.query import (
    WORD_STARTS,
    Outcome,
    Query,
    Record,
    escaped,
    outcome,
    search_columns,
    to_json,
)
from accfilter.state.store.sqlite_file import BATCH, DamagedFileError, Database

_FORMAT = 2
_CONTENTS_A_BATCH = 20
# With one row, the GIL would change hands for each. With many, memory would grow, since a statement
# of each length is cached, along with its last values.
_ROWS_A_STATEMENT = 20
# Whatever a file lacks is created when it is opened, so an addition needs no new format.
_SCHEMA = (
    "TABLE IF NOT EXISTS marks"
    " (turn INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT UNIQUE, expires REAL)",
    "TABLE IF NOT EXISTS memory (bucket INTEGER, key BLOB, user TEXT, origin TEXT, value BLOB,"
    " time REAL, expires REAL, PRIMARY KEY (bucket, key, user, origin)) WITHOUT ROWID",
    "TABLE IF NOT EXISTS memory_summaries"
    " (turn INTEGER PRIMARY KEY AUTOINCREMENT, bucket INTEGER UNIQUE, summary BLOB)",
    "TABLE IF NOT EXISTS history (id TEXT, time REAL, verdict TEXT, stage TEXT, action TEXT,"
    " client TEXT, queue_id TEXT, addresses TEXT, record TEXT, UNIQUE (id, action))",
    # Each holds every column that a query tests, so only the records that match are read.
    "INDEX IF NOT EXISTS history_by_time ON history (time, action, client, queue_id, addresses)",
    "INDEX IF NOT EXISTS history_by_outcome"
    " ON history (verdict, stage, action, time, client, queue_id, addresses)",
)
# The column type for each type of field. Any other is held as JSON.
_COLUMN_TYPES: dict[object, str] = {str: "TEXT", str | None: "TEXT", int: "INTEGER", float: "REAL"}


class _History(contract.History):
    def __init__(self, db: Database, damage: Damage) -> None:
        self._db, self._damage = db, damage

    def add(self, records: Sequence[Record]) -> None:
        rows = [(r["id"], r["time"], *outcome(r), *search_columns(r), to_json(r)) for r in records]
        with self._db.transaction():
            for start in range(0, len(rows), _ROWS_A_STATEMENT):
                some = rows[start : start + _ROWS_A_STATEMENT]
                self._db.run(
                    "INSERT OR REPLACE INTO history (id, time, verdict, stage, action, client,"
                    " queue_id, addresses, record) VALUES "
                    + ",".join(["(?,?,?,?,?,?,?,?,?)"] * len(some)),
                    *itertools.chain.from_iterable(some),
                )

    def delete(self, records: Sequence[Record]) -> None:
        for start in range(0, len(records), BATCH):
            keys = [(record["id"], record["action"]) for record in records[start : start + BATCH]]
            with self._db.transaction() as db:
                db.executemany("DELETE FROM history WHERE id = ? AND action = ?", keys)

    def search(self, query: Query) -> Iterator[Record]:
        for key, text in self._select("id, record", query, "history_by_time", "ORDER BY time DESC"):
            record = self._damage.read("history", key, record_from, text)
            if record and query.has_words_in(record):
                yield record

    def outcomes(self, query: Query) -> Counter[Outcome]:
        if query.words:
            return Counter(map(outcome, self.search(query)))
        columns = "verdict, stage, action"
        rows = self._select(
            f"{columns}, count(*)", query, "history_by_outcome", f"GROUP BY {columns}"
        )
        return Counter({row[:3]: row[3] for row in rows})

    def _select(self, columns: str, query: Query, index: str, ending: str) -> Iterator[Any]:
        tests: list[tuple[str, Sequence[object]]] = [
            ("time BETWEEN ? AND ?", (query.since, query.until))
        ]
        for column, value in (
            ("id", query.id),
            ("queue_id", query.queue_id),
            ("action", query.action),
        ):
            if value is not None:
                tests.append((f"{column} = ?", [escaped(value)]))
        if verdicts := query.verdicts:
            tests.append((f"verdict IN ({', '.join('?' * len(verdicts))})", verdicts))
            index = "history_by_outcome"
        if query.would_reject:
            tests.append(("action IN (?, ?)", [action.value for action in DELIVERIES]))
        if query.client is not None:
            tests.append(("client GLOB ?", [f"{query.client_prefix}*"]))
        for texts in query.needed_texts:
            tests.append((" OR ".join(["instr(addresses, ?)"] * len(texts)), texts))
        for start, whole in query.word_starts:
            # `instr` is the quicker, and leaves few rows for the glob.
            test = "instr(addresses, ?) AND addresses GLOB ?" + " OR instr(addresses, ?)" * bool(
                whole
            )
            tests.append((test, [start, f"*{WORD_STARTS}{start}*", *[whole] * bool(whole)]))
        source = "history" if query.id else f"history INDEXED BY {index}"
        where = " AND ".join(f"({test})" for test, _ in tests)
        return self._db.stream(
            f"SELECT {columns} FROM {source} WHERE {where} {ending}",
            *(value for _, values in tests for value in values),
        )

    def purge(self, before: float) -> Batches:
        return self._db.purge("history", "time", before)


class _MarkLog(contract.MarkLog):
    def __init__(self, db: Database) -> None:
        self._db = db

    def set(self, marks: Iterable[Mark]) -> None:
        with self._db.transaction() as db:
            db.executemany("INSERT OR REPLACE INTO marks (key, expires) VALUES (?, ?)", marks)

    def after(self, cursor: int) -> tuple[list[Mark], int]:
        rows = self._db.run(
            "SELECT key, expires, turn FROM marks WHERE turn > ? ORDER BY turn", cursor
        )
        return [row[:2] for row in rows], rows[-1][2] if rows else cursor

    def purge(self, before: float) -> Batches:
        return self._db.purge("marks", "expires", before)


class _Memory(contract.Memory):
    def __init__(self, db: Database) -> None:
        self._db = db

    def buckets(self) -> list[int]:
        return [bucket for (bucket,) in self._db.run("SELECT DISTINCT bucket FROM memory")]

    def entries(self, bucket: int) -> list[Entry]:
        return list(map(Entry._make, self._db.run("SELECT * FROM memory WHERE bucket = ?", bucket)))

    def revise(self, bucket: int, revision: Revision) -> None:
        with self._db.transaction() as db:
            old = self.entries(bucket)
            new, summary = revision(old)
            db.executemany(
                "DELETE FROM memory WHERE (bucket, key, user, origin) = (?, ?, ?, ?)",
                [entry[:4] for entry in set(old).difference(new)],
            )
            db.executemany("INSERT INTO memory VALUES (?,?,?,?,?,?,?)", set(new).difference(old))
            known = self._db.run("SELECT summary FROM memory_summaries WHERE bucket = ?", bucket)
            if summary != (known[0][0] if known else b""):
                db.execute("REPLACE INTO memory_summaries VALUES (NULL, ?, ?)", (bucket, summary))

    def after(self, cursor: int) -> tuple[Summaries, int]:
        rows = self._db.run("SELECT * FROM memory_summaries WHERE turn > ? ORDER BY turn", cursor)
        return {bucket: summary for _, bucket, summary in rows}, rows[-1][0] if rows else cursor


class _Table(contract.Table[R]):
    def __init__(self, db: Database, damage: Damage, name: str, row_type: type[R]) -> None:
        self._db, self._damage, self.name, self.row_type = db, damage, name, row_type
        self._types = {
            field.name: _COLUMN_TYPES.get(field.type, "JSON")
            for field in dataclasses.fields(row_type)
        }
        self._columns, self._places = ", ".join(self._types), ", ".join("?" * len(self._types))
        if self._missing_columns():
            with db.transaction():  # They are listed again, since another process may be first.
                columns = ", ".join(f"{column} {kind}" for column, kind in self._types.items())
                db.run(f"CREATE TABLE IF NOT EXISTS {name} ({columns}, content BLOB, UNIQUE (key))")
                for column in self._missing_columns():
                    db.run(f"ALTER TABLE {name} ADD COLUMN {column} {self._types[column]}")
        db.run(f"CREATE INDEX IF NOT EXISTS {name}_by_time ON {name} (time, size, key)")

    def _missing_columns(self) -> list[str]:
        present = {row[1] for row in self._db.run(f"PRAGMA table_info({self.name})")}
        return [column for column in self._types if column not in present]

    def _values(self, row: R) -> list[object]:
        values = ((getattr(row, column), kind) for column, kind in self._types.items())
        return [
            to_json(value) if kind == "JSON" and value is not None else _bindable(value)
            for value, kind in values
        ]

    def _row(self, values: Sequence[Any]) -> R:
        """A NULL, as in a column that is newer than the row, gives the field's default."""
        given: dict[str, Any] = {
            column: json.loads(str(value)) if kind == "JSON" else _unbound(value)
            for (column, kind), value in zip(self._types.items(), values, strict=True)
            if value is not None
        }
        return self.row_type(**given).checked()

    def _select(self, ending: str, *values: object) -> list[R]:
        statement = f"SELECT {self._columns} FROM {self.name} {ending}"
        found = self._db.stream(statement, *values)
        rows = (self._damage.read(self.name, cells[0], self._row, cells) for cells in found)
        return list(filter(None, rows))

    def insert(self, packed: Iterable[tuple[R, bytes]], replaces: bool = True) -> None:
        statement = (
            f"INSERT OR {'REPLACE' if replaces else 'IGNORE'} INTO {self.name}"
            f" ({self._columns}, content) VALUES ({self._places}, ?)"
        )
        rows = [(*self._values(row), content) for row, content in packed]
        with self._db.transaction() as db, self._db.explained():
            db.executemany(statement, rows)

    def put(self, entries: Iterable[tuple[R, bytes]], replaces: bool = True) -> None:
        self.insert(((row, row.packed(content)) for row, content in entries), replaces)

    def get(self, key: str) -> R | None:
        return next(iter(self.having("key", key)), None)

    def content(self, key: str) -> bytes | None:
        try:
            rows = self._db.run(f"SELECT content FROM {self.name} WHERE key = ?", _bindable(key))
        except DamagedFileError:  # A long message lies in a chain of pages, which may be broken.
            self._damage.note(self.name, key)
            return None
        return self._damage.read(self.name, key, zlib.decompress, rows[0][0]) if rows else None

    def rows(self) -> list[R]:
        return self._select("ORDER BY time DESC, rowid")

    def having(self, column: str, value: str) -> list[R]:
        return self._select(f"WHERE {column} = ? ORDER BY time DESC", _bindable(value))

    def keys_starting(self, digits: str) -> list[str]:
        found = self._db.run(f"SELECT key FROM {self.name} WHERE key GLOB ?", f"{digits}*")
        return [key for (key,) in found]

    def update(self, old: R, new: R) -> bool:
        change = f"UPDATE {self.name} SET ({self._columns}) = ({self._places}) WHERE key = ?"
        with self._db.transaction():
            if is_unchanged := self.get(old.key) == old:
                self._db.run(change, *self._values(new), old.key)
        return is_unchanged

    def delete(self, keys: Iterable[str]) -> None:
        with self._db.transaction() as db:
            db.executemany(f"DELETE FROM {self.name} WHERE key = ?", ((key,) for key in keys))

    def _sizes(self) -> Iterable[tuple[float, int, str]]:
        return self._db.stream(f"SELECT time, size, key FROM {self.name} ORDER BY time DESC")


def _bindable(value: object) -> object:
    """A user's name from the command line may hold surrogates, which SQLite takes only as a blob."""
    if isinstance(value, str) and not value.isprintable():
        return value.encode("utf-8", "surrogatepass")
    return value


def _unbound(value: object) -> object:
    return value.decode("utf-8", "surrogatepass") if isinstance(value, bytes) else value


class SqliteStore(contract.Store):
    def __init__(self, path: Path, create: bool = True) -> None:
        self.name = str(path)
        self.damage = Damage(self.name)
        db = self._db = Database(path, create)
        try:
            [(version,)] = db.run("PRAGMA user_version")
            contract.require_known_format(self.name, version, _FORMAT)
            db.run("PRAGMA synchronous = NORMAL")
            if 0 < version < _FORMAT:
                db.copy_once(path.with_name(f"{path.name}.format-{version}"))
            db.run("PRAGMA journal_mode = WAL")  # Searches then never block the daemon.
            if version < _FORMAT:
                db.run(f"PRAGMA user_version = {_FORMAT}")
            for definition in _SCHEMA:
                db.run(f"CREATE {definition}")
            super().__init__(_History(db, self.damage), _MarkLog(db), _Memory(db))
            if db.run("SELECT 1 FROM sqlite_master WHERE name = 'verdicts'"):
                self._migrate()
        except BaseException:
            self.close()
            raise

    def _table(self, name: str, row_type: type[R]) -> contract.Table[R]:
        return _Table(self._db, self.damage, name, row_type)

    def _migrate(self) -> None:
        """Empty format 1's tables into ours. Each row is in exactly one of them at any time."""
        while self._db.run("SELECT 1 FROM items UNION ALL SELECT 1 FROM verdicts LIMIT 1"):
            with self._db.transaction():
                self._move_items()
                self._move_verdicts()
            time.sleep(0.01)  # Another process that opens the store needs its turn at the lock.

    def _move_items(self) -> None:
        for rowid, name, *common, values, packed in self._db.run(
            "SELECT rowid, shelf, key, time, size, facts, content FROM items ORDER BY rowid LIMIT ?",
            _CONTENTS_A_BATCH,
        ):
            self.damage.read(name, common[0], self._move_item, name, common, values, packed)
            self._db.run("DELETE FROM items WHERE rowid = ?", rowid)

    def _move_item(self, name: str, common: list[Any], values: str, packed: bytes) -> None:
        table: Any = self.tables[name]
        table.insert([(table.row_type.from_json(*common, json.loads(values)), packed)])

    def _move_verdicts(self) -> None:
        if rows := self._db.run(
            "SELECT rowid, id, record FROM verdicts ORDER BY rowid LIMIT ?", BATCH
        ):
            read = (self.damage.read("history", key, record_from, text) for _, key, text in rows)
            if records := list(filter(None, read)):
                self.history.add(records)
            self._db.run("DELETE FROM verdicts WHERE rowid <= ?", rows[-1][0])

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[None]:
        with self._db.explained(), self._db.connection:
            self._db.run("BEGIN")
            yield

    @contextlib.contextmanager
    def durably(self) -> Iterator[None]:
        self._db.run("PRAGMA synchronous = FULL")
        try:
            yield
        finally:
            self._db.run("PRAGMA synchronous = NORMAL")

    def close(self) -> None:
        self._db.close()


@contextlib.contextmanager
def replacement(path: Path) -> Iterator[contract.Store]:
    remove_staged(path)
    try:
        with staged(path, io.BytesIO()) as file:
            hand_to_owner_of_folder(file.scratch)
            with SqliteStore(file.scratch) as store:
                yield store
            sqlite_file.move(file.scratch, path)
    finally:
        remove_staged(path)  # On a full disk, SQLite leaves its log behind.
