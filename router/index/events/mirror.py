"""Applies one engine's cache events to the tree."""

import time
from dataclasses import dataclass

from router.index.events.wire import Cleared, EngineHash, Event, Removed, Stored
from router.index.tree import PrefixTree, Shelf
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
        fresh = 0
        while fresh < len(event.blocks) and (known := self._blocks.get(event.blocks[fresh])):
            known.copies += 1
            fresh += 1
        parent = event.blocks[fresh - 1] if fresh else event.parent
        tokens = event.tokens[fresh * event.block_size :]
        width = event.block_size // self._hasher.block_size * HASH_BYTES
        if not tokens or not width or (parent is not None and parent not in self._blocks):
            return
        path = self._path_after(parent)
        start = len(path)
        root = self._hasher.root(event.adapter or self._model, event.salt)
        path += self._hasher.chain(bytes(path[-HASH_BYTES:]) or root, pack_tokens(tokens))
        for name, at in zip(event.blocks[fresh:], range(start, len(path), width), strict=False):
            if name in self._blocks:
                self._blocks[name].copies += 1
            else:
                self._blocks[name] = _Block(path, at, at + width)
                self._held += width // HASH_BYTES
        self._tree.confirm(self._shelf, bytes(path), time.monotonic())

    def _path_after(self, parent: EngineHash | None) -> bytearray:
        if parent is None:
            return bytearray()
        block = self._blocks[parent]
        return block.path if block.end == len(block.path) else block.path[: block.end]

    def _remove(self, event: Removed) -> None:
        firsts: dict[int, _Block] = {}
        for name in event.blocks:
            if block := self._blocks.get(name):
                block.copies -= 1
                if not block.copies:
                    del self._blocks[name]
                    self._held -= (block.end - block.start) // HASH_BYTES
                    if block.start <= firsts.get(id(block.path), block).start:
                        firsts[id(block.path)] = block
        for block in firsts.values():
            self._tree.remove(self._shelf, bytes(block.path[: block.start + HASH_BYTES]))
