"""Prefixes that eviction never takes."""

from dataclasses import dataclass

from router.tokenizer.blocks import count_blocks, hash_at
from worker.kv.cache import PageRun
from worker.kv.tables import PageTables


@dataclass(eq=False, slots=True)
class Pin:
    """A pinned prefix. It locks its pages once a request has computed them."""

    id: str
    hashes: bytes
    locked: list[PageRun] | None = None
    """None until some sequence has computed the prefix."""
    askers: int = 0
    """Requests that are computing it now."""

    @property
    def blocks(self) -> int:
        return count_blocks(self.hashes)


class Pins:
    """A worker's pins, and the pages that they take from the cache."""

    def __init__(self, tables: PageTables) -> None:
        self._tables = tables
        self.by_id: dict[str, Pin] = {}
        self.pages = 0
        """Set aside for pins, computed or not. A page that several share counts once."""

    def pages_with(self, *more: Pin) -> int:
        pins = [*self.by_id.values(), *more]
        return len({hash_at(pin.hashes, block) for pin in pins for block in range(pin.blocks)})

    def add(self, pin: Pin) -> None:
        self.by_id[pin.id] = pin
        self.pages = self.pages_with()

    def remove(self, pin_id: str) -> bool:
        """Leave a pin's pages to ordinary eviction. Was there such a pin?"""
        if pin := self.by_id.pop(pin_id, None):
            for run in pin.locked or ():
                self._tables.cache.release(run, [])
            self.pages = self.pages_with()
        return pin is not None

    def lock_computed(self) -> None:
        """Call after pages are published, before anything could evict them."""
        for pin in self.by_id.values():
            if pin.locked is None and self._tables.peek(pin.hashes, pin.blocks) == pin.blocks:
                pin.locked = self._tables.lock(pin.hashes, pin.blocks)
