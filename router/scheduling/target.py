"""A worker, as scheduling sees it."""

from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple

import msgspec

from router.index.entries import Shelf
from router.protocol.info import CacheInfo
from router.scheduling.backlog import Backlog, FirstBlock, Progress
from router.scheduling.cost import CostEstimator, CostModel, Effort
from router.scheduling.pace import Pace
from router.scheduling.short_first import ShortFirstBacklog
from router.scheduling.slots import SlotLimit
from router.tokenizer.blocks import hash_at

NEWEST_LOCKS = 8
Role = Literal["both", "prefill", "decode"]


class Connector(NamedTuple):
    """How a worker's engine passes KV cache to others."""

    format: str
    """Only workers with the same one can."""
    serves_cache: bool = False
    """Whether a peer can pull what it has cached. If not, only what it has just prefilled."""
    needs_both_roles: bool = False
    """Whether every request must go to a prefill worker and a decode worker."""


class Load(msgspec.Struct, array_like=True):
    """The requests in flight on one worker."""

    requests: int = 0
    prefill: int = 0
    """Uncached prompt tokens of the requests that have shown no output yet."""
    context: int = 0
    """Prompt tokens of all the requests."""

    def add(self, requests: int, prefill: int, context: int) -> None:
        self.requests += requests
        self.prefill += prefill
        self.context += context


class Gauges(NamedTuple):
    """An engine's own view of its load, at the last probe."""

    running: int = 0
    waiting: int = 0
    cache_use: float = 0.0
    """The share of its KV cache that running requests have locked."""

    @classmethod
    def read(cls, running: object, waiting: object, cache_use: object = 0) -> Gauges:
        """From an engine's own figures. One that makes no sense, such as NaN, counts as zero."""
        first, second, share = (
            value if isinstance(value, int | float) and 0 <= value < 1e9 else 0
            for value in (running, waiting, cache_use)
        )
        return cls(int(first), int(second), min(share, 1))

    @classmethod
    def of(cls, info: CacheInfo) -> Gauges:
        return cls(info.running, info.waiting, info.used_tokens / max(info.cache_tokens, 1))


class Mark(NamedTuple):
    """A worker's running totals at one moment. Two marks make a sample of its speed."""

    time: float = 0.0
    done: Progress = Progress()
    context_seconds: float = 0.0
    """The integral of its context over time."""
    backlog: float = 0.0
    """The seconds of prefill that it had in hand."""


class Miss(NamedTuple):
    """Blocks that a worker turned out not to hold."""

    used: float
    """When they had last been used."""
    asked: float
    """When the request for them started."""


