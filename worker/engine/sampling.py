"""What a runner needs in order to sample a sequence's next token."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec


class Sampling(msgspec.Struct, frozen=True):
    """A request's sampling settings, under the API's names."""

    temperature: float = 1
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    alternatives: int | None = None
    """How many of the likeliest tokens to report with each one. None: no logprobs at all."""


class Draw(NamedTuple):
    """The sampler's input for one token of one sequence."""

    sampling: Sampling
    uniform: float
    """The random number, in (0, 1], that picks the token."""
    shifts: dict[int, float]
    """What to add to single tokens' logits."""
    seen: Sequence[int]
    """The tokens that the repetition penalty applies to. Empty if there is no penalty."""
    mask: bytes | None
    """From a grammar: a bit for each token, lowest first, set if it is allowed."""


def next_draw(
    sampling: Sampling,
    uniform: float,
    tokens: Sequence[int],
    prompt_tokens: int,
    stop_tokens: Collection[int],
    mask: bytes | None = None,
) -> Draw:
    """The draw that follows `tokens`: a prompt, and its answer so far."""
    shifts = dict(sampling.logit_bias)
    if sampling.frequency_penalty or sampling.presence_penalty:
        for token, count in Counter(tokens[prompt_tokens:]).items():
            penalty = sampling.frequency_penalty * count + sampling.presence_penalty
            shifts[token] = shifts.get(token, 0) - penalty
    if len(tokens) - prompt_tokens < sampling.min_tokens:
        shifts |= dict.fromkeys(stop_tokens, float("-inf"))
    seen = tokens[:] if sampling.repetition_penalty != 1 else ()
    return Draw(sampling, uniform, shifts, seen, mask)
