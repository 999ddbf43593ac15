"""The seam between the engine and whatever computes its steps."""

from dataclasses import dataclass
from typing import Protocol

from worker.engine.sampling import Draw
from worker.engine.step import Sample, Step


@dataclass(frozen=True, slots=True)
class ModelSpec:
    """What the engine must know of a runner's model."""

    context_tokens: int
    cache_tokens: int
    vocabulary: int
    end_tokens: frozenset[int]
    host_tokens: int = 0
    answer_tokens: int | None = None
    """Where a chat without `max_tokens` is cut, for a runner that never ends one itself."""
    bundle_seconds: float = 0.0
    """How long tokens between the first and the last may be held, to be sent together."""
    window: int | None = None
    """The model's own sliding window, if every layer has it."""
    overlaps: bool = False
    """Whether a step may start before the tokens of the one before have been read."""
    weights: str | None = None
    """A digest of all that its KV cache depends on. Without one, it swaps no pages with peers."""
    page_bytes: int = 0
    link_token: float = 0.0
    """Where the link to its peers is only emulated: the seconds that a token takes."""


class CopyFailed(Exception):
    """Pages could not be moved between tiers. No request is to blame."""


class Runner(Protocol):
    """Computes the engine's steps, in order, without blocking the event loop.

    Each step takes three calls: `start`, `sample` and `tokens`. With overlap, the next step's
    `start` comes between the last two. After an error, the next call is a `start`.
    """

    spec: ModelSpec

    async def start(self, step: Step) -> None:
        """Queue a step's forward pass, and its copies beside it."""

    async def sample(self, draws: list[Draw]) -> None:
        """Queue the sampling of the step last started: a draw for each work that yields a token."""

    async def tokens(self) -> list[list[Sample]]:
        """Wait for the step last sampled.

        It may run up to `step.shape.repeats` times. Returns a list for each time it ran, with a
        sample for each draw. Only the first time has its pages yet, so a runner that writes pages
        runs it once.
        """

    def interrupt(self, received_at: float) -> None:
        """A request has come, so a step that is being repeated should not be begun again."""

    def close(self) -> None:
        """Wait for a step in progress, and give up any threads."""
