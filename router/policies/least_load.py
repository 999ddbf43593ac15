"""The worker with the fewest requests in flight."""

from router.scheduling.job import Job
from router.scheduling.policy import Hits, Policy
from router.scheduling.target import Target


class LeastLoad(Policy):
    def choose(self, job: Job, hits: Hits) -> Target:
        return self.cheapest(hits, lambda target: target.load.requests)
