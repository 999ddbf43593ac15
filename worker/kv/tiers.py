"""Host memory and disk: where pages go before they are evicted, and come back from.

Each tier is a `PrefixCache` of its own. No data moves here: each step is given a bounded list of
copies, which the runner makes beside it. They touch no page that the step writes, and are done
before the next step begins. So eviction never copies: the coldest pages are saved ahead of it.
"""

from collections import deque
from itertools import pairwise
from typing import NamedTuple

from router.protocol.events import Tier
from worker.kv.cache import PageRun, PrefixCache
from worker.kv.copies import Copy
from worker.kv.sequence import Sequence

DISK_COST = 4
"""A page to or from disk takes as much of a step's budget as this many to or from host memory."""


class TierLoad(NamedTuple):
    """What is left to copy to the device of a prefix that is locked in a lower tier."""

    tier: Tier
    anchor: PageRun
    source_pages: list[int]
    target_pages: list[int]


class Tiers:
    """The device's cache and those below it, with the copies that are due between them."""

    def __init__(self, device: PrefixCache, host_pages: int = 0, disk_pages: int = 0) -> None:
        sizes = {Tier.HOST: host_pages, Tier.DISK: disk_pages}
        self.lower = {tier: PrefixCache(pages) for tier, pages in sizes.items() if pages}
        self.caches = {Tier.DEVICE: device} | self.lower
        self.headroom = min(cache.capacity for cache in self.caches.values()) // 4
        """How many of the device's next pages to be allocated are kept free or saved."""
        self.loads: dict[Sequence, deque[TierLoad]] = {}
        """From a sequence's admission until it has computed on what it loaded."""
        self.loaded_pages = 0
        self._device, self._below = device, dict(pairwise(self.caches))
        self._copies: list[Copy] = []
        self._budget = self._wanted = 0
        # Both are readings of the device's `allocated`.
        self._save_at = self._paused_until = 0

    def peek(self, hashes: bytes) -> int:
        """How many leading blocks can be had without computing them."""
        return max(cache.peek(hashes) for cache in self.caches.values())

    def lock(self, hashes: bytes, start: int, most: int) -> dict[Tier, PageRun]:
        """Keep blocks from `start` to `most` in their tiers, to be loaded or unlocked."""
        locked = {}
        for tier, cache in self.lower.items():
            if (end := min(cache.peek(hashes), most)) > start:
                locked[tier], start = cache.lock(hashes, end), end
        return locked

    def unlock(self, locked: dict[Tier, PageRun]) -> None:
        for tier, anchor in locked.items():
            self.lower[tier].release(anchor, [])

    def load(
        self, sequence: Sequence, locked: dict[Tier, PageRun], pages: list[int], start: int
    ) -> int:
        """Begin to fill `pages` from block `start` with what was locked. Returns the end."""
        for tier, anchor in locked.items():
            source = self.lower[tier].pages_to(anchor)[start:]
            load = TierLoad(tier, anchor, source, pages[start : anchor.end])
            self.loads.setdefault(sequence, deque()).append(load)
            start = anchor.end
        return start

    def end_load(self, sequence: Sequence) -> bool:
        """Drop whatever a sequence has yet to load. Was it still in `loads`?"""
        loads = self.loads.pop(sequence, None)
        for load in loads or ():
            self.lower[load.tier].release(load.anchor, [])
        return loads is not None

    def may_allocate(self, pages: int) -> bool:
        """Whether all that this would evict is saved. If not, the next copies see to it."""
        if not self._saving or self._save(Tier.DEVICE, pages):
            return True
        self._wanted = pages
        return False

    def begin_copies(self, budget: int) -> None:
        """Begin a step's copies, of about `budget` pages. Call it once the step has its pages."""
        self._budget = budget
        for loads in self.loads.values():
            while loads and self._budget > 0:
                self._load_piece(loads)

    def can_copy(self, into: Tier | None, pages: int) -> bool:
        """Whether the step has budget left for a copy, and has saved what that would evict."""
        room = into is None or not self._saving or self._save(into, pages)
        return room and self._budget > 0

    def add_copy(self, copy: Copy) -> None:
        self._copies.append(copy)
        self._budget -= len(copy.source_pages) * _cost(copy.slowest_tier)

    def take_copies(self) -> list[Copy]:
        """End a step's copies. What is left of its budget saves the coldest pages."""
        due = self._wanted or self._device.allocated >= self._save_at
        if due and self._saving and self._save(Tier.DEVICE, max(self._wanted, self.headroom)):
            self._save_at = self._device.allocated + self.headroom // 32
        copies, self._copies, self._budget, self._wanted = self._copies, [], 0, 0
        return copies

    def copies_failed(self) -> None:
        """There is no telling which were made. A full disk would fail again, so saving pauses."""
        self.clear_lower()
        self._paused_until = self._device.allocated + self._device.capacity

    def clear_lower(self) -> None:
        for cache in self.lower.values():
            cache.clear()

    @property
    def _saving(self) -> bool:
        return bool(self.lower) and self._device.allocated >= self._paused_until

    def _load_piece(self, loads: deque[TierLoad]) -> None:
        tier, anchor, source, target = loads[0]
        count = self._affordable(tier, len(source))
        self.add_copy(Copy(tier, source[:count], Tier.DEVICE, target[:count]))
        self.loaded_pages += count
        del source[:count], target[:count]
        if not source:
            loads.popleft()
            self.lower[tier].release(anchor, [], evict_first=True)  # The device has these now.

    def _save(self, tier: Tier, pages: int) -> bool:
        """Copy down what allocating `pages` would evict. Did the budget suffice?"""
        victims = self.caches[tier].victims(pages) if tier in self._below else ()
        return all(run.saved or self._save_run(tier, run) for run in victims)

    def _save_run(self, tier: Tier, run: PageRun) -> bool:
        """A tail means nothing without its head, so this copies the whole prefix, head first."""
        below = self._below[tier]
        cache, hashes = self.caches[below], run.prefix()
        anchor = cache.lock(hashes, run.end)
        start, end = anchor.end, min(run.end, anchor.end + cache.available)
        if end > start and self._save(below, min(end - start, self._budget)) and self._budget > 0:
            stop = start + self._affordable(below, end - start)
            new = cache.allocate(stop - start)
            self.add_copy(Copy(tier, self.caches[tier].pages_to(run)[start:stop], below, new))
            anchor = cache.publish(anchor, hashes, cache.pages_to(anchor) + new, stop)
        run.saved = anchor.end >= end
        cache.release(anchor, [])
        return run.saved

    def _affordable(self, tier: Tier, pages: int) -> int:
        """How many of `pages` the budget pays for: one at least."""
        return min(pages, max(self._budget // _cost(tier), 1))


def _cost(tier: Tier) -> int:
    return DISK_COST if tier is Tier.DISK else 1
