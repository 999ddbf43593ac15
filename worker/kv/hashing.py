"""The names of a worker's pages."""

import secrets

from router.tokenizer.blocks import BlockHasher
from router.tokenizer.checkpoints import CheckpointCache, Encoding
from router.tokenizer.encoders import RawEncoder

MEMORY_BYTES = 16 << 20  # The hashes of about ten million tokens.


class PageHasher(BlockHasher):
    """Hashes under a random key, and pays only for the part of a prompt that is new to it."""

    def __init__(self, block_size: int) -> None:
        super().__init__(block_size, secrets.token_bytes(32))
        self._seen = CheckpointCache(MEMORY_BYTES)

    def of_prompt(self, tokens: bytes, salt: str) -> bytes:
        root = self.root(salt)
        return Encoding(self._seen, (salt,), RawEncoder(), tokens, self.fold, root).finish()[1]