@dataclass(eq=False, slots=True)
class Target:
    """One KV cache that requests can be sent to: a worker, or one of its data-parallel ranks."""

    name: str
    shelf: Shelf
    worker: str
    """The name of the worker that it is, or is a rank of."""
    rank: int | None = None
    block_size: int | None = None
    """The engine's own, where it is known."""
    role: Role = "both"
    connector: Connector | None = None
    sending_until: float = 0.0
    receiving_until: float = 0.0
    """When this gateway's transfers from it, and to it, should be over."""
    misses: list[Miss] = field(default_factory=list)
    """The last few that the tree did not foresee, with no hit since that speaks against them."""
    backoff_until: float = 0.0
    """It has just failed, which leaves it looking idle. Until then it is only a last resort."""

    load: Load = field(default_factory=Load)
    """From every gateway."""
    own_load: Load = field(default_factory=Load)
    gauges: Gauges = field(default_factory=Gauges)
    foreign_blocks: float = 0.0
    """Cache in use that the tree does not explain: outputs, and direct traffic."""
    foreign_context: int = 0
    foreign_waiting: int = 0
    slots: SlotLimit = field(default_factory=SlotLimit)

    estimator: CostEstimator = field(default_factory=CostEstimator)
    cost: CostModel = field(default_factory=CostModel)
    """The prices to route by: its estimator's, or at a cold start its pool's."""
    doubt: float = 0.0
    """From 0 to 1: how far its prices have gone back to its pool's, while it was not used."""
    backlog: Backlog = field(default_factory=Backlog)
    pace: Pace = field(default_factory=Pace)
    last_mark: Mark = Mark()  # noqa: RUF009
    sampled_at: float = 0.0
    """When its last sample of decoding ended."""

    @property
    def context(self) -> int:
        """The tokens that each of its steps reads."""
        return self.load.context + self.foreign_context

    @property
    def step_time(self) -> float:
        return self.cost.step_time(self.context)

    @property
    def free_blocks(self) -> float:
        """The part of the device's cache that no running request has locked."""
        return self.shelf.device - self.shelf.claimed - self.foreign_blocks

    def can_send_to(self, other: Target) -> bool:
        return (
            other is not self and self.connector is not None and self.connector == other.connector
        )

    def serves_cache_to(self, other: Target) -> bool:
        return (
            self.connector is not None and self.connector.serves_cache and self.can_send_to(other)
        )

    def computed_blocks(self, hashes: bytes, held: int, now: float) -> int:
        """Of the blocks that the tree says it holds, those that it is not still working on."""
        if max(self.backlog.free_at, self.receiving_until) <= now:
            return held
        newest = islice(reversed(self.shelf.locks), NEWEST_LOCKS)
        coming = (
            lock.known
            for lock in newest
            if hash_at(lock.hashes, lock.known) == hash_at(hashes, lock.known)
        )
        return min([held, *coming])

    def mark(self, now: float) -> Mark:
        """Call this before its load changes."""
        last = self.last_mark
        area = last.context_seconds + self.context * (now - last.time)
        self.last_mark = Mark(now, self.backlog.done(now), area, self.backlog.seconds(now))
        return self.last_mark

    def charge(self, requests: int, prefill: int, context: int) -> None:
        self.load.add(requests, prefill, context)
        self.own_load.add(requests, prefill, context)

    def set_order(self, short_first: bool) -> None:
        """Say whether its engine computes short prefills first."""
        old, kind = self.backlog, ShortFirstBacklog if short_first else Backlog
        if type(old) is not kind:
            new = self.backlog = kind()
            new.sent, new.silent_streams = old.sent, old.silent_streams

    def add_prefill(self, cached: int, tokens: int, first: FirstBlock, now: float) -> float:
        """Any gateway has sent a prompt. Returns the seconds that its prefill should take."""
        new, attention, *_ = Effort.of_prefill(cached, tokens)
        self.backlog.add(Progress(new, attention), first, self.cost, now)
        return self.cost.token * new + self.cost.attention * attention

    def lengthen_prefill(self, estimated: int, tokens: int, now: float) -> None:
        """The prompt last sent has `tokens`, which may be fewer than were estimated."""
        self.backlog.lengthen(Progress(*Effort.of_prefill(estimated, tokens)[:2]), self.cost, now)

    def time_per_token(self, now: float) -> float:
        """What its streams get, with prefill between their steps."""
        return self.step_time / self.pace.decode_share(now)

    def went_idle(self, now: float) -> None:
        """An idle worker has no work left, whatever was estimated."""
        self.backlog.clear(self.cost, now)
        self.pace.stalled_until = now

    def observe(self, gauges: Gauges, block_size: int, now: float) -> None:
        self.slots.observe(*gauges, now)
        self.gauges = gauges
        unexplained = max(gauges.cache_use * self.shelf.device - self.shelf.claimed, 0)
        self.foreign_blocks += (unexplained - self.foreign_blocks) / 2
        self.foreign_context = round(self.foreign_blocks * block_size)
        strangers = gauges.running + gauges.waiting - self.load.requests
        self.foreign_waiting = min(gauges.waiting, max(strangers, 0))
