"""The last few minutes of traffic, over all gateways, for the live page.

Once a second, each gateway posts its records and their sums to Redis. It reads the others' only
while somebody is looking.
"""

import asyncio
import contextlib
import math
import secrets
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable

import msgspec

from router.accounting.record import Record, TracedRecord
from router.accounting.tally import Tally
from router.replication.store import REDIS_ERRORS, RedisStore
from router.waiting import is_cancelled

INTERVAL = 1.0
WINDOW = 300
SLOT = 5
"""The seconds in each point of a chart."""
HISTORY = 10_000
"""How many records are kept of this gateway's own, and as many of the others' together."""
KEPT_IN_REDIS = 3600
"""Seconds after the last request."""
TTFT_STEP = 1.05
"""Times are counted in buckets of this width, as percentiles cannot be added up."""
REDIS_TIMEOUT = 1.0


class Period(msgspec.Struct):
    """The traffic of a stretch of time."""

    workers: dict[str, Tally] = {}
    """Requests that reached no worker are under the empty name."""
    ttfts: dict[int, int] = {}
    held: int = 0
    """The longest that the queue was seen to be."""

    def tally(self, worker: str) -> Tally:
        return self.workers.get(worker) or self.workers.setdefault(worker, Tally())

    def add(self, other: Period) -> None:
        for worker, tally in other.workers.items():
            self.tally(worker).add(tally)
        for bucket, count in other.ttfts.items():
            self.ttfts[bucket] = self.ttfts.get(bucket, 0) + count
        self.held = max(self.held, other.held)

    def ttft(self, share: float) -> float | None:
        rank = share * sum(self.ttfts.values())
        for bucket in sorted(self.ttfts):
            if (rank := rank - self.ttfts[bucket]) <= 0:
                return TTFT_STEP**bucket
        return None


class SecondStats(msgspec.Struct):
    """What one gateway posts each second."""

    gateway: str
    time: float
    period: Period
    decisions: list[Record] = []
    """Left empty. Gateways of the first release, on the same Redis, need the field."""


class SecondRecords(msgspec.Struct):
    """Posted beside the stats, to a stream that is bounded by its records and not their age."""

    gateway: str
    records: list[Record]


class Activity:
    """The recent traffic that the live page shows."""

    def __init__(self, queued: Callable[[], int], store: RedisStore | None) -> None:
        self._queued, self._store = queued, store
        self._name = secrets.token_hex(6)
        self._records: list[Record] = []
        self._stats_cursor = self._records_cursor = b"0"
        self._reading = asyncio.Lock()
        self.slots: dict[int, Period] = {}
        """By Unix time, divided by `SLOT`."""
        self.history: list[deque[Record]] = [deque(maxlen=HISTORY), deque(maxlen=HISTORY)]
        """This gateway's records and the others', each oldest first."""

    def add(self, record: Record) -> None:
        record = _untraced(record) if isinstance(record, TracedRecord) else record
        self._records.append(record)
        self.history[0].append(record)

    async def run(self) -> None:
        while not is_cancelled():
            await asyncio.sleep(INTERVAL)
            if not (self._records or self._queued()):
                continue
            records, self._records = self._records, []
            self._absorb(stats := self._sum_up(records))
            if self._store:
                async with _unless_redis_fails():
                    await self._post(self._store, stats, records[-HISTORY:])

    async def catch_up(self) -> None:
        if self._store is None:
            return
        async with _unless_redis_fails(), self._reading:
            while posted := await self._store.stats_after(self._stats_cursor):
                for self._stats_cursor, packed in posted:
                    stats = msgspec.msgpack.decode(packed, type=SecondStats)
                    if stats.gateway != self._name:
                        self._absorb(stats)
            while posted := await self._store.records_after(self._records_cursor):
                for self._records_cursor, packed in posted:
                    second = msgspec.msgpack.decode(packed, type=SecondRecords)
                    if second.gateway != self._name:
                        self.history[1].extend(second.records)

    async def _post(self, store: RedisStore, stats: SecondStats, records: list[Record]) -> None:
        await store.post_stats(msgspec.msgpack.encode(stats), WINDOW)
        if records:
            packed = msgspec.msgpack.encode(SecondRecords(self._name, records))
            await store.post_records(packed, HISTORY // len(records) + 1, KEPT_IN_REDIS)

    def _sum_up(self, records: list[Record]) -> SecondStats:
        ttfts = Counter(
            round(math.log(record.ttft, TTFT_STEP)) for record in records if record.ttft
        )
        period = Period(ttfts=ttfts, held=self._queued())
        for record in records:
            period.tally(record.worker or "").count(record)
        return SecondStats(self._name, time.time(), period)

    def _absorb(self, stats: SecondStats) -> None:
        self.slots.setdefault(int(stats.time // SLOT), Period()).add(stats.period)
        oldest = (time.time() - WINDOW) // SLOT
        self.slots = {slot: period for slot, period in self.slots.items() if slot >= oldest}


def _untraced(record: Record) -> Record:
    return Record(**{name: getattr(record, name) for name in Record.__struct_fields__})


@contextlib.asynccontextmanager
async def _unless_redis_fails() -> AsyncIterator[None]:
    """The page then shows this gateway's traffic alone, and says that Redis is away."""
    with contextlib.suppress(*REDIS_ERRORS):
        async with asyncio.timeout(REDIS_TIMEOUT):
            yield
