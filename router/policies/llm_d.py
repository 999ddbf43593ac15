"""llm-d's endpoint picker, in its two usual profiles."""

from router.scheduling.job import Job
from router.scheduling.policy import Hits, Policy
from router.scheduling.target import Target

PREFILL_RATE = 15_928


class LlmdScores(Policy):
    """Profile A, the Helm default: a weighted sum of match, free cache and queue length."""

    match_weight = 3
    cache_weight = 2
    queue_weight = 2
    host_weight = 0.8

    def choose(self, job: Job, hits: Hits) -> Target:
        queues = [target.gauges.waiting for target in hits]
        longest, spread = max(queues), max(queues) - min(queues)

        def score(target: Target) -> float:
            discount = (1 - self.host_weight) * self.context.below_device(job, target)
            match = (hits[target] - discount) / max(job.prompt.tokens, 1)
            queue = (longest - target.gauges.waiting) / spread if spread else 1
            free = 1 - target.gauges.cache_use
            return self.match_weight * match + self.cache_weight * free + self.queue_weight * queue

        return self.cheapest(hits, lambda target: -score(target))


class LlmdSticky(Policy):
    """Profile B, the optimized baseline: stay with a good match unless it is far behind."""

    sticky_share = 0.8
    seconds_behind = 18

    def choose(self, job: Job, hits: Hits) -> Target:
        tokens = job.prompt.tokens
        whole_blocks = tokens - tokens % self.context.block_size
        sticky = [target for target in hits if hits[target] >= self.sticky_share * whole_blocks]
        others = [target for target in hits if target not in sticky]
        if not sticky or (others and _delay(sticky) - _delay(others) > self.seconds_behind):
            sticky = list(hits)
        return self.cheapest(sticky, lambda target: target.load.prefill + tokens - hits[target])


def _delay(targets: list[Target]) -> float:
    return min(target.load.prefill for target in targets) / PREFILL_RATE
