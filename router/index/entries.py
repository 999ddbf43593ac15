"""What the tree is made of: nodes, and each worker's entry in them. Sizes are in blocks."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Self

from router.protocol.events import Tier
from router.tokenizer.blocks import HASH_BYTES
from router.tokenizer.trie import Run


@dataclass(slots=True)
class Entry:
    """One worker's copy of one node."""

    used: float
    locks: int = 0
    """How many running requests use it."""
    tier: Tier = Tier.DEVICE
    """The fastest that holds it."""
    held_children: int = 0
    """How many of the node's children the worker holds too."""
    output: int = 0
    """Blocks generated after this node. They take up room, but their hashes are unknown."""


@dataclass(eq=False, slots=True)
class Shelf:
    """One worker's KV cache, as the tree believes it to be."""

    name: str
    capacity: int
    generation: str = ""
    """Changes whenever the cache starts empty."""
    lower: int = 0
    """The part of `capacity` that is in host memory or on disk."""
    tiered: bool = False
    """Whether any of its entries has been below the device."""
    exact: bool = False
    """Whether the worker's cache events say what it evicts. Otherwise the tree imitates its LRU."""
    headroom: int = 0
    """Room beyond `capacity` in an exact view. It bounds prompts that no event will ever name."""
    size: int = 0
    claimed: int = 0
    """The part of `size` that running requests have locked."""
    lru: OrderedDict[Node, None] = field(default_factory=OrderedDict)
    """Where prefixes end, oldest first. A node above them goes after its last held child."""
    locks: dict[PrefixLock, None] = field(default_factory=dict)
    """Of the requests that it runs for any gateway, oldest first."""

    @property
    def cached(self) -> int:
        """`size` also counts prompts that are still waiting for room in the engine."""
        return min(self.size, self.capacity)

    @property
    def device(self) -> int:
        """The part of `capacity` that running requests can use."""
        return self.capacity - self.lower


class Node(Run):
    """Consecutive blocks that the same prompts pass through, and the workers that hold them."""

    __slots__ = ("holders",)

    def __init__(self, parent: Self | None = None, hashes: bytes = b"") -> None:
        super().__init__(parent, hashes)
        self.holders: dict[Shelf, Entry] = {}

    @property
    def name(self) -> bytes:
        """The last hash, which splits and merges leave alone."""
        return self.hashes[-HASH_BYTES:]

    def split(self, depth: int) -> Self:
        upper = super().split(depth)
        upper.holders = {
            shelf: Entry(entry.used, entry.locks, entry.tier, held_children=1)
            for shelf, entry in self.holders.items()
        }
        return upper


@dataclass(eq=False, slots=True)
class PrefixLock:
    """A running request's use of a prefix on one worker, which keeps it from eviction."""

    shelf: Shelf
    hashes: bytes
    node: Node
    known: int = 0
    """How much of the prefix the worker held before."""
    loaded: int = 0
    """How much of that has to come up from a lower tier."""
    answer: int = 0
    """The length of an earlier answer that followed the known part. It may be cached too."""
    idle: list[tuple[int, int, float]] = field(default_factory=list)
    """The start, end and last use of each held node that nobody was using, deepest first."""
