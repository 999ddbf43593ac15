"""llm-d's endpoint picker, in its two usual profiles."""

from router.scheduling.job import Job
from router.scheduling.policy import Hits, Policy
from router.scheduling.target import Target

STICKY_SHARE = 0.8
HOST_WEIGHT = 0.8
PREFILL_RATE = 15_928
MOST_SECONDS_BEHIND = 18


class LlmdScores(Policy):
    """Profile A, the Helm default: a weighted sum of match, free cache and queue length."""

    def choose(self, job: Job, hits: Hits) -> Target:
        queues = [target.gauges.waiting for target in hits]
        longest, spread = max(queues), max(queues) - min(queues)

        def score(target: Target) -> float:
            discount = (1 - HOST_WEIGHT) * self.context.below_device(job, target)
            match = (hits[target] - discount) / max(job.prompt.tokens, 1)
            queue = (longest - target.gauges.waiting) / spread if spread else 1
            return 3 * match + 2 * (1 - target.gauges.cache_use) + 2 * queue

        return self.cheapest(hits, lambda target: -score(target))


class LlmdSticky(Policy):
    """Profile B, the optimized baseline: stay with a good match unless it is far behind."""

    def choose(self, job: Job, hits: Hits) -> Target:
        tokens = job.prompt.tokens
        whole_blocks = tokens - tokens % self.context.block_size
        sticky = [target for target in hits if hits[target] >= STICKY_SHARE * whole_blocks]
        others = [target for target in hits if target not in sticky]
        if not sticky or (others and _delay(sticky) - _delay(others) > MOST_SECONDS_BEHIND):
            sticky = list(hits)
        return self.cheapest(sticky, lambda target: target.load.prefill + tokens - hits[target])


def _delay(targets: list[Target]) -> float:
    return min(target.load.prefill for target in targets) / PREFILL_RATE
