"""LMetric (arXiv 2603.15202): prefill tokens times batch size, with no parameters."""

from router.scheduling.job import Job
from router.scheduling.policy import Hits, Policy
from router.scheduling.target import Target


class LMetric(Policy):
    def choose(self, job: Job, hits: Hits) -> Target:
        def cost(target: Target) -> int:
            prefill = target.load.prefill + job.prompt.tokens - hits[target]
            return prefill * (target.load.requests + 1)

        return self.cheapest(hits, cost)
