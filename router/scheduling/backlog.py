"""The prefill that a worker has been sent and has not yet done, as a gateway can estimate it.

Engines prefill in order of arrival. So a first token shows that everything sent before its request
is done, and between first tokens the cost model says how fast the rest goes.
"""

from typing import NamedTuple

from router.scheduling.cost import CostModel


class Progress(NamedTuple):
    """A running total of a worker's prefill, in the units of an `Effort`."""

    tokens: float = 0.0
    attention: float = 0.0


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

    def done(self, now: float) -> Progress:
        """How much of `sent` should have been computed by now."""
        if now >= self.free_at:
            return self.sent
        share, left = (self.free_at - now) / (self.free_at - self._as_of), self._left
        return Progress(
            self.sent.tokens - share * left.tokens, self.sent.attention - share * left.attention
        )

    def add(self, tokens: float, attention: float, cost: CostModel, now: float) -> None:
        done = self.done(now)
        self.sent = Progress(self.sent.tokens + tokens, self.sent.attention + attention)
        self.reached(done, cost, now)

    def reached(self, done: Progress, cost: CostModel, now: float) -> None:
        """Exactly this much has been computed."""
        left = Progress(self.sent.tokens - done.tokens, self.sent.attention - done.attention)
        self._left, self._as_of = left, now
        self.free_at = now + cost.token * left.tokens + cost.attention * left.attention

    def passed(self, done: Progress, cost: CostModel, now: float) -> None:
        """At least this much has been computed, or dropped."""
        if self.done(now).tokens < done.tokens:
            self.reached(done, cost, now)
