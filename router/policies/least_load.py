"""The worker with the fewest requests in flight."""

from router.policies.base import Hits, Policy
from router.scheduling.job import Job
from router.scheduling.ledger import Target


class LeastLoad(Policy):
    def choose(self, job: Job, hits: Hits) -> Target:
        return self.cheapest(hits, lambda target: target.load.requests)
