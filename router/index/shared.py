"""A tree whose changes are written down, so that other gateways can make them too."""

from collections import defaultdict
from itertools import count

import msgspec

from router.index.holdings import Claim, Shelf
from router.index.tree import PrefixTree
from router.tokenizer.blocks import HASH_BYTES, cut_blocks, hash_at


class Change(msgspec.Struct, array_like=True, tag=True):
    pass


class Claimed(Change):
    number: int
    worker: str
    hashes: bytes


class Released(Change):
    number: int
    output: int | None


class Described(Change):
    worker: str
    capacity: int
    generation: str


class Expired(Change):
    worker: str
    age: float
    """Gateways share no clock, so times travel as ages."""


class Spared(Change):
    worker: str
    spare: int


class Confirmed(Change):
    worker: str
    hashes: bytes


class Evicted(Change):
    worker: str
    hashes: bytes
    width: int


AnyChange = Claimed | Released | Described | Expired | Spared | Confirmed | Evicted


class SharedTree(PrefixTree):
    def __init__(self, default_capacity: int) -> None:
        super().__init__(default_capacity)
        self.outbox: list[AnyChange] = []
        self._confirmed: dict[tuple[Shelf, bytes], bytes] = {}
        self._numbers = count()
        self._own: dict[int, int] = {}
        self._theirs: defaultdict[str, dict[int, Claim]] = defaultdict(dict)

    def describe(self, shelf: Shelf, capacity: int, generation: str) -> None:
        self.outbox.append(Described(shelf.name, capacity, generation))
        super().describe(shelf, capacity, generation)

    def claim(self, shelf: Shelf, hashes: bytes, now: float) -> Claim:
        claim = super().claim(shelf, hashes, now)
        number = self._own[id(claim)] = next(self._numbers)
        self.outbox.append(Claimed(number, shelf.name, hashes))
        return claim

    def release(self, claim: Claim, output: int | None, now: float) -> None:
        self.outbox.append(Released(self._own.pop(id(claim)), output))
        super().release(claim, output, now)

    def correct(self, shelf: Shelf, before: float, now: float) -> None:
        self.outbox.append(Expired(shelf.name, now - before))
        super().correct(shelf, before, now)

    def set_spare(self, shelf: Shelf, spare: int) -> None:
        self.outbox.append(Spared(shelf.name, spare))
        super().set_spare(shelf, spare)

    def confirm(self, shelf: Shelf, hashes: bytes, now: float) -> None:
        # A growing answer is confirmed block by block. Only the longest is worth passing on.
        _, known = self.root.follow(hashes)
        self._confirmed.pop((shelf, hash_at(hashes, known - 1)), None)
        self._confirmed[shelf, hashes[-HASH_BYTES:]] = hashes
        super().confirm(shelf, hashes, now)

    def post_confirmed(self) -> None:
        """Pass on those of the stored prefixes that the workers still hold."""
        for (shelf, _), hashes in self._confirmed.items():
            if blocks := self.match(hashes).get(shelf):
                self.outbox.append(Confirmed(shelf.name, cut_blocks(hashes, 0, blocks)))
        self._confirmed.clear()

    def remove(self, shelf: Shelf, hashes: bytes, width: int) -> None:
        self.outbox.append(Evicted(shelf.name, hashes, width))
        super().remove(shelf, hashes, width)

    def apply(self, gateway: str, change: AnyChange, now: float) -> None:
        """Make another gateway's change, without passing it on."""
        match change:
            case Claimed(number, worker, hashes):
                claim = super().claim(self.shelf(worker), hashes, now)
                self._theirs[gateway][number] = claim
            case Released(number, output):
                if running := self._theirs[gateway].pop(number, None):
                    super().release(running, output, now)
            case Described(worker, capacity, generation):
                super().describe(self.shelf(worker), capacity, generation)
            case Expired(worker, age):
                self.expire(self.shelf(worker), now - age)
            case Spared(worker, spare):
                super().set_spare(self.shelf(worker), spare)
            case Confirmed(worker, hashes):
                super().confirm(self.shelf(worker), hashes, now)
            case Evicted(worker, hashes, width):
                super().remove(self.shelf(worker), hashes, width)

    def release_departed(self, alive: set[str], now: float) -> None:
        """End the claims of gateways that will never end them."""
        for gateway in self._theirs.keys() - alive:
            for claim in self._theirs.pop(gateway).values():
                super().release(claim, 0, now)
