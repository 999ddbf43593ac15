"""NVIDIA Dynamo's KV router: prefill work plus the cache that running requests would hold."""

from router.scheduling.job import Job
from router.scheduling.policy import Hits, Policy
from router.scheduling.target import Target

DEFAULT_BLOCK = 16


class Dynamo(Policy):
    credit = 1
    host_credit = 0.75
    scale = 1
    request_weight = 0

    def choose(self, job: Job, hits: Hits) -> Target | None:
        tokens, size = job.prompt.tokens, self.context.block_size
        shared = self.context.tree.in_use(job.prompt.hashes)

        def cost(target: Target) -> float:
            below = self.context.below_device(job, target)
            credit = self.credit * (hits[target] - below) + self.host_credit * below
            prefill = max(target.load.prefill + tokens - credit, 0)
            active = (target.shelf.claimed - shared.get(target.shelf, 0)) * size + tokens
            requests = target.load.requests * (target.block_size or DEFAULT_BLOCK)
            return self.scale * prefill + active + self.request_weight * requests

        return self.cheapest(hits, cost)


class DynamoTuned(Dynamo):
    """The weights proposed for agent traffic."""

    credit = 2
    scale = 4
    request_weight = 64


class DynamoPull(DynamoTuned):
    """After routing, it pulls from any worker that has a longer prefix."""

    pulls_from = 1


class DynamoQueue(Dynamo):
    """Holds requests while every worker is busy, and starts the shortest prefill first."""

    busy_tokens = 8192
    """One engine step's worth of prefill."""

    def choose(self, job: Job, hits: Hits) -> Target | None:
        if all(target.load.prefill > self.busy_tokens for target in hits):
            return None
        return super().choose(job, hits)

    def rank(self, job: Job) -> float:
        return job.prompt.tokens - max(self.context.hits(job).values())
