"""The radix tree of which worker holds which prefix.

It forgets as an engine does. A worker's holdings are bounded by its cache size, output tokens
included. Eviction is LRU by the time of release, tail first, and blocks in use stay.
Sizes and depths are counted in blocks.
"""

from router.index.entries import Entry, Node, PrefixLock, Shelf
from router.protocol.events import Tier
from router.tokenizer.blocks import HASH_BYTES, count_blocks, cut_blocks


class PrefixTree:
    """One gateway's view of every worker's KV cache, by chained block hashes."""

    def __init__(self, default_capacity: int) -> None:
        self.root = Node()
        self.shelves: dict[str, Shelf] = {}
        self.default_capacity = default_capacity
        self.changed: dict[bytes, Node | None] | None = None
        """While a dict: the nodes to save, by name, with None for those that are gone."""

    def shelf(self, name: str) -> Shelf:
        if name not in self.shelves:
            self.shelves[name] = Shelf(name, self.default_capacity)
        return self.shelves[name]

    def describe(self, shelf: Shelf, capacity: int, generation: str) -> None:
        """Record a worker's cache size. A new `generation` means that the cache was emptied."""
        if shelf.generation and generation != shelf.generation:
            self._evict(shelf, shelf.size)
        shelf.capacity, shelf.generation = capacity, generation
        self.trim(shelf)

    def match(self, hashes: bytes) -> dict[Shelf, int]:
        """How many leading blocks each worker holds. Those that hold none are left out."""
        node, depth = self.root.follow(hashes)
        hits = dict.fromkeys(node.holders, depth)
        for upper in node.parent.lineage():
            if len(upper.holders) > len(hits):
                hits = dict.fromkeys(upper.holders, upper.end) | hits
        return hits

    def in_use(self, hashes: bytes) -> dict[Shelf, int]:
        """Like a match, but of blocks that running requests use."""
        node, depth = self.root.follow(hashes)
        used: dict[Shelf, int] = {}
        for upper in node.lineage():
            end = min(upper.end, depth)
            used = {shelf: end for shelf, entry in upper.holders.items() if entry.locks} | used
        return used

    def outgrows(self, hashes: bytes) -> bool:
        """Whether a prompt follows one stored prefix to its last node, and goes well beyond it."""
        node, _ = self.root.follow(hashes)
        return not node.children and count_blocks(hashes) > node.end + 1

    def below_device(self, shelf: Shelf, hashes: bytes) -> int:
        """How many blocks of its hit a worker would have to load from host memory or disk."""
        node, depth = self.root.follow(hashes)
        entries = ((upper, upper.holders.get(shelf)) for upper in node.lineage())
        return sum(min(n.end, depth) - n.start for n, e in entries if e and e.tier and not e.locks)

    def lock(self, shelf: Shelf, hashes: bytes, now: float) -> PrefixLock:
        """Record that a worker is about to run a prompt."""
        lock = self._lock(shelf, hashes, now)
        shelf.locks[lock] = None
        self.trim(shelf)
        return lock

    def unlock(self, lock: PrefixLock, output: int | None, now: float) -> None:
        """Record its end. With `output` None the prompt never ran, so what it added is dropped."""
        del lock.shelf.locks[lock]
        if output is not None and lock.shelf.tiered and not lock.shelf.exact:
            for node in lock.node.lineage():
                node.holders[lock.shelf].tier = Tier.DEVICE
        self._unlock(lock, output, now)
        self.trim(lock.shelf)

    def store(self, shelf: Shelf, hashes: bytes, output: int, used: float) -> None:
        """Record a prefix that a worker holds and is not using. `trim` afterwards."""
        self._unlock(self._lock(shelf, hashes, used), output, used)

    def expire(self, shelf: Shelf, before: float) -> None:
        """Forget what a worker has not used since `before`."""
        self._evict(shelf, shelf.size, before)

    def correct(self, shelf: Shelf, before: float, now: float) -> None:
        """`expire`, on evidence that only this gateway has seen."""
        self.expire(shelf, before)

    def trim(self, shelf: Shelf) -> None:
        if (excess := shelf.size - shelf.capacity - shelf.headroom) > 0:
            self._evict(shelf, excess)

    def set_view(self, shelf: Shelf, exact: bool, headroom: int = 0) -> None:
        """Say whether cache events tell all that a worker stores and evicts."""
        shelf.exact, shelf.headroom = exact, headroom
        self.trim(shelf)

    def set_tier(self, shelf: Shelf, hashes: bytes, start: int, tier: Tier) -> None:
        """The worker says that the fastest copy of these blocks, from `start` on, is in `tier`."""
        node, depth = self.root.follow(hashes)
        if depth <= start:
            return
        shelf.tiered = True
        last = node = self._split(node, depth) if depth < node.end else node
        while node.end > start:
            if node.start < start:
                self._split(node, start)
            if entry := node.holders.get(shelf):
                entry.tier = tier
                self._note(node)
            node = node.parent
        # Engines move a prefix down a few blocks at a time, which would leave a node for each.
        self._compress(next(iter(last.children.values()), last))

    def imitate_tiers(self, shelf: Shelf) -> None:
        """Without events: the device holds what was used last, and the rest has moved down."""
        room, seen = shelf.device - shelf.claimed, set()
        for leaf in reversed(shelf.lru):
            if leaf.holders[shelf].tier:
                return  # So has everything older.
            own = []
            for node in leaf.lineage():
                if node in seen or node.holders[shelf].locks:
                    break
                own.append(node)
            seen.update(own)
            if (room := room - sum(node.end - node.start for node in own)) < 0:
                shelf.tiered = True
                for node in own:
                    node.holders[shelf].tier = Tier.HOST

    def confirm(self, shelf: Shelf, hashes: bytes, now: float) -> None:
        """The worker says that it has stored a prefix."""
        self.store(shelf, hashes, 0, now)
        self.trim(shelf)

    def remove(self, shelf: Shelf, hashes: bytes, width: int) -> None:
        """The worker has evicted a block of its own, which is the last `width` of these."""
        node, depth = self.root.follow(hashes)
        if depth * HASH_BYTES < len(hashes) or shelf not in node.holders:
            return
        held = [node]
        for upper in held:
            held += [child for child in upper.children.values() if shelf in child.holders]
        for lower in reversed(held[1:]):
            if not lower.holders[shelf].locks:  # Else a request on its way computes it again.
                self._drop(shelf, lower)
        # Other blocks of the worker's can begin as this one does, and they keep that part.
        start = depth - width
        while node.end > start and not (
            node.holders[shelf].locks or node.holders[shelf].held_children
        ):
            if node.start < start:
                self._split(node, start)
            node = self._drop(shelf, node)
        self._next_to_go(shelf, node)

    def _lock(self, shelf: Shelf, hashes: bytes, now: float) -> PrefixLock:
        lock = PrefixLock(shelf, hashes, self._grow(cut_blocks(hashes, 0, shelf.capacity)))
        child_is_new = False
        for node in lock.node.lineage():
            entry = node.holders.get(shelf)
            is_new = entry is None
            if entry is None:
                entry = node.holders[shelf] = Entry(now)
                shelf.size += node.end - node.start
                self._note(node)
            else:
                lock.known = lock.known or node.end
                if not entry.locks:
                    lock.idle.append((node.start, node.end, entry.used))
                    lock.loaded += node.end - node.start if entry.tier else 0
            if entry.output and node is not lock.node:
                # The prompt goes on from an earlier one: that one's answer is now part of it.
                shelf.size -= entry.output
                lock.answer += entry.output if node.end == lock.known else 0
                entry.output = 0
            if not entry.locks:
                shelf.claimed += node.end - node.start
            entry.locks += 1
            entry.held_children += child_is_new
            child_is_new = is_new
        return lock

    def _unlock(self, lock: PrefixLock, output: int | None, now: float) -> None:
        shelf, node = lock.shelf, lock.node
        for upper in node.lineage():
            entry = upper.holders[shelf]
            entry.locks -= 1
            if not entry.locks:
                shelf.claimed -= upper.end - upper.start
            if output is not None:
                entry.used = max(entry.used, now)
                shelf.lru.pop(upper, None)
        if output is None:
            node = self._retract(shelf, node, lock.known)
        elif node.end:
            node.holders[shelf].output += output
            shelf.size += output
        if node.end:
            shelf.lru[node] = None
            self._note(node)
            self._compress(node)

    def _retract(self, shelf: Shelf, node: Node, depth: int) -> Node:
        """Drop a path back to `depth`, as far as no other request has come to rely on it."""
        while node.end > depth:
            entry = node.holders[shelf]
            if entry.locks or entry.held_children or node in shelf.lru:
                break
            if node.start < depth:
                self._split(node, depth)
            node = self._drop(shelf, node)
        return node

    def _grow(self, hashes: bytes) -> Node:
        """The node that ends where `hashes` does."""
        node, depth = self.root.follow(hashes)
        if depth < node.end:
            node = self._split(node, depth)
        rest = hashes[depth * HASH_BYTES :]
        return Node(node, rest) if rest else node

    def _evict(self, shelf: Shelf, blocks: int, before: float = float("inf")) -> None:
        goal = shelf.size - blocks
        while shelf.size > goal and shelf.lru:
            node = next(iter(shelf.lru))
            entry = node.holders[shelf]
            if entry.used > before and not (entry.locks or entry.held_children):
                return
            spent = min(entry.output, shelf.size - goal)
            entry.output -= spent
            shelf.size -= spent
            if shelf.size == goal:
                return
            if entry.locks or entry.held_children:
                del shelf.lru[node]  # Its unlocking or its last child's eviction restores it.
                continue
            if shelf.size - goal < node.end - node.start:
                self._split(node, node.end - (shelf.size - goal))
            self._next_to_go(shelf, self._drop(shelf, node))

    def _next_to_go(self, shelf: Shelf, node: Node) -> None:
        if node.end and not node.holders[shelf].held_children and node not in shelf.lru:
            shelf.lru[node] = None
            shelf.lru.move_to_end(node, last=False)

    def _drop(self, shelf: Shelf, node: Node) -> Node:
        """Take one of a worker's leaves from it, and return the node above."""
        shelf.size -= node.end - node.start + node.holders.pop(shelf).output
        shelf.lru.pop(node, None)
        if node.parent.end:
            node.parent.holders[shelf].held_children -= 1
        if not node.holders:
            node.detach()
        self._note(node, gone=not node.holders)
        return node.parent

    def _split(self, node: Node, depth: int) -> Node:
        upper = node.split(depth)
        self._note(upper)
        self._note(node)
        return upper

    def _compress(self, node: Node) -> None:
        # Without this a long conversation would be one node a turn, and every match would pay.
        while (upper := node.parent).end:
            if len(upper.children) > 1 or not _held_alike(upper, node):
                node = upper
                continue
            for shelf in upper.holders:
                shelf.lru.pop(upper, None)
            node.absorb_parent()
            self._note(upper, gone=True)
            self._note(node)

    def _note(self, node: Node, gone: bool = False) -> None:
        if self.changed is not None:
            self.changed[node.name] = None if gone else node


def _held_alike(upper: Node, lower: Node) -> bool:
    return len(upper.holders) == len(lower.holders) and all(
        (entry.locks, entry.tier, entry.output) == (below.locks, below.tier, 0)
        for shelf, entry in upper.holders.items()
        for below in [lower.holders[shelf]]
    )
