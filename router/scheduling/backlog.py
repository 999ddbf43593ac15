"""The prefill that a worker has been sent and has not yet done, as a gateway can estimate it.

Most engines prefill in order of arrival. So a first token shows that everything sent before its
request is done, and between first tokens the cost model says how fast the rest goes.
"""

from math import inf
from typing import NamedTuple

from router.scheduling.cost import CostModel


class Progress(NamedTuple):
    """A running total of a worker's prefill, in the units of an `Effort`."""

    tokens: float = 0.0
    attention: float = 0.0

    def plus(self, more: Progress) -> Progress:
        return Progress(self.tokens + more.tokens, self.attention + more.attention)


class FirstBlock(NamedTuple):
    """The first block that a prefill computes. Any prompt that has it must wait for the prefill."""

    place: int = 0
    name: bytes = b""


class Backlog:
    """One worker's prefill from every gateway: what was sent, and when it should be done."""

    __slots__ = ("_as_of", "_left", "free_at", "sent", "silent_streams")

    def __init__(self) -> None:
        self.sent = Progress()
        self.free_at = 0.0
        self.silent_streams = 0
        """This gateway's streams that have shown no token yet."""
        self._left, self._as_of = Progress(), 0.0

    def seconds(self, now: float) -> float:
        """Until a new prefill would begin."""
        left = self.free_at - now
        if left >= 0:
            return left
        # A first token is overdue. The later it is, the longer it is likely to take.
        return -left / 2 if self.silent_streams else 0.0

    def rank(self, tokens: int, hashes: bytes, now: float) -> float:
        """Where a prompt with `tokens` to compute would stand, for `ahead`."""
        return inf

    def ahead(self, rank: float, now: float) -> tuple[float, int]:
        """The seconds until a new prefill would begin, and how many it would pass."""
        return self.seconds(now), 0

    def done(self, now: float) -> Progress:
        """How much of `sent` should have been computed by now."""
        if now >= self.free_at:
            return self.sent
        share, left = (self.free_at - now) / (self.free_at - self._as_of), self._left
        return Progress(
            self.sent.tokens - share * left.tokens, self.sent.attention - share * left.attention
        )

    def add(self, work: Progress, first: FirstBlock, cost: CostModel, now: float) -> None:
        self.lengthen(work, cost, now)

    def lengthen(self, work: Progress, cost: CostModel, now: float) -> None:
        """Add to the prefill that was sent last."""
        done = self.done(now)
        self.sent = self.sent.plus(work)
        self.reached(done, cost, now)

    def first_token(self, through: Progress, cost: CostModel, now: float) -> bool:
        """The prefill that brought `sent` to `through` is done. Is all before it done too?"""
        self.reached(through, cost, now)
        return True

    def reached(self, done: Progress, cost: CostModel, now: float) -> None:
        """Exactly this much has been computed."""
        left = Progress(self.sent.tokens - done.tokens, self.sent.attention - done.attention)
        self._left, self._as_of = left, now
        self.free_at = now + cost.token * left.tokens + cost.attention * left.attention

    def passed(self, done: Progress, cost: CostModel, now: float) -> None:
        """At least this much has been computed, or dropped."""
        if self.done(now).tokens < done.tokens:
            self.reached(done, cost, now)

    def clear(self, cost: CostModel, now: float) -> None:
        self.reached(self.sent, cost, now)
