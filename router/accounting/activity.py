"""The last few minutes of traffic, over all gateways, for the live page.

Each gateway sums up its requests once a second, as a pulse, and posts that to Redis. It reads the
others' pulses only while somebody is looking.
"""

import asyncio
import contextlib
import math
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from heapq import nlargest
from operator import attrgetter

import msgspec

from router.accounting.record import Record
from router.index.store import REDIS_ERRORS, RedisStore
from router.waiting import is_cancelled

INTERVAL = 1.0
WINDOW = 300
SLOT = 5
"""The seconds in each point of a chart."""
DECISIONS = 8
TTFT_STEP = 1.05
"""Times are counted in buckets of this width, as percentiles cannot be added up."""
REDIS_PATIENCE = 1.0


class Tally(msgspec.Struct, array_like=True):
    requests: int = 0
    failed: int = 0
    prompt: int = 0
    cached: int = 0
    output: int = 0
    saved: float = 0.0

    def count(self, record: Record) -> None:
        self.requests += 1
        self.failed += record.failed
        if record.ran:
            self.prompt += record.prompt_tokens
            self.cached += record.hit
            self.output += record.output_tokens
            self.saved += record.prefill_saved

    def add(self, other: "Tally") -> None:
        self.requests += other.requests
        self.failed += other.failed
        self.prompt += other.prompt
        self.cached += other.cached
        self.output += other.output
        self.saved += other.saved


class Period(msgspec.Struct):
    workers: dict[str, Tally] = {}
    """Requests that reached no worker are under the empty name."""
    ttfts: dict[int, int] = {}
    held: int = 0
    """The longest that the queue was seen to be."""

    def tally(self, worker: str) -> Tally:
        return self.workers.get(worker) or self.workers.setdefault(worker, Tally())

    def add(self, other: "Period") -> None:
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


class Pulse(msgspec.Struct):
    gateway: str
    time: float
    period: Period
    decisions: list[Record]


class Activity:
    def __init__(self, held: Callable[[], int], store: RedisStore | None) -> None:
        self._held, self._store = held, store
        self._name = secrets.token_hex(6)
        self._records: list[Record] = []
        self._cursor = b"0"
        self._reading = asyncio.Lock()
        self.slots: dict[int, Period] = {}
        """By Unix time, divided by `SLOT`."""
        self.decisions: list[Record] = []
        """Newest first."""

    def add(self, record: Record) -> None:
        self._records.append(record)

    async def run(self) -> None:
        while not is_cancelled():
            await asyncio.sleep(INTERVAL)
            if not (self._records or self._held()):
                continue
            self._absorb(pulse := self._take_pulse())
            if self._store:
                async with _unless_redis_fails():
                    await self._store.post_pulse(msgspec.msgpack.encode(pulse), WINDOW)

    async def catch_up(self) -> None:
        if self._store is None:
            return
        async with _unless_redis_fails(), self._reading:
            while pulses := await self._store.pulses_after(self._cursor):
                for position, packed in pulses:
                    self._cursor = position
                    pulse = msgspec.msgpack.decode(packed, type=Pulse)
                    if pulse.gateway != self._name:
                        self._absorb(pulse)

    def _take_pulse(self) -> Pulse:
        records, self._records = self._records, []
        ttfts = Counter(
            round(math.log(record.ttft, TTFT_STEP)) for record in records if record.ttft
        )
        period = Period(ttfts=ttfts, held=self._held())
        for record in records:
            period.tally(record.worker or "").count(record)
        return Pulse(self._name, time.time(), period, list(map(_untraced, records[-DECISIONS:])))

    def _absorb(self, pulse: Pulse) -> None:
        self.slots.setdefault(int(pulse.time // SLOT), Period()).add(pulse.period)
        oldest = (time.time() - WINDOW) // SLOT
        self.slots = {slot: period for slot, period in self.slots.items() if slot >= oldest}
        self.decisions = nlargest(DECISIONS, self.decisions + pulse.decisions, attrgetter("ended"))


def _untraced(record: Record) -> Record:
    return Record(**{name: getattr(record, name) for name in Record.__struct_fields__})


@contextlib.asynccontextmanager
async def _unless_redis_fails() -> AsyncIterator[None]:
    """The page then shows this gateway's traffic alone, and says that Redis is away."""
    with contextlib.suppress(*REDIS_ERRORS):
        async with asyncio.timeout(REDIS_PATIENCE):
            yield
