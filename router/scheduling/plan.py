"""What a pool grants a request: where it runs, and in which steps."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from router.index.entries import PrefixLock
from router.scheduling.backlog import Progress
from router.scheduling.job import Job
from router.scheduling.target import Mark, Target


class CacheMiss(NamedTuple):
    """Why part of a prompt must be computed, and the token at which it parts from a cached one."""

    cause: Literal["new", "diverged", "evicted", "holder_busy", "holder_down"]
    diverged_at: int | None = None


class Pull(NamedTuple):
    """KV cache that a request's worker fetches from another before it computes."""

    source: Target
    tokens: int
    seconds: float
    """How long it should take."""
    prefilled: bool
    """Whether the source computes the prompt for this very request, in the step before."""
    moves: bool
    """Whether the source should evict its copy first, as a conversation has left it."""
    timed: bool
    """Whether it has the link to itself, so that its time shows the link's speed."""


@dataclass(eq=False, slots=True)
class Reservation:
    """A request's load and prefix lock on one worker, until `Pool.release`.

    Only its pool writes to it.
    """

    job: Job
    target: Target
    lock: PrefixLock
    started: float
    predicted: int
    """The tokens that the chosen worker should have cached, with those it pulls."""
    best: int
    """The most that any worker had."""
    reason: str
    miss: CacheMiss
    through: Progress
    """The prefill that its worker had been sent, up to and with its own."""
    mark: Mark | None
    """Where its next sample starts. None if that would tell nothing of the worker's speed."""
    alone: bool
    """Whether its worker was idle when it started."""
    pull: Pull | None = None
    first_token: float | None = None

    @property
    def prefill(self) -> int:
        """What it still adds to its worker's prefill load."""
        return self.job.prompt.tokens - self.predicted if self.first_token is None else 0


class PlanStep(NamedTuple):
    """One call to one worker."""

    reservation: Reservation
    prefill_only: bool = False
    """It only brings the prompt into the KV cache, and the client sees nothing of it."""


Plan = tuple[PlanStep, ...]
"""Steps to take in order. The last one gives the answer, and is usually the only one."""
