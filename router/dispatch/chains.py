"""The prompts of `previous_response_id` chains, whose history only their worker has."""

import secrets
from collections import OrderedDict
from typing import NamedTuple

from router.apis.codec import Asked
from router.scheduling.job import Counts
from router.tokenizer.blocks import HASH_BYTES, common_blocks, count_blocks
from router.tokenizer.prompt import Prompt

MOST_BYTES = 16 * 2**20
ENTRY_BYTES = 400
MOST_BLOCKS = 2**18


class _Stored(NamedTuple):
    tokens: int
    """Of its prompt and its output."""
    hashes: bytes
    preamble: int


class Chains:
    """The latest responses that this gateway has relayed, by the id that their client was given."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._stored: OrderedDict[str, _Stored] = OrderedDict()
        self._bytes = 0

    def remember(self, response_id: str, asked: Asked, prompt: Prompt, counts: Counts) -> None:
        if response_id in self._stored:
            return
        tokens = max(counts.prompt, count_blocks(prompt.hashes) * self._block_size)
        self._stored[response_id] = _Stored(tokens + counts.output, prompt.hashes, asked.preamble)
        self._bytes += ENTRY_BYTES + len(prompt.hashes)
        while self._bytes > MOST_BYTES:
            self._bytes -= ENTRY_BYTES + len(self._stored.popitem(last=False)[1].hashes)

    def continued(self, asked: Asked, own: Prompt) -> Prompt:
        """What the worker will compute, for a request whose `own` prompt lacks the history."""
        before = self._stored.get(str(asked.previous_response))
        if before is None:
            return Prompt(own.tokens, b"", exact=False)
        repeated = common_blocks(own.hashes, before.hashes) * self._block_size
        tokens = before.tokens + own.tokens - repeated
        known = before.hashes if asked.preamble == before.preamble else b""
        # Its new blocks need names only so that the next turn can match them.
        new = min(tokens // self._block_size, MOST_BLOCKS) - count_blocks(known)
        return Prompt(tokens, known + secrets.token_bytes(max(new, 0) * HASH_BYTES), exact=False)
