"""The store that several hosts share, in Redis or Valkey. Every key starts `accfilter:`."""

import contextlib
import json
import secrets
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import redis

from accfilter.common.errors import StoreError
from accfilter.state.store import contract
from accfilter.state.store.contract import Batches, Entry, Mark, R, Revision, Summaries
from accfilter.state.store.redis_history import RedisHistory
from accfilter.state.store.redis_server import PAGE, PREFIX, Server

_FORMAT = 3
"""Earlier formats differ only in the history's index."""
_RESTORING = f"{PREFIX}restoring:"

# Scripts run whole, so no reader can see a later turn before an earlier one. A counter that was
# lost with the server's data starts again from the clock, above every cursor that a host holds.
_SET_MARKS = """
redis.call('SETNX', KEYS[3], redis.call('TIME')[1] .. '000000')
for i = 1, #ARGV, 2 do
    redis.call('ZADD', KEYS[1], ARGV[i + 1], ARGV[i])
    redis.call('ZADD', KEYS[2], string.format('%.0f', redis.call('INCR', KEYS[3])), ARGV[i])
end
"""
_SET_SUMMARY = """
if (redis.call('HGET', KEYS[1], ARGV[1]) or '') ~= ARGV[2] then
    redis.call('SETNX', KEYS[3], redis.call('TIME')[1] .. '000000')
    redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
    redis.call('ZADD', KEYS[2], string.format('%.0f', redis.call('INCR', KEYS[3])), ARGV[1])
end
"""
_UPDATE = """
if redis.call('HGET', KEYS[1], ARGV[1]) ~= ARGV[2] then return 0 end
redis.call('HSET', KEYS[1], ARGV[1], ARGV[3])
return 1
"""
# A Redis that is full refuses every transaction, but still lets a script delete.
_DELETE = "redis.call('HDEL', KEYS[1], ARGV[1]) redis.call('HDEL', KEYS[2], ARGV[1])"


def _changed_after(client: Any, turns: str, cursor: int) -> tuple[list[bytes], int]:
    found = client.zrangebyscore(turns, f"({cursor}", "+inf", withscores=True)
    return [member for member, _ in found], int(found[-1][1]) if found else cursor


class _MarkLog(contract.MarkLog):
    def __init__(self, server: Server) -> None:
        self._server = server
        self._keys = server.keys("mark-expiries", "mark-turns", "last-turn")

    def set(self, marks: Iterable[Mark]) -> None:
        with self._server.direct() as client:
            client.eval(_SET_MARKS, 3, *self._keys, *(part for mark in marks for part in mark))

    def after(self, cursor: int) -> tuple[list[Mark], int]:
        with self._server.direct() as client:
            keys, cursor = _changed_after(client, self._keys[1], cursor)
            expiries = zip(keys, client.zmscore(self._keys[0], keys), strict=True) if keys else ()
        return [(key.decode("utf-8", "replace"), when or 0.0) for key, when in expiries], cursor

    def purge(self, before: float) -> Batches:
        return self._server.purge(self._keys[0], self._keys[1], "ZREM", before)


def _entry(bucket: int, text: bytes) -> Entry:
    key, user, origin, value, *times = json.loads(text)
    return Entry(bucket, bytes.fromhex(key), user, origin, bytes.fromhex(value), *times)


