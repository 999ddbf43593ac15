"""The path-compressed trie of block hashes under the gateway's tree and the worker's cache."""

from collections.abc import Iterator
from typing import Self

from router.tokenizer.blocks import HASH_BYTES, cut_blocks, hash_at


class Run:
    """Blocks `start` to `end` of every prompt that passes through this node.

    Splitting and merging keep the *lower* node's identity, so a reference to a node goes on
    naming the same prefix: the one that ends where the node ends.
    """

    __slots__ = ("children", "end", "hashes", "parent", "start")
    parent: Self
    children: dict[bytes, Self]

    def __init__(self, parent: Self | None = None, hashes: bytes = b"") -> None:
        """A new leaf under `parent`, or a root, which holds no blocks and is its own parent."""
        self.parent = parent or self
        self.children = {}
        self.hashes = hashes
        self.start: int = parent.end if parent else 0
        self.end: int = self.start + len(hashes) // HASH_BYTES
        if parent:
            parent.children[self.key] = self

    @property
    def key(self) -> bytes:
        return self.hashes[:HASH_BYTES]

    def follow(self, hashes: bytes) -> tuple[Self, int]:
        """The deepest node that a prompt reaches from here, and how many of its blocks match."""
        node = self
        while child := node.children.get(hash_at(hashes, node.end)):
            if hash_at(hashes, child.end - 1) != child.hashes[-HASH_BYTES:]:
                return child, child._parting(hashes)
            node = child
        return node, node.end

    def _parting(self, hashes: bytes) -> int:
        # Hashes are chained, so the blocks that agree come first and bisection finds the last.
        agrees, differs = self.start, self.end - 1
        while differs - agrees > 1:
            middle = (agrees + differs) // 2
            if hash_at(hashes, middle) == hash_at(self.hashes, middle - self.start):
                agrees = middle
            else:
                differs = middle
        return differs

    def lineage(self) -> Iterator[Self]:
        """This node and those above it, without the root."""
        node = self
        while node.end:
            yield node
            node = node.parent

    def prefix(self) -> bytes:
        """The hashes of every block from the root to this node's end."""
        return b"".join(reversed([node.hashes for node in self.lineage()]))

    def split(self, depth: int) -> Self:
        """Give the blocks before `depth` to a new parent, and return it."""
        kept = depth - self.start
        upper = type(self)(self.parent, cut_blocks(self.hashes, 0, kept))
        self.hashes = self.hashes[kept * HASH_BYTES :]
        self.start = depth
        self._hang_from(upper)
        return upper

    def absorb_parent(self) -> None:
        """Undo a split: take over the blocks of a parent that has no other child."""
        self.hashes = self.parent.hashes + self.hashes
        self.start = self.parent.start
        self._hang_from(self.parent.parent)

    def _hang_from(self, parent: Self) -> None:
        self.parent = parent
        parent.children[self.key] = self

    def detach(self) -> None:
        self.parent.children.pop(self.key)
