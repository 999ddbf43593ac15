"""Applies one engine's cache events to the tree."""

import time
from dataclasses import dataclass

from router.index.events.wire import Cleared, EngineHash, Event, Removed, Stored
from router.index.holdings import Shelf
from router.index.tree import PrefixTree
from router.tokenizer.blocks import HASH_BYTES, BlockHasher, pack_tokens


@dataclass(slots=True)
class _Block:
    """An engine's block, as a stretch of our hashes. Blocks of one prompt share its `path`."""

    path: bytearray
    start: int
    end: int
    copies: int = 1
    """An engine can hold a block twice, or in several tiers, and reports each."""


class Mirror:
    """Removals name only the engine's own hashes, so this remembers what each stood for."""

    def __init__(self, tree: PrefixTree, shelf: Shelf, hasher: BlockHasher, model: str) -> None:
        self._tree, self._shelf, self._hasher, self._model = tree, shelf, hasher, model
        self._blocks: dict[EngineHash, _Block] = {}
        self._held = 0

    @property
    def name(self) -> str:
        return self._shelf.name

    def restart(self) -> None:
        """The engine's cache is empty, so from here on the events tell everything."""
        self._blocks.clear()
        self._held = 0
        now = time.monotonic()
        self._tree.correct(self._shelf, now, now)
        self.begin()

    def begin(self) -> None:
        # Room beyond the capacity: what goes is now for the events to say, and not for the tree.
        self._tree.set_spare(self._shelf, max(self._shelf.capacity, 2 * self._held, 1))

    def lose_track(self) -> None:
        """Events were missed. The tree forgets by its own rules again, helped by later ones."""
        self._blocks.clear()
        self._held = 0
        self._tree.set_spare(self._shelf, 0)

    def apply(self, events: list[Event]) -> None:
        for event in events:
            match event:
                case Stored():
                    self._store(event)
                case Removed():
                    self._remove(event)
                case Cleared():
                    self.restart()
        if 0 < self._shelf.spare < self._held:  # It has tiers beyond the cache that it described.
            self.begin()

    def _store(self, event: Stored) -> None:
        path = self._path(event)
        width = event.block_size // self._hasher.block_size * HASH_BYTES
        start = self._blocks[event.parent].end if event.parent in self._blocks else 0
        for index, name in enumerate(event.blocks):
            end = start + (index + 1) * width
            if name in self._blocks:
                self._blocks[name].copies += 1
            elif path and end <= len(path):
                self._blocks[name] = _Block(path, end - width, end)
                self._held += width // HASH_BYTES
        if path:
            self._tree.confirm(self._shelf, bytes(path), time.monotonic())

    def _path(self, event: Stored) -> bytearray | None:
        """Our hashes from the start of the prompt, if the event lets them be worked out."""
        placeable = event.parent is None or event.parent in self._blocks
        if not (event.tokens and placeable) or event.block_size % self._hasher.block_size:
            return None
        path = self._path_after(event.parent)
        root = self._hasher.root(event.adapter or self._model, event.salt)
        path += self._hasher.chain(bytes(path[-HASH_BYTES:]) or root, pack_tokens(event.tokens))
        return path

    def _path_after(self, parent: EngineHash | None) -> bytearray:
        if parent is None:
            return bytearray()
        block = self._blocks[parent]
        return block.path if block.end == len(block.path) else block.path[: block.end]

    def _remove(self, event: Removed) -> None:
        firsts: dict[int, _Block] = {}  # The first block gone from a path takes the rest with it.
        for name in event.blocks:
            if block := self._blocks.get(name):
                block.copies -= 1
                if not block.copies:
                    del self._blocks[name]
                    self._held -= (block.end - block.start) // HASH_BYTES
                    if block.start <= firsts.get(id(block.path), block).start:
                        firsts[id(block.path)] = block
        for block in firsts.values():
            width = (block.end - block.start) // HASH_BYTES
            self._tree.remove(self._shelf, bytes(block.path[: block.end]), width)
