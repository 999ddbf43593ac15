"""One step of the model as plain data: all that a runner is told, and all that it answers.

The engine changes none of it once it is made, except that page tables and token arrays grow at
their ends. So a runner may read it on another thread while the engine goes on, and need copy to
its device only what is new.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from worker.kv.copies import Copy


class Work(msgspec.Struct):
    """One sequence's part of a step: `tokens` to compute, the first at position `start`."""

    tokens: Sequence[int]
    """A token that the step before is still drawing is given as `~n`, for its `n`th draw."""
    start: int
    pages: list[int]
    """The sequence's page table. Its pages hold the keys and values before `start`."""
    yields_token: bool = True
    """False for a chunk that stops short of its prompt's end."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class StepShape(NamedTuple):
    """How much a step has to do, which is all that a timing model needs."""

    decodes: int
    """The sequences that compute one token each."""
    context: int
    """Their summed length."""
    prefills: list[tuple[int, int]]
    """The start and end of each prompt chunk."""
    copies: list[Copy]
    """Pages to move between tiers, in order, beside the computing and before the next step."""
    repeats: int
    """How many times in a row the step could run, if nothing arrived meanwhile."""


def copyable_tokens(step_tokens: int, context: int, prefills: list[tuple[int, int]]) -> int:
    """About how many tokens' KV cache crosses PCIe while a step computes.

    The ratios are those of an 8B model on an H100, at 25 GB/s. Larger models hide more.
    """
    computing = sum((end - start) * (4 + start // 8192) for start, end in prefills)
    return min(step_tokens, 1024) + context // 128 + computing


class Step(NamedTuple):
    """What the engine hands to a runner."""

    shape: StepShape
    batch: list[Work]
    """The decodes, and then the prompt chunks. A step of copies alone has neither."""
    oldest_arrival: float
    """When the first of its requests came. An idle GPU would have begun then."""


class Sample(msgspec.Struct):
    """A token that a runner chose. Logprobs are filled in only for a request that asked."""

    token: int
    logprob: float = 0.0
    alternatives: Sequence[tuple[int, float]] = ()
