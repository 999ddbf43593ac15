"""The less busy of two workers drawn by lot."""

from router.scheduling.job import Job
from router.scheduling.policy import Hits, Policy
from router.scheduling.target import Target


class PowerOfTwo(Policy):
    def choose(self, job: Job, hits: Hits) -> Target:
        drawn = self.context.random.sample(list(hits), min(len(hits), 2))
        return self.cheapest(drawn, lambda target: target.load.requests)
