"""What a routing policy is: it says which worker takes a request, and in what order they go."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import inf
from random import Random
from typing import Any, NamedTuple

from router.index.tree import PrefixTree
from router.scheduling.job import Job
from router.scheduling.learning import Learned
from router.scheduling.pressure import Pressure
from router.scheduling.queue import Queue, QueueEntry, Wait
from router.scheduling.settings import QueueSettings
from router.scheduling.target import Target

Hits = dict[Target, int]
"""Every worker that could take a request, with the prompt tokens that it has cached."""
LOCAL_PREFILL_TOKENS, LOCAL_PREFILL_SHARE = 2048, 0.7
BUSY_PREFILL_TOKENS = 16_384


class PolicyError(Exception):
    """A mistake in a user's own policy. The message says which, and where."""


@dataclass
class Context:
    """All that a policy may consult of its pool. So it runs alike in a gateway and a simulation."""

    tree: PrefixTree
    block_size: int
    clock: Callable[[], float]
    random: Random
    settings: QueueSettings
    learned: Learned = field(default_factory=Learned)
    queue: Queue = field(default_factory=Queue)
    targets: list[Target] = field(default_factory=list)
    """The workers in service."""
    members: dict[str, list[Target]] = field(default_factory=dict)
    """Those that answer requests, under each model name that they list."""
    prefillers: dict[str, list[Target]] = field(default_factory=dict)
    """Likewise those that only prefill for them."""
    sources: list[Target] = field(default_factory=list)
    """The workers that can pass on KV cache, with those that are being drained."""

    def __post_init__(self) -> None:
        self.pressure = Pressure(self.targets, self.block_size)

    def candidates(self, job: Job) -> Sequence[Target]:
        """The workers that could take a request now."""
        targets = self.members.get(job.model, [])
        if job.unfit:
            targets = [target for target in targets if target not in job.unfit]
        if job.home and job.home in targets and (job.pinned or job.home not in job.avoid):
            return (job.home,)
        if job.pinned:
            return ()
        if job.avoid:
            targets = [target for target in targets if target not in job.avoid] or targets
        now = self.clock()
        return [target for target in targets if target.backoff_until <= now] or targets

    def hits(self, job: Job) -> Hits:
        return self.hits_on(job, self.candidates(job))

    def hits_on(self, job: Job, targets: Iterable[Target]) -> Hits:
        blocks, size = self.tree.match(job.prompt.hashes), self.block_size
        return {target: blocks.get(target.shelf, 0) * size for target in targets}

    def fallbacks(self, job: Job, chosen: Target) -> list[Target]:
        """The other candidates, for a proxy that cannot reach `chosen`: by match, then by load."""
        hits = self.hits(job)
        return sorted(hits.keys() - {chosen}, key=lambda each: (-hits[each], each.load.requests))

    def below_device(self, job: Job, target: Target) -> int:
        """The tokens of a worker's hit that it would load from host memory or disk."""
        if not target.shelf.tiered:
            return 0
        return self.tree.below_device(target.shelf, job.prompt.hashes) * self.block_size

    def prefillers_for(self, job: Job, target: Target) -> list[Target]:
        """The workers with the prefill role that could compute a prompt for `target`."""
        found = [each for each in self.prefillers.get(job.model, ()) if each.can_send_to(target)]
        now, excluded = self.clock(), job.unfit | job.avoid
        sound = [each for each in found if each not in excluded and each.backoff_until <= now]
        if target.connector and target.connector.needs_both_roles:
            return sound or found
        return sound if job.may_split else []

    def holder(self, job: Job) -> tuple[Target | None, int]:
        """The source that has computed most of a prompt, and how many tokens that is."""
        if not (self.sources and job.may_pull):
            return None, 0
        hashes, now = job.prompt.hashes, self.clock()
        blocks = self.tree.match(hashes)
        offers = {
            source: source.computed_blocks(hashes, blocks[source.shelf], now)
            for source in self.sources
            if source.shelf in blocks and source.backoff_until <= now and source not in job.avoid
        }
        best = max(offers, key=lambda each: (offers[each], -each.sending_until), default=None)
        return best, offers[best] * self.block_size if best else 0


class Start(NamedTuple):
    """A policy's verdict that a request starts now. The pool always follows it."""

    target: Target
    hits: Hits
    reason: str = "policy"
    source: tuple[Target, int] | None = None
    """A worker to pull the prefix from, and the tokens that it has."""
    prefill: Start | None = None
    """Where the prompt is computed, if not on `target`."""


class Policy:
    """A routing rule. Each pool has an instance of its own.

    Most rules need only `choose`, and one that holds requests may also `rank` them. `decide` and
    `order` are what the pool calls. A rule overrides those to let requests pass each other.
    """

    backfills = False
    """Whether a new request may start ahead of waiting ones of its own tenant and priority."""
    decides_early = False
    """Whether a prompt may come with an estimated length, and hashes only just past its match."""
    pulls_from = inf
    """The lead, in tokens, at which the chosen worker pulls a prefix from one that has more."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def choose(self, job: Job, hits: Hits) -> Target | None:
        """The worker for the first request in the queue, or None to hold it and those behind."""
        raise NotImplementedError

    def rank(self, job: Job) -> float:
        """A request's place in the queue, among those of its tenant and priority: lowest first."""
        return job.arrived

    def decide(self, entry: QueueEntry, offered: Sequence[Target]) -> Start | Wait:
        """Called for a new request, and for each that `order` gives or whose wait is due.

        It may start only on one of the `offered` workers. With none, it is just given its place.
        """
        job, wait = entry.job, entry.wait
        if wait and not offered:
            return wait
        rank, hits = wait.rank if wait else self.rank(job), self.context.hits(job)
        if offered and (target := self.choose(job, hits)):
            return self._with_transfer(job, Start(target, hits))
        cached, learned = max(hits.values()), self.context.learned
        return wait or Wait(rank, learned.work(job, cached, learned.typical), cached)

    def order(
        self, queue: Queue, freed: list[Target] | None
    ) -> Iterator[tuple[QueueEntry, Sequence[Target]]]:
        """The waiting requests to try, each with the workers to offer it, until one starts.

        It is called after each event that could let one start. `freed` are the workers that the
        event was about, or None for a tick.
        """
        head = next(queue.heads([]))
        yield head, self.context.candidates(head.job)

    def cheapest(self, targets: Iterable[Target], cost: Callable[[Target], Any]) -> Target:
        """The target of least cost. Ties are drawn by lot, so that they do not herd."""
        costs = {target: cost(target) for target in targets}
        least = min(costs.values())
        return self.context.random.choice([target for target in costs if costs[target] == least])

    def _with_transfer(self, job: Job, start: Start) -> Start:
        """Dynamo's rule for remote prefill, and otherwise a pull by `pulls_from`."""
        target, tokens, context = start.target, job.prompt.tokens, self.context
        if prefillers := context.prefillers_for(job, target):
            hits, new = context.hits_on(job, prefillers), tokens - start.hits[target]
            chosen = self.cheapest(hits, lambda each: each.load.prefill - hits[each])
            is_short = new < min(LOCAL_PREFILL_TOKENS, LOCAL_PREFILL_SHARE * tokens)
            stays = is_short or chosen.load.prefill > BUSY_PREFILL_TOKENS
            if not stays or (target.connector and target.connector.needs_both_roles):
                return start._replace(prefill=Start(chosen, hits))
        source, held = context.holder(job) if self.pulls_from < inf else (None, 0)
        if (
            source
            and source.serves_cache_to(target)
            and held - start.hits[target] >= self.pulls_from
        ):
            return start._replace(source=(source, held))
        return start
