"""The radix tree of which worker holds which prefix.

It forgets as an engine does. A worker's holdings are bounded by its cache size, output tokens
included. The prefix released longest ago goes first, tail first, and blocks in use stay.
Sizes and depths are counted in blocks.
"""

from __future__ import annotations

from router.index.holdings import Claim, Hold, Node, Shelf, Use, Watcher
from router.tokenizer.blocks import HASH_BYTES, cut_blocks


class PrefixTree:
    def __init__(self, default_capacity: int) -> None:
        self.root = Node()
        self.shelves: dict[str, Shelf] = {}
        self.default_capacity = default_capacity
        self.watcher: Watcher | None = None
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

    def in_use(self, hashes: bytes) -> Use:
        node, depth = self.root.follow(hashes)
        used: dict[Shelf, int] = {}
        for upper in node.lineage():
            end = min(upper.end, depth)
            used = {shelf: end for shelf, hold in upper.holders.items() if hold.claims} | used
        sharers = max([hold.claims for hold in node.holders.values()], default=0)
        return Use(used, sharers, len(node.children) if depth == node.end else 0)

    def idle(self, shelf: Shelf, hashes: bytes) -> list[tuple[int, int, float]]:
        """What `Claim.idle` would be."""
        node, depth = self.root.follow(hashes)
        holds = ((upper, upper.holders.get(shelf)) for upper in node.lineage())
        return [(n.start, min(n.end, depth), h.used) for n, h in holds if h and not h.claims]

    def claim(self, shelf: Shelf, hashes: bytes, now: float) -> Claim:
        """Record that a worker is about to run a prompt."""
        claim = self._claim(shelf, hashes, now)
        self.trim(shelf)
        if self.watcher:
            self.watcher.claimed(claim, now)
        return claim

    def release(self, claim: Claim, output: int | None, now: float) -> None:
        """End a claim. With `output` None the prompt never ran, so what it added is dropped."""
        self._release(claim, output, now)
        self.trim(claim.shelf)
        if self.watcher:
            self.watcher.released(claim, now)

    def store(self, shelf: Shelf, hashes: bytes, output: int, used: float) -> None:
        """Record a prefix that a worker holds and is not using. `trim` afterwards."""
        self._release(self._claim(shelf, hashes, used), output, used)

    def expire(self, shelf: Shelf, before: float) -> None:
        """Forget what a worker has not used since `before`."""
        self._evict(shelf, shelf.size, before)

    def correct(self, shelf: Shelf, before: float, now: float) -> None:
        """`expire`, on evidence that only this gateway has seen."""
        self.expire(shelf, before)

    def trim(self, shelf: Shelf) -> None:
        if (excess := shelf.size - shelf.capacity - shelf.spare) > 0:
            self._evict(shelf, excess)

    def set_spare(self, shelf: Shelf, spare: int) -> None:
        shelf.spare = spare
        self.trim(shelf)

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
            if not lower.holders[shelf].claims:  # Else a request on its way computes it again.
                self._drop(shelf, lower)
        # Other blocks of the worker's can begin as this one does, and they keep that part.
        start = depth - width
        while node.end > start and not (node.holders[shelf].claims or node.holders[shelf].below):
            if node.start < start:
                self._split(node, start)
            node = self._drop(shelf, node)
        self._next_to_go(shelf, node)

    def _claim(self, shelf: Shelf, hashes: bytes, now: float) -> Claim:
        claim = Claim(shelf, hashes, self._grow(cut_blocks(hashes, 0, shelf.capacity)))
        child_is_new = False
        for node in claim.node.lineage():
            hold = node.holders.get(shelf)
            is_new = hold is None
            if hold is None:
                hold = node.holders[shelf] = Hold(now)
                shelf.size += node.end - node.start
                self._note(node)
            else:
                claim.known = claim.known or node.end
                if not hold.claims:
                    claim.idle.append((node.start, node.end, hold.used))
            if hold.output and node is not claim.node:
                # The prompt goes on from an earlier one: that one's answer is now part of it.
                shelf.size -= hold.output
                hold.output = 0
            if not hold.claims:
                shelf.claimed += node.end - node.start
            hold.claims += 1
            hold.below += child_is_new
            child_is_new = is_new
        return claim

    def _release(self, claim: Claim, output: int | None, now: float) -> None:
        shelf, node = claim.shelf, claim.node
        for upper in node.lineage():
            hold = upper.holders[shelf]
            hold.claims -= 1
            if not hold.claims:
                shelf.claimed -= upper.end - upper.start
            if output is not None:
                hold.used = max(hold.used, now)
                shelf.released.pop(upper, None)
        if output is None:
            node = self._retract(shelf, node, claim.known)
        elif node.end:
            node.holders[shelf].output += output
            shelf.size += output
        if node.end:
            shelf.released[node] = None
            self._note(node)
            self._compress(node)

    def _retract(self, shelf: Shelf, node: Node, depth: int) -> Node:
        """Drop a path back to `depth`, as far as no other request has come to rely on it."""
        while node.end > depth:
            hold = node.holders[shelf]
            if hold.claims or hold.below or node in shelf.released:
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
        while shelf.size > goal and shelf.released:
            node = next(iter(shelf.released))
            hold = node.holders[shelf]
            if hold.used > before and not (hold.claims or hold.below):
                return
            spent = min(hold.output, shelf.size - goal)
            hold.output -= spent
            shelf.size -= spent
            if shelf.size == goal:
                return
            if hold.claims or hold.below:
                del shelf.released[node]  # Its release or its last child's eviction restores it.
                continue
            if shelf.size - goal < node.end - node.start:
                self._split(node, node.end - (shelf.size - goal))
            self._next_to_go(shelf, self._drop(shelf, node))

    def _next_to_go(self, shelf: Shelf, node: Node) -> None:
        if node.end and not node.holders[shelf].below and node not in shelf.released:
            shelf.released[node] = None
            shelf.released.move_to_end(node, last=False)

    def _drop(self, shelf: Shelf, node: Node) -> Node:
        """Take one of a worker's leaves from it, and return the node above."""
        shelf.size -= node.end - node.start + node.holders.pop(shelf).output
        shelf.released.pop(node, None)
        if node.parent.end:
            node.parent.holders[shelf].below -= 1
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
                shelf.released.pop(upper, None)
            node.absorb_parent()
            self._note(upper, gone=True)
            self._note(node)

    def _note(self, node: Node, gone: bool = False) -> None:
        if self.changed is not None:
            self.changed[node.name] = None if gone else node


def _held_alike(upper: Node, lower: Node) -> bool:
    return len(upper.holders) == len(lower.holders) and all(
        hold.claims == lower.holders[shelf].claims and not hold.output
        for shelf, hold in upper.holders.items()
    )
