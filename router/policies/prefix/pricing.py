"""The price of placing a request on a worker: the seconds that it and others would lose."""

from collections.abc import Iterable
from itertools import islice
from math import sqrt
from typing import NamedTuple

from router.index.entries import Shelf
from router.scheduling import tuning
from router.scheduling.job import Job
from router.scheduling.policy import Context, Hits
from router.scheduling.target import Target

LOAD_SHARE = 0.2
"""Loading a token from a lower tier takes about this share of computing one with no context."""
VICTIMS = 4
"""The LRU entries that are looked at. Any further ones are taken to be like the last."""


class Quote(NamedTuple):
    """One request on one worker. All but `blocks` and `rank` are in seconds."""

    price: float
    target: Target
    prefill: float
    service: float
    """What it takes of the worker's scarcest resource: compute, KV cache or running slots."""
    damage: float
    """The prefill that others would have to repeat, for what it evicts."""
    copy: float
    """The part of the price that is for computing what another worker already holds."""
    blocks: int
    """What it would add to the KV cache in use."""
    rank: float
    """Its place in the worker's backlog."""


class Pricing:
    """Quotes a pool's workers, by what the pool has learned."""

    def __init__(self, context: Context) -> None:
        self._tree, self._size, self._settings = context.tree, context.block_size, context.settings
        self._context, self._learned, self._pressure = context, context.learned, context.pressure

    def quotes(
        self, job: Job, hits: Hits, best: int, targets: Iterable[Target], now: float
    ) -> list[Quote]:
        """`best` is the longest of the `hits`."""
        learned, size, tokens = self._learned, self._size, job.prompt.tokens
        typical, steps = learned.typical, learned.expected_steps(job)
        in_use = self._tree.in_use(job.prompt.hashes)
        gpu_price, stall_price = self._gpu_price(), self._stall_price()
        least_gpu_time, quotes = typical.prefill(best, tokens), []
        for target in targets:
            shelf, hit, cost = target.shelf, hits[target], target.cost
            below = self._context.below_device(job, target) if hit else 0
            prefill = cost.prefill(hit, tokens)
            # As on a typical worker: a slow one takes longer, but its time is worth that much less.
            gpu_time = typical.prefill(hit, tokens)
            work = prefill + steps * cost.read * tokens
            decoding = steps * cost.step_time(target.context + tokens)
            blocks = tokens // size - in_use.get(shelf, 0) if job.generates else 0
            damage = self._damage(shelf, (tokens - hit) // size, now)
            stay = prefill + decoding

            rank = target.backlog.rank(tokens - hit, job.prompt.hashes, now)
            ahead, passed = target.backlog.ahead(rank, now)
            price = ahead + _wait(target, blocks, work, stay) + prefill * (1 + passed) + damage
            price += LOAD_SHARE * below * cost.token  # It waits for this, but no GPU does.
            price += gpu_price * (gpu_time + damage) + self._tpot_penalty(target, tokens, work, now)
            price += stall_price * (decoding + target.load.requests * work)
            price += tuning.CROWDING * gpu_time * shelf.size / (shelf.capacity or 1)
            copy = 0.0
            if hit < best and gpu_time:
                avoidable = 1 - least_gpu_time / gpu_time
                price += avoidable * tuning.SPILL_SECONDS
                copy = avoidable * (prefill + gpu_price * gpu_time + tuning.SPILL_SECONDS)
            service = max(work, stay * blocks / shelf.device, stay / target.slots.value)
            quotes.append(Quote(price, target, prefill, service, damage, copy, blocks, rank))
        return quotes

    def _gpu_price(self) -> float:
        """The waiting that a second of work causes later on, as in any queue."""
        busy = min(self._pressure.utilization, 0.999)
        return min(max(busy / (1 - busy), tuning.LEAST_GPU_PRICE), tuning.MOST_GPU_PRICE)

    def _stall_price(self) -> float:
        """A second added to a stream, beside one added to a first token: as their targets allow."""
        if not self._learned.decodes:
            return 0.0
        allowed = self._settings.tpot * max(self._learned.output - 1, 1)
        return min(max(self._settings.ttft / allowed, tuning.LEAST_STALL_PRICE), 1)

    def _damage(self, shelf: Shelf, blocks: int, now: float) -> float:
        """The time to recompute what `blocks` would evict, times the chance that it is wanted."""
        blocks -= shelf.capacity - shelf.size
        if blocks <= 0:
            return 0.0
        cost, size, damage, rate = self._learned.typical, self._size, 0.0, 0.0
        for node in islice(shelf.lru, VICTIMS):
            recompute = size * (cost.token + cost.attention * node.end * size)
            rate = self._learned.reuse.chance(now - node.holders[shelf].used) * recompute
            if blocks <= (length := node.end - node.start):
                break
            damage, blocks = damage + length * rate, blocks - length
        return damage + blocks * rate

    def _tpot_penalty(self, target: Target, tokens: int, work: float, now: float) -> float:
        """For the chance that it misses the TPOT target, and that it makes other streams miss it.

        A worker that is far past the target has nothing left to lose. So where not all streams can
        be on time, the excess gathers there, and the other workers stay within it.
        """
        output, tpot = self._learned.output, self._settings.tpot
        if not self._learned.decodes:
            return 0.0
        # The longer an answer, the closer its TPOT is to the worker's mean.
        steepness = min(4 + sqrt(output), 16)
        pace = target.time_per_token(now) / tpot
        on_time = 1 / (1 + pace**steepness)
        own = 1 / (1 + (pace + target.cost.read * tokens / tpot) ** steepness)
        others = 1 / (1 + (pace + work / output / tpot) ** steepness)
        misses: float = 1 - own + target.load.requests * (on_time - others)
        return tuning.TPOT_PENALTY * self._settings.ttft * misses


def _wait(target: Target, blocks: int, work: float, stay: float) -> float:
    """For requests that went round the gateway, and for enough like it to end and make room."""
    wait = target.foreign_waiting * work
    if requests := target.load.requests + target.foreign_waiting:
        cache, slots = blocks - target.free_blocks, requests + 1 - target.slots.value
        if cache > 0 or slots > 0:
            wait += stay * max(cache / target.shelf.device, slots / requests, 1 / (requests + 1))
    return wait