class _Memory(contract.Memory):
    """A bucket is a set of entries, each as a line of JSON."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._bucket_prefix, *self._summary_keys = server.keys(
            "memory:", "memory-summaries", "memory-turns", "last-turn"
        )

    def _members(self, client: Any, bucket: int) -> tuple[dict[Entry, bytes], list[bytes]]:
        """Return each entry with its text, and the texts that are damaged."""
        members, damaged = {}, []
        for text in client.smembers(f"{self._bucket_prefix}{bucket}"):
            if entry := self._server.damage.read(
                "memory", f"in bucket {bucket}", _entry, bucket, text
            ):
                members[entry] = text
            else:
                damaged.append(text)
        return members, damaged

    def buckets(self) -> list[int]:
        with self._server.direct() as client:
            names = client.scan_iter(f"{self._bucket_prefix}*", PAGE)
            return sorted({int(name.rpartition(b":")[2]) for name in names})

    def entries(self, bucket: int) -> list[Entry]:
        with self._server.direct() as client:
            return list(self._members(client, bucket)[0])

    def revise(self, bucket: int, revision: Revision) -> None:
        name = f"{self._bucket_prefix}{bucket}"

        def change(commands: Any) -> None:
            old, damaged = self._members(commands, bucket)
            new, summary = revision(list(old))
            commands.multi()
            for text in damaged:
                commands.srem(name, text)
            for gone in old.keys() - new:
                commands.srem(name, old[gone])
            for _, key, user, origin, value, *times in set(new).difference(old):
                commands.sadd(name, json.dumps([key.hex(), user, origin, value.hex(), *times]))
            commands.eval(_SET_SUMMARY, 3, *self._summary_keys, bucket, summary)

        with self._server.direct() as client:
            client.transaction(change, name)  # It starts again if another host was first.

    def after(self, cursor: int) -> tuple[Summaries, int]:
        summaries: Summaries = {}
        with self._server.direct() as client:
            changed, cursor = _changed_after(client, self._summary_keys[1], cursor)
            for start in range(0, len(changed), PAGE):
                buckets = list(map(int, changed[start : start + PAGE]))
                texts = client.hmget(self._summary_keys[0], buckets)
                summaries.update(zip(buckets, (text or b"" for text in texts), strict=True))
        return summaries, cursor


class _Table(contract.Table[R]):
    def __init__(self, server: Server, name: str, row_type: type[R]) -> None:
        self._server, self.name, self.row_type = server, name, row_type
        self._rows, self._contents = server.keys(f"{name}:items", f"{name}:contents")

    def _text(self, row: R) -> str:
        return json.dumps([row.time, row.size, row.as_json()])

    def _row(self, key: str, text: bytes | None) -> R | None:
        return self._server.damage.read(self.name, key, self._decoded, key, text) if text else None

    def _decoded(self, key: str, text: bytes) -> R:
        return self.row_type.from_json(key, *json.loads(text)).checked()

    def put(self, entries: Iterable[tuple[R, bytes]], replaces: bool = True) -> None:
        with self._server.transaction() as commands:
            write = commands.hset if replaces else commands.hsetnx
            for row, content in entries:
                write(self._contents, row.key, row.packed(content))
                write(self._rows, row.key, self._text(row))

    def get(self, key: str) -> R | None:
        with self._server.direct() as client:
            return self._row(key, client.hget(self._rows, key))

    def content(self, key: str) -> bytes | None:
        with self._server.direct() as client:
            data = client.hget(self._contents, key)
        return self._server.damage.read(self.name, key, zlib.decompress, data) if data else None

    def rows(self) -> list[R]:
        with self._server.direct() as client:
            texts = dict(client.hscan_iter(self._rows, count=PAGE))
            rows = [self._row(key.decode("utf-8", "replace"), text) for key, text in texts.items()]
        return sorted(filter(None, rows), key=lambda row: -row.time)

    def keys_starting(self, digits: str) -> list[str]:
        with self._server.direct() as client:
            found = dict(client.hscan_iter(self._rows, f"{digits}*", PAGE))
        return [key.decode("utf-8", "replace") for key in found]

    def update(self, old: R, new: R) -> bool:
        with self._server.direct() as client:
            text = client.hget(self._rows, old.key)
            return self._row(old.key, text) == old and bool(
                client.eval(_UPDATE, 1, self._rows, old.key, text, self._text(new))
            )

    def delete(self, keys: Iterable[str]) -> None:
        with self._server.direct() as client, client.pipeline(transaction=False) as commands:
            for key in keys:
                commands.eval(_DELETE, 2, self._rows, self._contents, key)
            commands.execute()

    def _sizes(self) -> Iterable[tuple[float, int, str]]:
        sizes = set()
        with self._server.direct() as client:
            for key, text in client.hscan_iter(self._rows, count=PAGE):
                found = self._server.damage.read(self.name, key, _time_and_size, text)
                # A row that has lost its time counts as the oldest, so that it is purged.
                time, size = found or (0, 0)
                sizes.add((time, size, key.decode("utf-8", "replace")))
        return sorted(sizes, reverse=True)


def _time_and_size(text: bytes) -> tuple[float, int]:
    time, size, _ = text[1:].split(b",", 2)
    return float(time), int(size)


class RedisStore(contract.Store):
    is_shared = True

    def __init__(self, url: str, prefix: str = PREFIX) -> None:
        server = self._server = Server(url, prefix)
        self.name, self.damage = server.name, server.damage
        self._format, self._restored = server.keys("format", "restored")
        super().__init__(history := RedisHistory(server), _MarkLog(server), _Memory(server))
        with server.direct() as client:
            version = int(client.get(self._format) or 0)
            contract.require_known_format(self.name, version, _FORMAT)
            if version < _FORMAT:
                _unlink_all(client, f"{prefix}history-segment")  # The old index makes room.
                history.build_index()
                client.set(self._format, _FORMAT)

    def _table(self, name: str, row_type: type[R]) -> contract.Table[R]:
        return _Table(self._server, name, row_type)

    def generation(self) -> object:
        """A restart or a failover may bring an older dump, and a flush or a restore changes a key."""
        with self._server.direct() as client:
            return client.mget(self._format, self._restored), self._server.connections_made

    def require_lasting(self) -> None:
        """The `volatile` policies evict only keys that have a time to live, and ours have none."""
        # An ACL may forbid INFO, and then we cannot tell.
        with self._server.direct() as client, contextlib.suppress(redis.ResponseError):
            memory = client.info("memory")
            if memory.get("maxmemory") and memory["maxmemory_policy"].startswith("allkeys"):
                raise StoreError(
                    f"{self.name} evicts keys when it is full ({memory['maxmemory_policy']}), which "
                    "loses corrections and quarantined mail; set 'maxmemory-policy noeviction' in "
                    "its config, or give accfilter a Redis of its own"
                )

    def close(self) -> None:
        self._server.client.close()


@contextlib.contextmanager
def replacement(url: str) -> Iterator[contract.Store]:
    """The new store is built under another prefix, and one transaction renames its keys."""
    token, server = secrets.token_hex(8), Server(url)
    prefix = f"{_RESTORING}{token}:"
    with server.direct() as client, client:
        _unlink_all(client, _RESTORING)  # What a restore that was killed has left.
        try:
            with RedisStore(url, prefix) as store:
                store.require_lasting()
                client.set(f"{prefix}restored", token)
                yield store
            _swap_in(client, prefix)
        finally:
            _unlink_all(client, prefix)


def _unlink_all(client: Any, prefix: str) -> None:
    if keys := set(client.scan_iter(f"{prefix}*", PAGE)):
        client.unlink(*keys)


def _swap_in(client: Any, prefix: str) -> None:
    with client.pipeline() as commands:
        commands.watch(marker := f"{prefix}restored")
        if not commands.exists(marker):
            raise StoreError("Redis lost the new store, to a restart or to another restore")
        keys = set(client.scan_iter(f"{PREFIX}*", PAGE))
        new = {key for key in keys if key.startswith(prefix.encode())}
        commands.multi()
        if old := keys - new:
            commands.unlink(*old)
        for key in new:
            commands.rename(key, PREFIX.encode() + key[len(prefix) :])
        commands.execute()
