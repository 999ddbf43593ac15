"""One choice of one request: its tokens, its text, and when it stops."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

import msgspec

from router.protocol.errors import ApiError
from router.tokenizer.blocks import HASH_BYTES, count_blocks
from worker.engine.guide import Guide
from worker.engine.sampling import Draw, Sampling
from worker.engine.step import Sample
from worker.engine.text import Detokenizer, StopFinder
from worker.kv.hashing import PageHasher
from worker.kv.sequence import Sequence


class Delta(msgspec.Struct):
    """What was added to choice `index`, up to `sample`. With logprobs, that is one token."""

    index: int
    sample: Sample
    text: str
    finish_reason: str | None


@dataclass(eq=False, slots=True, kw_only=True)
class Generation(Sequence):
    """A sequence with its tokens. It turns samples into text, and delivers that to its request."""

    index: int
    tokens: array[int]
    """The prompt, then everything generated."""
    salt: str
    sampling: Sampling
    stop_tokens: frozenset[int]
    random: Random
    """Its own source, so that a seed gives the same draws whatever else is in the batch."""
    hasher: PageHasher
    detokenizer: Detokenizer
    stop_finder: StopFinder
    deliver: Callable[[Delta | ApiError], None]
    received_at: float
    """When its request came, before it was tokenized."""
    guide: Guide | None = None
    followers: list[Generation] = field(default_factory=list)
    """Other choices for this prompt. They start once it is cached, so it is computed once."""

    uniform: float | None = None
    """The next token's random number. It is kept if a step fails, so that a seed still holds."""
    unsent: int = 0
    """How many of the last tokens are held for a bundle."""
    done: bool = False
    started_at: float | None = None
    first_token_at: float | None = None

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    def hash_new_blocks(self) -> None:
        hashed = count_blocks(self.hashes) * self.hasher.block_size
        if len(self.tokens) - hashed < self.hasher.block_size:
            return
        new = self.tokens[hashed:].tobytes()
        if self.hashes:
            self.hashes += self.hasher.chain(self.hashes[-HASH_BYTES:], new)
        else:
            self.hashes = self.hasher.of_prompt(new, self.salt)

    def draw(self, mask: bytes | None) -> Draw:
        if self.uniform is None:
            self.uniform = 1 - self.random.random()
        least = self.sampling.min_tokens
        banned = self.stop_tokens if least and self.output_tokens < least else ()
        return Draw(self.sampling, self.uniform, self.tokens, self.prompt_tokens, banned, mask)

    def accept(self, samples: tuple[Sample, ...], send: bool) -> None:
        """Take tokens until one ends the generation. Unless `send`, they may be held back."""
        if self.guide and self.guide.failure:
            self.done = True
            self.deliver(self.guide.failure)
            return
        self.uniform = None
        one_by_one = self.stop_finder.stops or self.sampling.alternatives is not None
        for sample in samples:
            self.tokens.append(sample.token)
            self.unsent += 1
            if one_by_one or sample.token in self.stop_tokens:
                self._send(sample)
                if self.done:
                    break
        if self.unsent and (send or self.output_tokens in (1, self.max_tokens)):
            self._send(samples[-1])
        if len(self.tokens) % self.hasher.block_size < len(samples) or self.done:
            self.hash_new_blocks()

    def _send(self, newest: Sample) -> None:
        tokens, self.unsent = self.tokens[-self.unsent :].tolist(), 0
        stopped = newest.token in self.stop_tokens
        output = self.output_tokens
        last = stopped or output >= self.max_tokens
        text = self.detokenizer.feed(tokens[:-1] if stopped else tokens, last)
        if self.stop_finder.stops and output > self.sampling.min_tokens:
            text, found = self.stop_finder.feed(text, last)
            stopped |= found
        self.done = stopped or last
        reason = "stop" if stopped else "length" if last else None
        self.deliver(Delta(self.index, newest, text, reason))
