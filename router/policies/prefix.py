"""The most cached prefix, among the workers that are not overloaded."""

from router.policies.base import Hits, Policy
from router.scheduling.job import Job
from router.scheduling.ledger import Target

NEGLIGIBLE_TOKENS = 32
"""About a chat template's opening, which every prompt shares."""
PATIENCE = 4
"""How many tokens of waiting a cached token is worth."""


class MostPrefix(Policy):
    def choose(self, job: Job, hits: Hits) -> Target:
        def cost(target: Target) -> float:
            saved = max(hits[target] - NEGLIGIBLE_TOKENS, 0)
            return target.load.prefill + target.load.context / 16 - PATIENCE * saved

        return self.cheapest(hits, cost)
