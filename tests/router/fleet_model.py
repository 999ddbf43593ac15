"""A scheduler over named workers, with a clock that the test moves."""

from itertools import count
from random import Random
from zlib import crc32

from router.index.tree import PrefixTree
from router.policies import find_policy
from router.policies.base import Context
from router.scheduling.job import Counts, Job
from router.scheduling.scheduler import Scheduler
from router.scheduling.settings import QueueSettings
from router.tokenizer.blocks import BlockHasher, pack_tokens
from router.tokenizer.prompt import Prompt

BLOCK = 100


def prompt(**stretches):
    """prompt(a=300, b=200) is 300 tokens of one text and then 200 of another."""
    blocks = [
        crc32(name.encode()) for name, size in stretches.items() for _ in range(size // BLOCK)
    ]
    return Prompt(sum(stretches.values()), BlockHasher(1).chain(b"", pack_tokens(blocks)))


def unique(tokens, numbers=count()):  # noqa: B008
    return prompt(**{f"unique {next(numbers)}": tokens})


class Desk:
    def __init__(self, policy, names="ABC", cache_tokens=440_000, **queue):
        self.now = 0.0
        self.tree = PrefixTree(cache_tokens // BLOCK)
        context = Context(self.tree, BLOCK, lambda: self.now, Random(0), QueueSettings(**queue))
        self.scheduler = Scheduler(find_policy(policy), context)
        self.targets = {name: self.scheduler.add_target(name) for name in names}
        self.pool = list(self.targets.values())

    def wait(self, seconds):
        for _ in range(round(seconds / 0.05)):
            self.now += 0.05
            self.scheduler.tick()

    def submit(self, prompt, only=None, **fields):
        targets = [self.targets[name] for name in only] if only else self.pool
        job = Job(prompt, targets, lambda job: None, self.now, **fields)
        self.scheduler.submit(job)
        return job

    def serve(self, prompt, only=None, cached=None):
        """Run a request to its end, and return its worker's name."""
        job = self.submit(prompt, only)
        name = job.placement.target.name
        self.scheduler.finish(job, Counts(prompt.tokens, cached, 0))
        return name

    def load(self, name, requests=0, prefill=0, context=0):
        self.targets[name].charge(requests, prefill, context)

    def held_by(self, name, prompt):
        return self.tree.match(prompt.hashes).get(self.targets[name].shelf, 0) * BLOCK
