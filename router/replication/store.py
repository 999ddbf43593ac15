"""The keys that gateways share in Redis, and the round trips that read and write them."""

import time
from importlib.resources import files
from itertools import chain
from typing import NamedTuple

import msgspec
from redis.exceptions import OutOfMemoryError, RedisClusterException, RedisError

from router.replication.connect import connect
from router.settings.gateway import RedisSettings

FORMAT_VERSION = 1
REDIS_ERRORS = (RedisError, RedisClusterException, OSError, msgspec.DecodeError)


class News(NamedTuple):
    """What one exchange brings back."""

    epoch: bytes
    is_leader: int
    first: int
    """The number of the first feed entry read."""
    entries: int
    changes: list[tuple[bytes, bytes]]
    """Of those entries, the ones that other gateways wrote, each with its author."""
    reports: list[tuple[bytes, bytes]]
    """Of the other gateways that are alive, likewise."""


class RedisStore:
    """A connection to one namespace's keys."""

    def __init__(self, settings: RedisSettings) -> None:
        self._redis = connect(settings)
        self._lease_ms = round(settings.lease * 1000)
        # The braces put every key in one cluster slot, as scripts require.
        prefix = f"prefixgate:v{FORMAT_VERSION}:{{{settings.namespace}}}"
        self._state, self._feed, self._loads, self._tree, self._stats = (
            f"{prefix}:{key}" for key in ("state", "feed", "loads", "tree", "pulses")
        )
        self._records = f"{prefix}:records"
        self._exchange, self._save = (
            self._redis.register_script(files("router.replication").joinpath(name).read_text())
            for name in ("exchange.lua", "save.lua")
        )

    async def exchange(self, gateway: str, changes: bytes, report: bytes, cursor: int) -> News:
        keys = [self._state, self._feed, self._loads]
        try:
            news = await self._exchange(keys, [gateway, changes, report, self._lease_ms, cursor])
        except OutOfMemoryError:
            # Only a working exchange leads to a trim, so a feed that filled Redis would stay.
            await self._redis.unlink(self._feed)
            raise
        return News(*news)

    async def save(
        self, gateway: str, fields: dict[bytes, bytes], position: int, trim: int, afresh: bool
    ) -> None:
        """Write `fields`, deleting the empty ones, and drop feed entries before `trim`."""
        arguments: list[str | int | bytes] = [gateway, position, trim, int(afresh)]
        arguments += chain.from_iterable(fields.items())
        await self._save([self._state, self._feed, self._tree], arguments)

    async def position(self) -> tuple[bytes | None, int]:
        """The epoch, and the last feed entry that the saved tree reflects."""
        epoch, position = await self._redis.hmget(self._state, "epoch", "saved")
        return epoch, int(position or 0)

    async def scan(self, cursor: int) -> tuple[int, dict[bytes, bytes]]:
        cursor, fields = await self._redis.hscan(self._tree, cursor, count=1000)
        return cursor, fields

    async def post_stats(self, stats: bytes, keep_seconds: int) -> None:
        oldest = round((time.time() - keep_seconds) * 1000)
        await self._redis.xadd(self._stats, {"pulse": stats}, minid=oldest, approximate=False)
        await self._redis.expire(self._stats, keep_seconds)

    async def stats_after(self, position: bytes) -> list[tuple[bytes, bytes]]:
        """The next few per-second stats, each after its position."""
        entries = await self._redis.xrange(self._stats, b"(" + position, count=50)
        return [(position, fields[b"pulse"]) for position, fields in entries]

    async def post_records(self, records: bytes, keep_entries: int, keep_seconds: int) -> None:
        fields = {"records": records}
        await self._redis.xadd(self._records, fields, maxlen=keep_entries, approximate=False)
        await self._redis.expire(self._records, keep_seconds)

    async def records_after(self, position: bytes) -> list[tuple[bytes, bytes]]:
        entries = await self._redis.xrange(self._records, b"(" + position, count=50)
        return [(position, fields[b"records"]) for position, fields in entries]

    async def close(self) -> None:
        await self._redis.aclose()
