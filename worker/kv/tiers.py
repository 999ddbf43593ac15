"""Host memory and disk: where evicted pages go, and come back from.

Each tier is a `PrefixCache` of its own. Eviction takes tails, which mean nothing without their
heads, so a tier takes in whatever it lacks of the whole prefix. No data moves here: the copies
are listed for the runner.
"""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

from router.protocol.events import Tier
from worker.kv.cache import PageRun, PrefixCache


class Copy(NamedTuple):
    """Pages to move between tiers. A later copy may overwrite what an earlier one reads."""

    source: Tier
    source_pages: list[int]
    target: Tier
    target_pages: list[int]


class Tiers:
    """The device's cache and those below it, with the copies that are due between them."""

    def __init__(self, device: PrefixCache, host_pages: int = 0, disk_pages: int = 0) -> None:
        sizes = {Tier.HOST: host_pages, Tier.DISK: disk_pages}
        self.lower = {tier: PrefixCache(pages) for tier, pages in sizes.items() if pages}
        self.caches = {Tier.DEVICE: device} | self.lower
        self.loaded_pages = 0
        self._copies: list[Copy] = []
        for above, below in pairwise(self.caches):
            self.caches[above].on_evict = partial(self._move_down, above, below)

    def peek(self, hashes: bytes) -> int:
        """How many leading blocks can be had without computing them."""
        return max(cache.peek(hashes) for cache in self.caches.values())

    def lock(self, hashes: bytes, start: int, most: int) -> dict[Tier, PageRun]:
        """Keep blocks from `start` to `most` in their tiers while the device makes room."""
        locked = {}
        for tier, cache in self.lower.items():
            if (end := min(cache.peek(hashes), most)) > start:
                locked[tier], start = cache.lock(hashes, end), end
        return locked

    def load(self, locked: dict[Tier, PageRun], pages: list[int], start: int) -> int:
        """Fill `pages` from block `start` with what was locked. Returns where that ends."""
        for tier, anchor in locked.items():
            cache, end = self.lower[tier], anchor.end
            source = cache.pages_to(anchor)[start:]
            self._copies.append(Copy(tier, source, Tier.DEVICE, pages[start:end]))
            self.loaded_pages += end - start
            cache.release(anchor, [], evict_first=True)  # The device has these now.
            start = end
        return start

    def take_copies(self) -> list[Copy]:
        copies, self._copies = self._copies, []
        return copies

    def clear_lower(self) -> None:
        for cache in self.lower.values():
            cache.clear()

    def _move_down(self, above: Tier, below: Tier, run: PageRun) -> None:
        cache, hashes = self.caches[below], run.prefix()
        anchor = cache.lock(hashes, run.end)
        start, end = anchor.end, min(run.end, anchor.end + cache.available)
        if end > start:
            new = cache.allocate(end - start)
            source = self.caches[above].pages_to(run)[start:end]
            self._copies.append(Copy(above, source, below, new))
            anchor = cache.publish(anchor, hashes, cache.pages_to(anchor) + new, end)
        cache.release(anchor, [])
