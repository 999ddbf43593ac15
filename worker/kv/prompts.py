"""The tokens of what a worker has cached. Its hashes mean nothing to a peer, so it needs these."""

import numpy as np

from router.protocol.transfer import Prefix
from router.tokenizer.blocks import TOKEN_BYTES, count_blocks
from worker.kv.cache import PageRun, PrefixCache
from worker.kv.tiers import Tiers

LEAST_NEW_SHARE = 1 / 16
"""A prefix is listed only if this much of it is in none listed before."""


class CachedPrompts:
    """A cache as large as all the tiers, whose pages hold tokens in place of keys and values."""

    def __init__(self, tiers: Tiers, block_size: int) -> None:
        self._tiers = tiers
        self._cache = PrefixCache(sum(cache.capacity for cache in tiers.caches.values()))
        self._pages = np.empty((self._cache.capacity, block_size * TOKEN_BYTES), np.uint8)
        self._salts: dict[int, str] = {}
        """By the page of a prefix's first block."""

    def remember(self, hashes: bytes, tokens: bytes | memoryview, salt: str) -> None:
        cache, blocks = self._cache, min(count_blocks(hashes), self._cache.capacity)
        anchor = cache.lock(hashes, blocks)
        if new := cache.allocate(blocks - anchor.end):
            width = self._pages.shape[1]
            rows = np.frombuffer(tokens, np.uint8, len(new) * width, anchor.end * width)
            self._pages[new] = rows.reshape(-1, width)
            if not anchor.end:
                self._salts[new[0]] = salt
            anchor = cache.publish(anchor, hashes, cache.pages_to(anchor) + new, blocks)
        cache.release(anchor, [])

    def newest_first(self) -> list[Prefix]:
        """What the tiers still hold of each, up to twice their size in all."""
        prefixes, listed, room = [], set[PageRun](), 2 * self._cache.capacity
        for run in self._cache.newest_first():
            unlisted = [each for each in run.lineage() if each not in listed]
            held = self._tiers.peek(run.prefix()) if unlisted else 0
            if 0 < held <= room and held - unlisted[-1].start >= LEAST_NEW_SHARE * held:
                pages = self._cache.pages_to(run)[:held]
                prefixes.append(Prefix(self._pages[pages].tobytes(), self._salts[pages[0]]))
                listed.update(unlisted)
                room -= held
        return prefixes
