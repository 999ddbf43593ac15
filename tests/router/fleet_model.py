"""A pool of named workers, with a clock that the test moves."""

from itertools import combinations, count
from random import Random
from zlib import crc32

from router.index.tree import PrefixTree
from router.policies import find_policy
from router.protocol.errors import ApiError
from router.scheduling.job import Counts, Job
from router.scheduling.scheduler import FleetScheduler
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


class Sent:
    """A submitted request, and what has become of it."""

    def __init__(self, pool, job):
        self.job, self.reservation, self.refusal = job, None, None
        self.entry = pool.submit(job, self._decided)

    def _decided(self, verdict):
        assert not (self.reservation or self.refusal)
        if isinstance(verdict, ApiError):
            self.refusal = verdict
        else:
            self.reservation = verdict[-1].reservation

    @property
    def waiting(self):
        return self.entry.wait is not None


class Rig:
    def __init__(self, policy, names="ABC", cache_tokens=440_000, **queue):
        self.now, self.sent = 0.0, []
        self.tree = PrefixTree(cache_tokens // BLOCK)
        self.scheduler = FleetScheduler(
            self.tree,
            BLOCK,
            find_policy(policy),
            QueueSettings(**queue),
            lambda: self.now,
            Random(0),
        )
        self.targets = {name: self.scheduler.add_target(name) for name in names}
        self.pool = self.scheduler.pool("")
        self.keep_in_service(names)

    def keep_in_service(self, names):
        """Every few workers serve a model that is named after them, for `only`."""
        subsets = [subset for size in (1, 2) for subset in combinations(names, size)]
        members = {"".join(subset): subset for subset in subsets} | {"": names}
        self.pool.set_members({m: [self.targets[n] for n in each] for m, each in members.items()})

    def wait(self, seconds):
        for _ in range(round(seconds / 0.05)):
            self.now += 0.05
            self.scheduler.tick()

    def submit(self, prompt, only="", **fields):
        self.sent.append(Sent(self.pool, Job(prompt, self.now, only, **fields)))
        return self.sent[-1]

    def first_token(self, sent):
        self.pool.first_token(sent.reservation)

    def finish(self, sent, counts):
        self.pool.withdraw(sent.entry)
        if sent.reservation:
            self.pool.release(sent.reservation, counts)

    def serve(self, prompt, only="", cached=None):
        """Run a request to its end, and return its worker's name."""
        sent = self.submit(prompt, only)
        self.finish(sent, Counts(prompt.tokens, cached, 0))
        return sent.reservation.target.name

    def load(self, name, requests=0, prefill=0, context=0):
        self.targets[name].charge(requests, prefill, context)

    def held_by(self, name, prompt):
        return self.tree.match(prompt.hashes).get(self.targets[name].shelf, 0) * BLOCK
