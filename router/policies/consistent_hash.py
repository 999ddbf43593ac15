"""Consistent hashing of the prompt's head, with bounded loads."""

from xxhash import xxh3_64_intdigest

from router.scheduling.job import Job
from router.scheduling.policy import Hits, Policy
from router.scheduling.target import Target
from router.tokenizer.blocks import count_blocks, hash_at


class ConsistentHash(Policy):
    head_tokens = 256
    load_factor = 1.25

    def choose(self, job: Job, hits: Hits) -> Target:
        hashes = job.prompt.hashes
        head = min(max(int(self.head_tokens) // self.context.block_size, 1), count_blocks(hashes))
        key = hash_at(hashes, head - 1)
        bound = self.load_factor * (sum(target.load.requests for target in hits) + 1) / len(hits)
        # Rendezvous order is a ring with endless points: as stable, and evenly spread.
        order = sorted(hits, key=lambda target: xxh3_64_intdigest(key + target.name.encode()))
        return next((target for target in order if target.load.requests <= bound), order[0])
