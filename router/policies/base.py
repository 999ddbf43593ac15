"""What a routing policy is."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from random import Random
from typing import Any, NamedTuple

from router.index.tree import PrefixTree
from router.scheduling.job import Counts, Job, Placement
from router.scheduling.ledger import Target
from router.scheduling.settings import QueueSettings

Hits = dict[Target, int]
"""Every worker that could take a request, with the prompt tokens that it has cached."""


@dataclass(frozen=True)
class Context:
    """All that a policy may consult, so that it runs alike in a gateway and in the simulator."""

    tree: PrefixTree
    block_size: int
    clock: Callable[[], float]
    random: Random
    settings: QueueSettings

    def hits(self, job: Job) -> Hits:
        blocks, size = self.tree.match(job.prompt.hashes), self.block_size
        return {target: blocks.get(target.shelf, 0) * size for target in job.candidates()}


class Decision(NamedTuple):
    job: Job
    target: Target
    hits: Hits
    reason: str = "policy"
    work: float = 0.0
    """Its expected GPU time, for a policy that shares that out between tenants."""


class Policy:
    """Most policies need only `choose`. One that holds requests may also `rank` them."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._queue: list[tuple[int, float, int, Job]] = []
        self._tickets = count()
        self._withdrawn = 0

    def choose(self, job: Job, hits: Hits) -> Target | None:
        """The worker for the first request in the queue, or None to hold it and those behind."""
        raise NotImplementedError

    def rank(self, job: Job) -> float:
        """A request's place in the queue, among those of its priority: lowest first."""
        return job.arrived

    def arrive(self, job: Job) -> None:
        heappush(self._queue, (-job.priority, self.rank(job), next(self._tickets), job))

    def withdraw(self, job: Job) -> None:
        """A held request was cancelled or refused."""
        self._withdrawn += 1
        if 2 * self._withdrawn > len(self._queue):
            self._queue, self._withdrawn = sorted(e for e in self._queue if e[-1].held), 0

    def shed(self, newcomer: Job) -> Job:
        """Which held request to refuse, now that the queue is over its limits."""
        return newcomer

    def release(self) -> Iterator[Decision]:
        """The requests to start now. Each is on its worker's books before the next is asked for."""
        while self._queue:
            job = self._queue[0][-1]
            if not job.held:
                heappop(self._queue)
                continue
            hits = self.context.hits(job)
            target = self.choose(job, hits)
            if target is None:
                return
            heappop(self._queue)
            yield Decision(job, target, hits)

    def started(self, job: Job, placement: Placement) -> None:
        """For a policy that learns, as are the next three."""

    def first_token(self, job: Job, placement: Placement) -> None:
        pass

    def ended(self, job: Job, placement: Placement, counts: Counts | None) -> None:
        pass

    def observed(self, target: Target) -> None:
        """A worker's gauges are new."""

    def served_elsewhere(self, tenant: str, work: float) -> None:
        """Another gateway has started this much of a tenant's work."""

    def forget(self, target: Target) -> None:
        """A worker has left."""

    def waiting_work(self, job: Job) -> float:
        """The GPU time that a request has yet to begin. Zero where speeds are not learned."""
        return 0.0

    def cheapest(self, targets: Iterable[Target], cost: Callable[[Target], Any]) -> Target:
        """The target of least cost. Ties are drawn by lot, so that they do not herd."""
        costs = {target: cost(target) for target in targets}
        least = min(costs.values())
        return self.context.random.choice([target for target in costs if costs[target] == least])
