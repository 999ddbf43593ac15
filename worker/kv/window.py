"""Page tables for sliding-window attention, where a token reads only sinks and recent tokens.

A page must be able to outlive those before it. So each block is cached as a prefix of its own,
one block long. Its chained hash still stands for everything before it.
"""

from collections.abc import Callable

from router.tokenizer.blocks import hash_at
from worker.kv.cache import PageRun
from worker.kv.sequence import Sequence
from worker.kv.tables import PageTables
from worker.kv.tiers import Tiers


class WindowTables(PageTables):
    """Page tables whose entries outside the window name some page, and are never read."""

    def __init__(self, tiers: Tiers, block_size: int, window: int, sink_tokens: int) -> None:
        super().__init__(tiers, block_size)
        self._window = window
        self._sinks = self.pages_for(sink_tokens)

    def peek(self, hashes: bytes, most: int) -> int:
        return self._reach(hashes, most, self.cache.peek)

    def lock(self, hashes: bytes, blocks: int) -> list[PageRun]:
        return [self.cache.lock(hash_at(hashes, block), 1) for block in self._needed(blocks)]

    def open(self, sequence: Sequence) -> bool:
        cache, tiers, pages = self.cache, self.tiers, self.pages_for(sequence.length)
        skipped = self._reach(sequence.hashes, self.reusable(sequence), tiers.peek)
        names = {block: hash_at(sequence.hashes, block) for block in self._needed(skipped)}
        found = {block: cache.root.children.get(name) for block, name in names.items()}
        in_use = sum(1 for run in found.values() if run and run.locks)
        wanted = len(names) - in_use + pages - skipped
        if wanted > cache.available or not tiers.may_allocate(wanted):
            return False
        locked = {block: cache.lock(names[block], 1) for block, run in found.items() if run}
        below = {block: tiers.lock(names[block], 0, 1) for block in names if block not in locked}
        sequence.pages = [0] * skipped + cache.allocate(pages - skipped)
        for block, run in locked.items():
            sequence.pages[block] = run.pages[0]
        for block, lower in below.items():
            (sequence.pages[block],) = page = cache.allocate(1)
            tiers.load(sequence, lower, page, 0)
        sequence.anchor, sequence.locked = cache.root, locked
        sequence.unshared = [*below, *range(skipped, pages)]
        sequence.computed = skipped * self.block_size
        return True

    def extend(self, sequence: Sequence) -> None:
        sequence.unshared.append(len(sequence.pages))
        super().extend(sequence)

    def publish(self, sequence: Sequence) -> None:
        self.slide(sequence, sequence.computed)

    def slide(self, sequence: Sequence, position: int) -> None:
        cache, blocks = self.cache, self._whole_blocks(sequence, position)
        while sequence.unshared and sequence.unshared[0] < blocks:
            block = sequence.unshared.pop(0)
            page = [sequence.pages[block]]
            sequence.locked[block] = cache.publish(
                cache.root, hash_at(sequence.hashes, block), page, 1
            )
            if sequence.pages[block] != page[0]:
                sequence.pages = [*sequence.pages[:block], *page, *sequence.pages[block + 1 :]]
        passed = range(self._sinks, self._first_block(position))
        for block in [block for block in sequence.locked if block in passed]:
            cache.release(sequence.locked.pop(block), [])

    def close(self, sequence: Sequence) -> None:
        self.cache.free += [sequence.pages[block] for block in sequence.unshared]
        for block in sorted(sequence.locked, reverse=True):  # Every match needs the sinks.
            self.cache.release(sequence.locked[block], [])
        sequence.locked, sequence.unshared = {}, []

    def _first_block(self, position: int) -> int:
        return max(position - self._window + 1, 0) // self.block_size

    def _needed(self, blocks: int) -> list[int]:
        """Which of the first `blocks` the tokens after them read."""
        first = max(self._first_block(blocks * self.block_size), self._sinks)
        return [*range(min(self._sinks, blocks)), *range(first, blocks)]

    def _reach(self, hashes: bytes, most: int, has: Callable[[bytes], int]) -> int:
        best, gap = 0, -1
        for block in range(most):
            if not has(hash_at(hashes, block)):
                if block < self._sinks:
                    break
                gap = block
            if gap < self._first_block((block + 1) * self.block_size):
                best = block + 1
        return best
