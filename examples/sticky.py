"""A policy of your own: stay with the cache unless another worker would start sooner."""

from router.policies import Policy


class Sticky(Policy):
    def choose(self, job, hits):
        free = [target for target in hits if target.load.prefill < 16_000]
        if not free:
            return None  # Hold it in the gateway, and ask again when something changes.
        home = max(hits, key=hits.get)
        if hits[home] > job.prompt.tokens / 2:
            return home
        return self.cheapest(free, lambda target: target.load.context)

    def rank(self, job):
        return job.prompt.tokens - max(self.context.hits(job).values())  # Cheapest first.
