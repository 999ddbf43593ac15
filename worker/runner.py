"""The seam between the engine and whatever computes its steps."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from worker.generation import Generation, Sample
from worker.tiers import Copy


@dataclass(frozen=True, slots=True)
class ModelFacts:
    context_tokens: int
    cache_tokens: int
    vocabulary: int
    end_tokens: frozenset[int]
    answer_tokens: int | None = None
    """Where a chat without `max_tokens` is cut, for a runner that never ends one itself."""
    bundle_seconds: float = 0.0
    """How long tokens between the first and the last may be held, to be sent together."""
    obeys_grammars: bool = True
    """Whether its tokens come from a sampler that a `Guide` can hold to a grammar."""
    window: int | None = None
    """The model's own sliding window, if every layer has it."""


class Work(NamedTuple):
    """Compute tokens `start` to `end` of a generation. Those before are in its pages."""

    generation: Generation
    start: int
    end: int
    decodes: bool = False

    @property
    def yields_token(self) -> bool:
        return self.end == len(self.generation.tokens)


class Runner(Protocol):
    facts: ModelFacts

    async def copy(self, copies: list[Copy]) -> None:
        """Move pages between tiers, in order, ahead of the next step."""

    async def run(self, batch: list[Work], repeats: int) -> list[list[Sample]]:
        """Run a step at least once and at most `repeats` times, without blocking the event loop.

        Returns a list for each time it ran, with a sample for each work that yields a token.
        Only the first time has its pages yet, so a runner that writes pages runs it once.
        """

    def interrupt(self, received_at: float) -> None:
        """A request has come, so a step that is being repeated should not be begun again."""

    def close(self) -> None:
        """Wait for a step in progress, and give up any threads."""
