"""Starts requests on the workers that the policy picks, and keeps the books until they end."""

from collections.abc import Callable

from router.index.tree import PrefixTree
from router.policies.base import Hits, Policy
from router.scheduling.correction import correct_tree
from router.scheduling.job import Counts, Job, Placement
from router.scheduling.ledger import Ledger, Target


class Scheduler:
    def __init__(
        self, policy: Policy, tree: PrefixTree, block_size: int, clock: Callable[[], float]
    ) -> None:
        self.policy = policy
        self.tree = tree
        self.block_size = block_size
        self.clock = clock
        self.ledger = Ledger()

    def add_target(self, name: str) -> Target:
        target = self.ledger.targets[name] = Target(name, self.tree.shelf(name))
        return target

    def submit(self, job: Job) -> None:
        """Take a request. `job.on_start` is called once it has a placement."""
        hits = self.hits(job)
        self._start(job, self.policy.choose(job, hits), hits)

    def hits(self, job: Job) -> Hits:
        blocks = self.tree.match(job.prompt.hashes)
        return {t: blocks.get(t.shelf, 0) * self.block_size for t in job.candidates()}

    def first_token(self, job: Job) -> None:
        placement = job.placement
        assert placement is not None
        placement.first_token = self.clock()
        placement.target.charge(0, -placement.prefill, 0)
        placement.prefill = 0

    def finish(self, job: Job, counts: Counts | None) -> None:
        """End a request, however it went. `counts` is None if it did not run to its end.

        Finishing twice is harmless, and a finished job may be submitted again.
        """
        placement, job.placement = job.placement, None
        if placement is None:
            return
        now = self.clock()
        placement.target.charge(-1, -placement.prefill, -job.prompt.tokens)
        if counts is not None:
            correct_tree(self.tree, job, placement, counts, self.block_size, now)
            partial = job.prompt.tokens % self.block_size
            self.tree.release(placement.claim, (partial + counts.output) // self.block_size, now)
        else:
            self.tree.release(placement.claim, None if placement.first_token is None else 0, now)

    def _start(self, job: Job, target: Target, hits: Hits) -> None:
        now, tokens = self.clock(), job.prompt.tokens
        # Engines reuse whole blocks of their own size, and always compute the last token.
        predicted = max(min(hits[target], tokens - 1), 0)
        predicted -= predicted % (target.block_size or 1)
        claim = self.tree.claim(target.shelf, job.prompt.hashes, 0, now)
        best = max(hits.values())
        job.placement = Placement(target, claim, now, predicted, best, tokens - predicted)
        target.charge(1, tokens - predicted, tokens)
        job.on_start(job)
