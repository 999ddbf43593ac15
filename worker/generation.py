"""One choice of one request: its tokens, its text, and when it stops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from router.protocol.errors import ApiError
from router.tokenizer.blocks import HASH_BYTES, BlockHasher, count_blocks, pack_tokens
from worker.parameters import Parameters
from worker.sequence import Sequence
from worker.text import Detokenizer, StopFinder


@dataclass(slots=True)
class Sample:
    """A token that a runner chose. Logprobs are filled in only for a request that asked."""

    token: int
    logprob: float = 0.0
    alternatives: list[tuple[int, float]] = field(default_factory=list)


@dataclass(slots=True)
class Delta:
    """What one token added to choice `index`."""

    index: int
    sample: Sample
    text: str
    finish_reason: str | None


@dataclass(eq=False, slots=True, kw_only=True)
class Generation(Sequence):
    index: int
    tokens: list[int]
    """The prompt, then everything generated."""
    parameters: Parameters
    stop_tokens: frozenset[int]
    random: Random
    """Its own source, so that a seed gives the same draws whatever else is in the batch."""
    hasher: BlockHasher
    detokenizer: Detokenizer
    stop_finder: StopFinder
    deliver: Callable[[Delta | ApiError], None]
    followers: list[Generation] = field(default_factory=list)
    """Other choices for this prompt. They start once it is cached, so it is computed once."""

    done: bool = False
    started_at: float | None = None
    first_token_at: float | None = None

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    def hash_new_blocks(self) -> None:
        hashed = count_blocks(self.hashes) * self.hasher.block_size
        if len(self.tokens) - hashed >= self.hasher.block_size:
            parent = self.hashes[-HASH_BYTES:] or self.hasher.root(self.parameters.cache_salt)
            self.hashes += self.hasher.chain(parent, pack_tokens(self.tokens[hashed:]))

    def accept(self, sample: Sample) -> None:
        self.tokens.append(sample.token)
        self.hash_new_blocks()
        stopped = sample.token in self.stop_tokens
        last = stopped or self.output_tokens >= self.max_tokens
        text = self.detokenizer.feed([] if stopped else [sample.token], last)
        if self.output_tokens > self.parameters.min_tokens:
            text, found = self.stop_finder.feed(text, last)
            stopped |= found
        self.done = stopped or last
        reason = "stop" if stopped else "length" if last else None
        self.deliver(Delta(self.index, sample, text, reason))
