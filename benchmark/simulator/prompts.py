"""Block hashes for a workload's turns, without any tokens."""

from typing import NamedTuple

import numpy as np

from benchmark.workloads.model import Traced, Turn
from router.tokenizer.prompt import Prompt


class Context(NamedTuple):
    """A conversation so far."""

    identity: int = 0
    tokens: int = 0
    hashes: bytes = b""

    def plus(self, key: int, tokens: int, block_size: int) -> Context:
        """A block is named by the part that completes it, and by all the parts before that."""
        identity, total = hash((self.identity, key)) >> 1, self.tokens + tokens
        blocks = np.arange(identity + self.tokens // block_size, identity + total // block_size)
        return Context(identity, total, self.hashes + blocks.tobytes())


def unfold(
    turn: Turn, before: Context | None, answer: int, block_size: int
) -> tuple[Prompt, Context]:
    """A turn's prompt, and the context once an answer with the key `answer` has followed it."""
    known = b""
    if isinstance(turn.prompt, Traced):
        context, known = Context(0, turn.prompt.tokens, turn.prompt.hashes), turn.prompt.answer
    else:
        context = before or Context()
        for part in turn.prompt:
            context = context.plus(part.key, part.tokens, block_size)
    prompt = Prompt(max(context.tokens, 1), context.hashes)
    after = context.plus(answer, turn.output_tokens, block_size)
    if known:
        start = context.hashes + known
        after = after._replace(hashes=start + after.hashes[len(start) :])
    return prompt, after
