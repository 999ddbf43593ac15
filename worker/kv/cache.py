"""The paged KV cache: which pages are free, in use, or kept for a later prompt.

Every page is in one of three places: the free list, a running sequence's private tail, or
the trie. A page enters the trie only once it is full and computed. Trie pages that no
sequence has locked are evicted in LRU order of their release, tail first.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Protocol, Self

from router.tokenizer.blocks import cut_blocks
from router.tokenizer.trie import Run


class PageRun(Run):
    """A node of the trie: consecutive blocks of a prefix, and the pages that hold them."""

    __slots__ = ("locks", "pages", "saved")

    def __init__(self, parent: Self | None = None, hashes: bytes = b"") -> None:
        super().__init__(parent, hashes)
        self.pages: list[int] = []
        self.locks = 0
        self.saved = False
        """Whether the tier below has taken what it can of this prefix since its last use."""

    def split(self, depth: int) -> Self:
        upper = super().split(depth)
        kept = upper.end - upper.start
        upper.pages, self.pages = self.pages[:kept], self.pages[kept:]
        upper.locks, upper.saved = self.locks, self.saved
        return upper

    def absorb_parent(self) -> None:
        self.pages = self.parent.pages + self.pages
        super().absorb_parent()


class CacheWatcher(Protocol):
    """Is told as pages enter and leave the trie, for cache events."""

    def stored(self, run: PageRun, writer: object) -> None:
        """A run is new. `writer` is the sequence that computed it, or None for a copy."""

    def removed(self, hashes: bytes) -> None: ...


class PrefixCache:
    """The pages of one tier. `capacity` and every other count is in pages."""

    def __init__(self, pages: int) -> None:
        self.capacity = pages
        self.root = PageRun()
        self.free = list(range(pages - 1, -1, -1))
        self.evictable = 0
        self.allocated = 0
        """A running total."""
        self.watcher: CacheWatcher | None = None
        # Where released prefixes end, oldest first. A run above them goes after its last child.
        self._lru: OrderedDict[PageRun, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self.free) + self.evictable

    def peek(self, hashes: bytes) -> int:
        """How many leading blocks are cached."""
        return self.root.follow(hashes)[1]

    def lock(self, hashes: bytes, most: int) -> PageRun:
        """Lock up to `most` cached blocks of a prompt against eviction; return their end."""
        return self._lock_at(*self.root.follow(cut_blocks(hashes, 0, most)))

    def lock_if_room(self, hashes: bytes, most: int, then_allocate: int) -> PageRun | None:
        """`lock`, but only if the prompt could then grow to `then_allocate` pages."""
        node, depth = self.root.follow(cut_blocks(hashes, 0, most))
        idle = sum(min(run.end, depth) - run.start for run in node.lineage() if not run.locks)
        if then_allocate - depth > self.available - idle:
            return None
        return self._lock_at(node, depth)

    def pages_to(self, anchor: PageRun) -> list[int]:
        pages: list[int] = []
        for run in reversed(list(anchor.lineage())):
            pages += run.pages
        return pages

    def newest_first(self) -> list[PageRun]:
        """Where released prefixes end."""
        return list(reversed(self._lru))

    def victims(self, count: int) -> Iterator[PageRun]:
        """The runs that `allocate(count)` would evict from, in order."""
        wanted, passed, lost_children = count - len(self.free), set(), dict[PageRun, int]()
        for run in self._lru:
            if wanted <= 0:
                return
            passed.add(run)
            while wanted > 0 and not run.locks and lost_children.get(run, 0) == len(run.children):
                yield run
                wanted -= len(run.pages)
                run = run.parent
                lost_children[run] = lost_children.get(run, 0) + 1
                if not run.end or (run in self._lru and run not in passed):
                    break

    def allocate(self, count: int) -> list[int]:
        """Take `count` private pages. The caller has checked that they are `available`."""
        while len(self.free) < count:
            self._evict(count - len(self.free))
        self.allocated += count
        split = len(self.free) - count
        pages = self.free[split:]
        del self.free[split:]
        return pages

    def publish(
        self,
        anchor: PageRun,
        hashes: bytes,
        pages: list[int],
        blocks: int,
        writer: object = None,
    ) -> PageRun:
        """Share a sequence's first `blocks` pages, and move its lock to their end.

        Where another sequence got there first, `pages` is changed to point at that one's copy.
        """
        if blocks <= anchor.end:
            return anchor
        node, depth = anchor.follow(cut_blocks(hashes, 0, blocks))
        if depth < node.end:
            node = node.split(depth)
        if depth > anchor.end:
            self.free += pages[anchor.end : depth]
            pages[:depth] = self.pages_to(node)
        if depth < blocks:
            node = PageRun(node, cut_blocks(hashes, depth, blocks))
            node.pages = pages[depth:blocks]
            self.evictable += blocks - depth
            if self.watcher:
                self.watcher.stored(node, writer)
        self._lock(node, anchor)
        self._compress(node)
        return node

    def release(self, anchor: PageRun, pages: list[int], evict_first: bool = False) -> None:
        """Unlock a sequence's prefix and free its private tail."""
        self.free += pages[anchor.end :]
        for run in anchor.lineage():
            run.locks -= 1
            if not run.locks:
                self.evictable += len(run.pages)
            self._lru.pop(run, None)
        if anchor.end:
            self._lru[anchor] = None
            self._lru.move_to_end(anchor, last=not evict_first)
            self._compress(anchor)

    def clear(self) -> None:
        """Drop every page that is not in use."""
        while self.evictable:
            self._evict(self.evictable)

    def _lock_at(self, node: PageRun, depth: int) -> PageRun:
        if depth < node.end:
            node = node.split(depth)
        self._lock(node, self.root)
        return node

    def _lock(self, node: PageRun, above: PageRun) -> None:
        while node is not above:
            if not node.locks:
                self.evictable -= len(node.pages)
            node.locks += 1
            node.saved = False
            node = node.parent

    def _compress(self, node: PageRun) -> None:
        # Without this a long conversation would be one node a turn, and every walk would pay.
        upper = node.parent
        while upper.end and len(upper.children) == 1 and upper.locks == node.locks:
            self._lru.pop(upper, None)
            node.absorb_parent()
            upper = node.parent

    def _evict(self, wanted: int) -> None:
        run = next(iter(self._lru))
        if run.locks or run.children:
            del self._lru[run]  # Its release, or its last child's eviction, brings it back.
            return
        kept = max(len(run.pages) - wanted, 0)
        if self.watcher:
            self.watcher.removed(cut_blocks(run.hashes, kept, len(run.pages)))
        self.free += run.pages[kept:]
        self.evictable -= len(run.pages) - kept
        if kept:
            del run.pages[kept:]
            run.hashes, run.end = cut_blocks(run.hashes, 0, kept), run.start + kept
            return
        del self._lru[run]
        run.detach()
        upper = run.parent
        if upper.end and not upper.children and upper not in self._lru:
            self._lru[upper] = None
            self._lru.move_to_end(upper, last=False)
