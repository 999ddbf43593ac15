"""What the tree is made of: nodes, and each worker's hold on them. Sizes are in blocks."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self

from router.tokenizer.blocks import HASH_BYTES
from router.tokenizer.trie import Run


@dataclass(slots=True)
class Hold:
    """One worker's copy of one node."""

    used: float
    claims: int = 0
    below: int = 0
    """How many of the node's children the worker holds too."""
    output: int = 0
    """Blocks generated after this node. They take up room, but their hashes are unknown."""


@dataclass(eq=False, slots=True)
class Shelf:
    """One worker's cache, as the tree believes it to be."""

    name: str
    capacity: int
    generation: str = ""
    lower: int = 0
    """The part of `capacity` that is in host memory or on disk."""
    spare: int = 0
    """Room beyond `capacity`, given while the worker's own events say what it evicts."""
    size: int = 0
    claimed: int = 0
    """The part of `size` that running requests use."""
    released: OrderedDict[Node, None] = field(default_factory=OrderedDict)
    """Where prefixes end, oldest first. A node above them goes after its last held child."""

    @property
    def device(self) -> int:
        """The part of `capacity` that running requests can use."""
        return self.capacity - self.lower


class Node(Run):
    __slots__ = ("holders",)

    def __init__(self, parent: Self | None = None, hashes: bytes = b"") -> None:
        super().__init__(parent, hashes)
        self.holders: dict[Shelf, Hold] = {}

    @property
    def name(self) -> bytes:
        """The last hash, which splits and merges leave alone."""
        return self.hashes[-HASH_BYTES:]

    def split(self, depth: int) -> Self:
        upper = super().split(depth)
        upper.holders = {
            shelf: Hold(hold.used, hold.claims, below=1) for shelf, hold in self.holders.items()
        }
        return upper


@dataclass(slots=True)
class Claim:
    """A running request's use of a prefix."""

    shelf: Shelf
    hashes: bytes
    node: Node
    known: int = 0
    """How much of the prefix the worker held before."""
    idle: list[tuple[int, int, float]] = field(default_factory=list)
    """The start, end and last use of each held node that nobody was using, deepest first."""


class Use(NamedTuple):
    """How a prompt's prefix is being used."""

    running: dict[Shelf, int]
    """Like a match, but of blocks that running requests use."""
    sharers: int
    """The most requests that one worker is running on the longest match."""
    branches: int
    """How many different ways other prompts go on from there."""


class Watcher(Protocol):
    """Hears of every request that uses the tree, whichever gateway sent it."""

    def claimed(self, claim: Claim, now: float) -> None: ...
    def released(self, claim: Claim, now: float) -> None: ...
