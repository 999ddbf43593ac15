"""Chained block hashes: how every part of prefixgate names a prefix.

Tokens are cut into blocks, and each block's hash covers the hash before it. Two prompts
therefore agree up to a block exactly when their hashes for that block are equal. A prompt's
hashes travel packed in one `bytes`, and a last partial block has none.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterable
from hashlib import blake2b

HASH_BYTES = 8
TOKEN_BYTES = 4


def pack_tokens(token_ids: Iterable[int]) -> bytes:
    return array("I", token_ids).tobytes()


class BlockHasher:
    """Makes block hashes. They are keyed, so nobody else can test a guess or craft a clash."""

    def __init__(self, block_size: int, secret: bytes = b"") -> None:
        self.block_size = block_size
        self._keyed = blake2b(key=blake2b(secret).digest(), digest_size=HASH_BYTES)

    def root(self, *namespace: str) -> bytes:
        """The hash that a chain starts from. Chains of different namespaces never meet."""
        state = self._keyed.copy()
        state.update(ascii(namespace).encode())
        return state.digest()

    def chain(self, parent: bytes, tokens: bytes) -> bytes:
        """Hashes of the whole blocks in packed `tokens`, which follow the hash `parent`."""
        width = self.block_size * TOKEN_BYTES
        fresh = self._keyed.copy
        hashes = []
        for start in range(0, len(tokens) - width + 1, width):
            state = fresh()
            state.update(parent + tokens[start : start + width])
            parent = state.digest()
            hashes.append(parent)
        return b"".join(hashes)

    def fold(self, carry: bytes, tokens: bytes) -> tuple[bytes, bytes]:
        """`chain`, piece by piece: the next carry, and the hashes of the blocks completed.

        A carry is the last hash, followed by the tokens that do not yet fill a block.
        """
        parent, tokens = carry[:HASH_BYTES], carry[HASH_BYTES:] + tokens
        hashes = self.chain(parent, tokens)
        hashed = len(tokens) - len(tokens) % (self.block_size * TOKEN_BYTES)
        return (hashes[-HASH_BYTES:] or parent) + tokens[hashed:], hashes


def count_blocks(hashes: bytes) -> int:
    return len(hashes) // HASH_BYTES


def cut_blocks(hashes: bytes, start: int, end: int) -> bytes:
    return hashes[start * HASH_BYTES : end * HASH_BYTES]


def hash_at(hashes: bytes, block: int) -> bytes:
    """The hash of one block, or nothing past the end."""
    start = block * HASH_BYTES
    return hashes[start : start + HASH_BYTES]


def common_blocks(one: bytes, other: bytes) -> int:
    """Hashes are chained, so once two prompts differ they differ in every later block."""
    blocks = range(min(count_blocks(one), count_blocks(other)))
    return bisect_left(blocks, True, key=lambda at: hash_at(one, at) != hash_at(other, at))
