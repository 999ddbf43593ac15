"""A request, as scheduling sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from router.index.holdings import Claim
from router.protocol.errors import ApiError
from router.scheduling.ledger import Target
from router.tokenizer.prompt import Prompt

BACKGROUND = -100
"""The priority of batches: below any that a client can ask for."""


@dataclass(slots=True)
class Placement:
    target: Target
    claim: Claim
    started: float
    predicted: int
    """The tokens that the chosen worker should have cached."""
    best: int
    """The most that any worker had."""
    prefill: int
    """What this request still adds to its worker's prefill load."""
    reason: str
    work: float
    first_token: float | None = None


@dataclass(eq=False, slots=True)
class Job:
    prompt: Prompt
    targets: Sequence[Target]
    """The workers that could serve it."""
    on_decided: Callable[["Job"], None]
    """Called once it has a `placement` or a `refusal`."""
    arrived: float
    max_tokens: int | None = None
    reads_cache: bool = True
    """False where the request makes engines skip their cache, so that a miss proves nothing."""
    streamed: bool = True
    size: int = 0
    """The bytes that it keeps in memory while it is held."""
    tenant: str = ""
    priority: int = 0
    """Higher goes first."""
    home: Target | None = None
    """The worker that it must go to, unless that has left or failed it."""
    waited_before: float = 0.0
    """How long its client waited for the same prompt before giving up and trying again."""
    tried: list[Target] = field(default_factory=list)
    held: bool = False
    placement: Placement | None = None
    refusal: ApiError | None = None

    def waited(self, now: float) -> float:
        return now - self.arrived + self.waited_before

    def candidates(self) -> Sequence[Target]:
        """Its targets, without those that have failed it unless no other is left."""
        if self.home and self.home in self.targets and self.home not in self.tried:
            return (self.home,)
        if not self.tried:
            return self.targets
        return [target for target in self.targets if target not in self.tried] or self.targets


class Counts(NamedTuple):
    """What a worker reported of a request that it ran."""

    prompt: int
    cached: int | None
    output: int
