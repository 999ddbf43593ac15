"""Turns a trace's block ids into chained hashes, a whole prompt at a time."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]


def chain_ids(ids: Sequence[int], tokens: int, block_size: int) -> Hashes:
    """One hash for each whole block, which depends on every id up to it and on their order."""
    whole = tokens // block_size
    if abs(len(ids) - whole) > 1:
        raise ValueError(
            f"{len(ids)} hash_ids do not fit {tokens} tokens in blocks of {block_size}"
        )
    blocks = np.array(ids[:whole], dtype=np.uint64)
    places = np.arange(1, len(blocks) + 1, dtype=np.uint64)
    return np.cumsum(_scramble(_scramble(blocks) + places), dtype=np.uint64)


def salted(hashes: Hashes, salt: int) -> bytes:
    """Packed hashes that share as the originals do, but nothing with those of another salt."""
    return (hashes + np.uint64(salt)).tobytes()


def shared_blocks(one: Hashes, other: Hashes) -> int:
    length = min(len(one), len(other))
    return int(np.count_nonzero(one[:length] == other[:length]))  # Chains never meet again.


def _scramble(values: Hashes) -> Hashes:
    """SplitMix64's mixing step. Arithmetic wraps at 64 bits."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))
