"""What a runner needs in order to sample a sequence's next token."""

from collections.abc import Collection, Sequence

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

    @property
    def penalizes(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Draw(msgspec.Struct):
    """The sampler's input for one token of one sequence."""

    sampling: Sampling
    uniform: float
    """The random number, in (0, 1], that picks the token."""
    tokens: Sequence[int]
    """The prompt and the answer so far, for penalties. The same array at every step."""
    prompt_tokens: int
    banned: Collection[int] = ()
    mask: bytes | None = None
    """From a grammar: a bit for each token, lowest first, set if it is allowed."""
