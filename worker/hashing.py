"""The names of a worker's pages."""

import secrets

from router.tokenizer.blocks import HASH_BYTES, TOKEN_BYTES, BlockHasher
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
        return Encoding(self._seen, (salt,), RawEncoder(), tokens, self._fold, root).finish()[1]

    def _fold(self, carry: bytes, tokens: bytes) -> tuple[bytes, bytes]:
        parent, tokens = carry[:HASH_BYTES], carry[HASH_BYTES:] + tokens
        hashes = self.chain(parent, tokens)
        hashed = len(tokens) - len(tokens) % (self.block_size * TOKEN_BYTES)
        return (hashes[-HASH_BYTES:] or parent) + tokens[hashed:], hashes
