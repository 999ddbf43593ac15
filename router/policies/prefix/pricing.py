"""The price of placing a request on a worker: the seconds that it and others would lose."""

from collections.abc import Iterable
from itertools import islice
from math import sqrt
from operator import itemgetter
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
    """The part of the price that is for getting what another worker already holds."""
    blocks: int
    """What it would add to the KV cache in use."""
    rank: float
    """Its place in the worker's backlog."""
    delay: float = 0.0
    """Before its own prefill: for a transfer, and for a remote prefill."""
    source: tuple[Target, int] | None = None
    """As in `Start`."""
    remote: Quote | None = None
    """For the worker that would compute its prompt."""


class _Terms(NamedTuple):
    """What all the quotes for one request have in common."""

    job: Job
    now: float
    best: int
    steps: float
    in_use: dict[Shelf, int]
    gpu_price: float
    stall_price: float


class Pricing:
    """Quotes a pool's workers, by what the pool has learned."""

    def __init__(self, context: Context) -> None:
        self._tree, self._size, self._settings = context.tree, context.block_size, context.settings
        self._context, self._learned, self._pressure = context, context.learned, context.pressure

    def quotes(
        self, job: Job, hits: Hits, best: int, targets: Iterable[Target], now: float
    ) -> list[Quote]:
        """For each worker, the cheapest of computing there, pulling, and a remote prefill.

        `best` is the longest of the `hits`.
        """
        holder, held = self._context.holder(job)
        terms = _Terms(
            job,
            now,
            max(best, held),
            self._learned.expected_steps(job),
            self._tree.in_use(job.prompt.hashes),
            self._gpu_price(),
            self._stall_price(),
        )
        if not self._context.sources:
            return [self._quote(terms, target, hits[target], hits[target]) for target in targets]
        prefills: dict[Target, Quote] = {}
        quotes = []
        for target in targets:
            ways = [self._alone_or_pulling(terms, target, hits[target], holder, held)]
            helpers = self._context.prefillers_for(job, target)
            if target.connector and target.connector.needs_both_roles:
                ways.clear()
            elif holder and held > hits[target] and self._prefills_as_holder(job, holder, target):
                helpers = [*helpers, holder]
            unpriced = [each for each in helpers if each not in prefills]
            for each, hit in self._context.hits_on(job, unpriced).items() if unpriced else ():
                only_prefill = terms._replace(steps=0)
                if each.role == "prefill" and not each.load.requests:
                    only_prefill = only_prefill._replace(gpu_price=0)  # It has no other use.
                prefills[each] = self._alone_or_pulling(only_prefill, each, hit, holder, held)
            if helpers:
                remote = min((prefills[each] for each in helpers), key=itemgetter(0))
                ways.append(self._after_prefill(terms, target, hits[target], remote))
            quotes.append(min(ways, key=itemgetter(0)))
        return quotes

    def _prefills_as_holder(self, job: Job, holder: Target, target: Target) -> bool:
        """An engine that passes on only what it has just prefilled moves a prefix that way."""
        needs_request = holder.can_send_to(target) and not holder.serves_cache_to(target)
        return job.may_split and needs_request and holder not in job.unfit

    def _alone_or_pulling(
        self, terms: _Terms, target: Target, hit: int, holder: Target | None, held: int
    ) -> Quote:
        alone = self._quote(terms, target, hit, hit)
        if not (holder and held - hit >= tuning.LEAST_PULL and holder.serves_cache_to(target)):
            return alone
        seconds = self._learned.links.seconds(holder, target, held - hit, terms.now)
        if seconds > target.cost.prefill(hit, held):
            return alone
        quote = self._with_transfer(self._quote(terms, target, hit, held), seconds)
        return min(alone, quote._replace(source=(holder, held)), key=itemgetter(0))

    def _after_prefill(self, terms: _Terms, target: Target, hit: int, remote: Quote) -> Quote:
        tokens = terms.job.prompt.tokens
        seconds = self._learned.links.seconds(remote.target, target, tokens - hit, terms.now)
        quote = self._with_transfer(self._quote(terms, target, hit, tokens), seconds)
        delay = seconds + remote.delay + remote.prefill
        return quote._replace(price=quote.price + remote.price, delay=delay, remote=remote)

    def _with_transfer(self, quote: Quote, seconds: float) -> Quote:
        price = tuning.LINK_PRICE * seconds + tuning.SPILL_SECONDS
        return quote._replace(price=quote.price + price, copy=quote.copy + price, delay=seconds)

    def _quote(self, terms: _Terms, target: Target, hit: int, cached: int) -> Quote:
        """The worker has `hit` tokens, and will have `cached` when it starts."""
        job, now, best, steps, in_use, gpu_price, stall_price = terms
        shelf, cost, size, tokens = target.shelf, target.cost, self._size, job.prompt.tokens
        prefill, typical = cost.prefill(cached, tokens), self._learned.typical
        # As on a typical worker: a slow one takes longer, but its time is worth that much less.
        gpu_time = typical.prefill(cached, tokens)
        work = prefill + steps * cost.read * tokens
        decoding = steps * cost.step_time(target.context + tokens)
        blocks = tokens // size - in_use.get(shelf, 0) if job.generates else 0
        damage = self._damage(shelf, (tokens - hit) // size, now)
        stay = prefill + decoding

        rank = target.backlog.rank(tokens - cached, job.prompt.hashes, now)
        ahead, passed = target.backlog.ahead(rank, now)
        price = ahead + _wait(target, blocks, work, stay) + prefill * (1 + passed) + damage
        if hit and shelf.tiered:  # It waits for this, but no GPU does.
            price += LOAD_SHARE * self._context.below_device(job, target) * cost.token
        price += gpu_price * (gpu_time + damage) + self._tpot_penalty(target, tokens, work, now)
        price += stall_price * (decoding + target.load.requests * work)
        price += tuning.CROWDING * gpu_time * shelf.size / (shelf.capacity or 1)
        if target.role == "decode":
            price += tuning.DECODER_PREFILL_PRICE * prefill
        copy = 0.0
        if cached < best and gpu_time:
            avoidable = 1 - typical.prefill(best, tokens) / gpu_time
            price += avoidable * tuning.SPILL_SECONDS
            copy = avoidable * (prefill + gpu_price * gpu_time + tuning.SPILL_SECONDS)
        service = max(work, stay * blocks / shelf.device, stay / target.slots.value)
        return Quote(price, target, prefill, service, damage, copy, blocks, rank)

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
