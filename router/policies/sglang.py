"""SGLang's cache-aware policy: the longest match, until the fleet is out of balance."""

from router.index.tree import PrefixTree
from router.scheduling.job import Job
from router.scheduling.policy import Context, Hits, Policy
from router.scheduling.target import Target

TREE_TOKENS = 67_108_864 // 4
"""Its limit is in characters, and unrelated to the workers' caches."""


class Sglang(Policy):
    """The rule, on the gateway's view of the caches. Of equal holders it takes the least busy."""

    match_share = 0.3
    imbalance = 64
    imbalance_ratio = 1.5

    def choose(self, job: Job, hits: Hits) -> Target:
        loads = [target.load.requests for target in hits]
        most, least, best = max(loads), min(loads), max(hits.values())
        imbalanced = most - least > self.imbalance and most > self.imbalance_ratio * least
        if imbalanced or best <= self.match_share * job.prompt.tokens:
            return self.cheapest(hits, lambda target: target.load.requests)
        holders = [target for target in hits if hits[target] == best]
        return self.cheapest(holders, lambda target: target.load.requests)


class SglangAsShipped(Sglang):
    """The same rule on a tree of its own, which knows nothing of evictions."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sent = PrefixTree(TREE_TOKENS // context.block_size)

    def choose(self, job: Job, hits: Hits) -> Target:
        sent, size = self._sent, self.context.block_size
        blocks = sent.match(job.prompt.hashes)
        target = super().choose(job, {t: blocks.get(sent.shelf(t.name), 0) * size for t in hits})
        sent.store(sent.shelf(target.name), job.prompt.hashes, 0, self.context.clock())
        sent.trim(sent.shelf(target.name))
        return target
