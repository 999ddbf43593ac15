"""Applies one engine's cache events to the tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from router.index.anchor import Rehash, find_anchor
from router.index.entries import Shelf
from router.index.tree import PrefixTree
from router.protocol.events import BlockRemoved, BlockStored, CacheEvent, EngineHash, Tier
from router.tokenizer.blocks import HASH_BYTES

PARTIAL_LAYERS = (
    *("sliding_window", "sliding_window_mla", "chunked_local_attention", "mamba"),
    *("encoder_only_attention", "cross_attention"),
)
"""They drop or never store most of a prefix's blocks, so their events do not say what is cached."""
MOST_UNNAMED = 10_000


@dataclass(eq=False, slots=True)
class _Block:
    """An engine's block, as a stretch of our hashes. Blocks of one prompt share its `path`."""

    path: bytearray
    start: int
    end: int
    copies: tuple[Tier, ...]
    """An engine can hold a block twice, or in several tiers, and reports each."""


class Mirror:
    """Keeps one shelf equal to its engine's KV cache.

    Removals name only the engine's own hashes, so it remembers what each of those stood for.
    """

    def __init__(
        self,
        tree: PrefixTree,
        shelf: Shelf,
        block_size: int,
        rehash: Rehash,
        clock: Callable[[], float],
    ) -> None:
        """`block_size` is the tree's. The engine's must be a multiple of it."""
        self._tree, self._shelf, self._block_size = tree, shelf, block_size
        self._rehash, self._clock = rehash, clock
        self._blocks: dict[EngineHash, _Block] = {}
        self._size = 0
        self._group: int | None = None
        """In a hybrid model, the one whose layers attend to the whole prefix."""
        self._lacks_group = False
        self._width = 0
        """Of the engine's blocks, in bytes of our hashes."""
        self._unnamed: set[EngineHash] = set()
        """The last blocks of sequences that could not be placed."""
        self._is_complete = True
        """Whether it has heard every event since the cache was empty."""
        self._evictions_due = 0
        """After missed events: the blocks to go before the cache has been replaced once."""

    @property
    def name(self) -> str:
        return self._shelf.name

    def restart(self) -> None:
        """The engine's cache is empty, so from here on the events tell everything."""
        self._blocks.clear()
        self._size, self._is_complete = 0, True
        now = self._clock()
        self._tree.correct(self._shelf, now, now)
        self.begin()

    def begin(self) -> None:
        """No event has been missed, so it is now for them to say what goes."""
        self._evictions_due = 0
        self._tree.set_view(self._shelf, True, max(self._shelf.capacity, 2 * self._size, 1))

    def lose_track(self) -> None:
        """Events were missed. The tree forgets by its own rules again, helped by later ones."""
        self._blocks.clear()
        self._size, self._is_complete = 0, False
        self._evictions_due = max(self._shelf.capacity, 1)
        self._tree.set_view(self._shelf, exact=False)

    def apply(self, events: Sequence[CacheEvent], replayed: bool = False) -> None:
        """`replayed` events are old, so they say nothing of the requests that run now."""
        if self._group is None:
            self._choose_group(events)
        # vLLM reports a prompt's eviction block by block, which the tree can take in one step.
        removals: list[BlockRemoved] = []
        for event in filter(self._bears_on_routing, events):
            if isinstance(event, BlockRemoved):
                removals.append(event)
                if self._evictions_due and not replayed:
                    self._count_evictions(event)
                continue
            self._remove(removals)
            removals = []
            if isinstance(event, BlockStored):
                if not (self._is_complete or replayed):
                    self._anchor(event)
                self._store(event)
            else:
                self.restart()
        self._remove(removals)
        if self._shelf.exact and self._size > self._shelf.headroom:
            self.begin()  # It has tiers beyond the cache that it described.

    def _choose_group(self, events: Sequence[CacheEvent]) -> None:
        stored = [event for event in events if isinstance(event, BlockStored)]
        if whole := [e for e in stored if e.kv_cache_spec_kind not in PARTIAL_LAYERS]:
            self._group = whole[0].group_idx or 0
            if self._lacks_group and self._is_complete:
                self.begin()
            self._lacks_group = False
        elif stored:
            self._lacks_group = True
            if self._shelf.exact:
                self._tree.set_view(self._shelf, exact=False)

    def _bears_on_routing(self, event: CacheEvent) -> bool:
        if isinstance(event, BlockStored | BlockRemoved):
            return (event.group_idx or 0) == self._group and event.locality != "REMOTE"
        return True

    def _count_evictions(self, event: BlockRemoved) -> None:
        """Once a whole cache has gone, what remains of the missed blocks is in use, and known."""
        self._evictions_due -= len(event.block_hashes) * self._width // HASH_BYTES
        if self._evictions_due <= 0:
            self.begin()

    def _anchor(self, event: BlockStored) -> None:
        """Name the event's parent, which then stands for all the blocks before it too."""
        parent, width = event.parent_block_hash, self._width_of(event)
        if parent is None or parent in self._blocks or not width:
            return
        # An answer grows a block at a time, and no prompt has its tokens.
        is_answer = len(event.block_hashes) == 1 and parent in self._unnamed
        if not is_answer and (path := find_anchor(self._shelf, event, self._rehash, width)):
            self._blocks[parent] = _Block(bytearray(path), 0, len(path), (event.tier,))
            self._size += len(path) // HASH_BYTES
        elif event.block_hashes:
            if len(self._unnamed) > MOST_UNNAMED:
                self._unnamed.clear()
            self._unnamed.add(event.block_hashes[-1])

    def _width_of(self, event: BlockStored) -> int:
        return event.block_size // self._block_size * HASH_BYTES

    def _store(self, event: BlockStored) -> None:
        path, copy, moved = self._path(event), (event.tier,), []
        width = self._width_of(event)
        self._width = max(self._width, width)
        end = self._blocks[parent].end if (parent := event.parent_block_hash) in self._blocks else 0
        for name in event.block_hashes:
            end += width
            if block := self._blocks.get(name):
                if event.tier < min(block.copies):
                    moved.append(block)
                block.copies += copy
            elif end <= len(path) and width:
                block = self._blocks[name] = _Block(path, end - width, end, copy)
                self._size += width // HASH_BYTES
                if event.tier:
                    moved.append(block)
        if path:
            self._tree.confirm(self._shelf, bytes(path), self._clock())
        self._move(moved)

    def _path(self, event: BlockStored) -> bytearray:
        """Our hashes from the start of the prompt. Empty unless the event lets them be known."""
        parent = event.parent_block_hash
        if not (parent is None or parent in self._blocks) or event.block_size % self._block_size:
            return bytearray()
        before = _Block(bytearray(), 0, 0, ()) if parent is None else self._blocks[parent]
        new = self._rehash(event, bytes(before.path[before.end - HASH_BYTES : before.end]))
        if not new:
            return bytearray()
        path = before.path if before.end == len(before.path) else before.path[: before.end]
        path += new
        return path

    def _remove(self, events: list[BlockRemoved]) -> None:
        firsts: dict[int, _Block] = {}  # The first block gone from a path takes the rest with it.
        moved = []
        for event in events:
            tier = event.tier
            for name in event.block_hashes:
                block = self._blocks.get(name)
                if block is None or tier not in block.copies:
                    continue
                at = block.copies.index(tier)
                block.copies = block.copies[:at] + block.copies[at + 1 :]
                if not block.copies:
                    del self._blocks[name]
                    self._size -= (block.end - block.start) // HASH_BYTES
                    if block.start <= firsts.get(id(block.path), block).start:
                        firsts[id(block.path)] = block
                elif tier < min(block.copies):
                    moved.append(block)
        for block in firsts.values():
            width = (block.end - block.start) // HASH_BYTES
            self._tree.remove(self._shelf, bytes(block.path[: block.end]), width)
        self._move([block for block in moved if block.copies])

    def _move(self, blocks: list[_Block]) -> None:
        """Tell the tree of blocks whose fastest tier has changed, a stretch of them at a time."""
        stretches: list[_Block] = []
        for block in sorted(blocks, key=lambda block: (id(block.path), block.start)):
            tier, last = (min(block.copies),), stretches[-1] if stretches else None
            if last and last.path is block.path and (last.end, last.copies) == (block.start, tier):
                last.end = block.end
            else:
                stretches.append(_Block(block.path, block.start, block.end, tier))
        for each in stretches:
            hashes = bytes(each.path[: each.end])
            self._tree.set_tier(self._shelf, hashes, each.start // HASH_BYTES, each.copies[0])
