"""The price of placing a request on a worker, in seconds."""

from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

from router.index.entries import Shelf
from router.scheduling.cost import CostModel
from router.scheduling.job import Job
from router.scheduling.policy import Context, Hits
from router.scheduling.reuse import HORIZON
from router.scheduling.target import LOAD_SHARE, Target

GPU_WEIGHT = 10.0
"""A second of GPU time is worth this many of one request's waiting: near capacity, all wait."""
CROWDING = 0.25
"""A surcharge on prefill where the cache turns over fast. It settles ties between free victims."""
SHARER_DISCOUNT = 0.15
"""How much each request that is running on a prefix cheapens one more copy of it."""
LATE_PENALTY = 1.0
BLOCKING_PENALTY = 50.0
"""In TTFT targets: for being late itself, and for each session that its prefill would make late."""
VICTIMS = 4
"""How many of the next prefixes to be evicted are looked at. The last stands for the rest."""
SESSIONS = 8
"""How many of the most recently released are looked at, as sessions that may come back."""


class Quote(NamedTuple):
    price: float
    target: Target
    prefill: float
    work: float
    """Its prefill and its share of decoding."""
    damage: float
    """The expected cost of recomputing what it would evict, as a share of its own prefill."""
    blocks: int
    """What it adds to the cache in use."""


class Pricing:
    def __init__(self, context: Context) -> None:
        self._tree, self._size, self._ttft = context.tree, context.block_size, context.settings.ttft
        self._learned = context.learned

    def quotes(
        self, job: Job, hits: Hits, best: int, targets: Collection[Target], now: float
    ) -> list[Quote]:
        learned, size, ttft, tokens = self._learned, self._size, self._ttft, job.prompt.tokens
        in_use, sharers, branches = self._tree.in_use(job.prompt.hashes)
        discount = 1 - 1 / (1 + SHARER_DISCOUNT * sharers)
        output = learned.expected_output(job)
        slack = job.arrived + ttft - now
        typical, quotes = learned.typical, []
        for target in targets:
            shelf, hit = target.shelf, hits[target]
            cost = target.cost
            prefill, decode = cost.prefill(hit, tokens), output * cost.read
            below = self._tree.below_device(shelf, job.prompt.hashes) if shelf.tiered and hit else 0
            loading = LOAD_SHARE * size * below
            prefill += loading * cost.token
            work = prefill + decode * tokens

            # Work uses up as much of the fleet wherever it runs, so it is priced at one speed.
            usual = typical.prefill(hit, tokens)
            damage, age = self._eviction(shelf, typical, (tokens - hit) // size, now)
            gpu_time = usual * (1 + CROWDING * HORIZON / (HORIZON + age)) + damage
            gpu_time += loading * typical.token
            if hit < best:
                copy = typical.prefill(hit, best)
                # A short opening that all prompts share, as a template's is, should bind none.
                gpu_time -= copy if branches > 1 and copy < typical.step else discount * copy

            blocks = tokens // size - in_use.get(shelf, 0) if job.generates else 0
            wait = target.backlog.seconds(now) + target.queued + target.foreign_waiting * work
            if blocks > target.free_blocks:
                wait += ttft / 2

            price = GPU_WEIGHT * gpu_time + wait + decode * target.context
            if 0 < slack < wait + prefill:
                price += LATE_PENALTY * ttft
            if prefill > ttft:
                price += BLOCKING_PENALTY * ttft * self._blocked(shelf, wait + prefill, now)
            quotes.append(Quote(price, target, prefill, work, damage / (usual or 1), blocks))
        return quotes

    def _eviction(
        self, shelf: Shelf, cost: CostModel, blocks: int, now: float
    ) -> tuple[float, float]:
        """The damage of making room for `blocks`, and the idle age of the newest victim."""
        blocks -= shelf.capacity - shelf.size
        if blocks <= 0:  # Free room counts as old, and the more of it the older.
            return 0.0, 4 * HORIZON * shelf.capacity / (shelf.size + 1)
        damage = age = rate = 0.0
        for node in islice(shelf.lru, VICTIMS):
            age = now - node.holders[shelf].used
            recompute = self._size * (cost.token + cost.attention * node.end * self._size)
            rate = self._learned.reuse.chance(age) * recompute
            taken = min(blocks, node.end - node.start)
            damage += taken * rate
            if not (blocks := blocks - taken):
                break
        return damage + blocks * rate, age

    def _blocked(self, shelf: Shelf, busy: float, now: float) -> float:
        """How many idle sessions should come back too early to be served in time after `busy`."""
        entries = (node.holders[shelf] for node in islice(reversed(shelf.lru), SESSIONS))
        chance, seconds = self._learned.reuse.chance_within, busy - self._ttft
        return sum(chance(now - entry.used, seconds) for entry in entries if not entry.locks)
