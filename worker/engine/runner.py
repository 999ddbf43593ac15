"""The seam between the engine and whatever computes its steps."""

from dataclasses import dataclass
from typing import Protocol

from worker.engine.step import Sample, Step


@dataclass(frozen=True, slots=True)
class ModelSpec:
    """What the engine must know of a runner's model."""

    context_tokens: int
    cache_tokens: int
    vocabulary: int
    end_tokens: frozenset[int]
    answer_tokens: int | None = None
    """Where a chat without `max_tokens` is cut, for a runner that never ends one itself."""
    bundle_seconds: float = 0.0
    """How long tokens between the first and the last may be held, to be sent together."""
    window: int | None = None
    """The model's own sliding window, if every layer has it."""


class Runner(Protocol):
    """Computes the engine's steps, one at a time."""

    spec: ModelSpec

    async def run(self, step: Step) -> list[list[Sample]]:
        """Make a step's copies and then compute it, without blocking the event loop.

        It may run up to `step.shape.repeats` times. Returns a list for each time it ran, with a
        sample for each draw. Only the first time has its pages yet, so a runner that writes pages
        runs it once.
        """

    def interrupt(self, received_at: float) -> None:
        """A request has come, so a step that is being repeated should not be begun again."""

    def close(self) -> None:
        """Wait for a step in progress, and give up any threads."""
