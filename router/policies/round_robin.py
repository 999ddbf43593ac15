"""Each worker in turn."""

from router.scheduling.job import Job
from router.scheduling.policy import Hits, Policy
from router.scheduling.target import Target


class RoundRobin(Policy):
    _turn = -1

    def choose(self, job: Job, hits: Hits) -> Target:
        self._turn += 1
        return list(hits)[self._turn % len(hits)]
