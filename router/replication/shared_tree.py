"""A tree whose changes are written down, so that other gateways can make them too."""

from collections import defaultdict
from itertools import count

from router.index.entries import PrefixLock, Shelf
from router.index.tree import PrefixTree
from router.protocol.events import Tier
from router.replication.changes import (
    Change,
    Confirmed,
    Described,
    Evicted,
    Expired,
    Locked,
    Unlocked,
    ViewChanged,
)
from router.tokenizer.blocks import HASH_BYTES, cut_blocks, hash_at


class SharedTree(PrefixTree):
    """The tree of a gateway that has replicas. Its own changes collect in `outbox`."""

    def __init__(self, default_capacity: int) -> None:
        super().__init__(default_capacity)
        self.outbox: list[Change] = []
        self._confirmed: dict[tuple[Shelf, bytes], bytes] = {}
        self._numbers = count()
        self._own: dict[PrefixLock, int] = {}
        self._theirs: defaultdict[str, dict[int, PrefixLock]] = defaultdict(dict)

    def describe(self, shelf: Shelf, capacity: int, generation: str) -> None:
        self.outbox.append(Described(shelf.name, capacity, generation))
        super().describe(shelf, capacity, generation)

    def lock(self, shelf: Shelf, hashes: bytes, now: float) -> PrefixLock:
        lock = super().lock(shelf, hashes, now)
        number = self._own[lock] = next(self._numbers)
        self.outbox.append(Locked(number, shelf.name, hashes))
        return lock

    def unlock(self, lock: PrefixLock, output: int | None, now: float) -> None:
        self.outbox.append(Unlocked(self._own.pop(lock), output))
        super().unlock(lock, output, now)

    def correct(self, shelf: Shelf, before: float, now: float) -> None:
        self.outbox.append(Expired(shelf.name, now - before))
        super().correct(shelf, before, now)

    def set_view(self, shelf: Shelf, exact: bool, headroom: int = 0) -> None:
        self.outbox.append(ViewChanged(shelf.name, headroom))
        super().set_view(shelf, exact, headroom)

    def set_tier(self, shelf: Shelf, hashes: bytes, start: int, tier: Tier) -> None:
        self.post_confirmed()  # The others must know the blocks before they can move them.
        self.outbox.append(Confirmed(shelf.name, hashes, tier, start))
        super().set_tier(shelf, hashes, start, tier)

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

    def apply(self, gateway: str, change: Change, now: float) -> PrefixLock | None:
        """Make another gateway's change, without passing it on. Returns a lock taken or ended."""
        lock = None
        match change:
            case Locked(number, worker, hashes):
                lock = self._theirs[gateway][number] = super().lock(self.shelf(worker), hashes, now)
            case Unlocked(number, output):
                if lock := self._theirs[gateway].pop(number, None):
                    super().unlock(lock, output, now)
            case Described(worker, capacity, generation):
                super().describe(self.shelf(worker), capacity, generation)
            case Expired(worker, age):
                self.expire(self.shelf(worker), now - age)
            case ViewChanged(worker, headroom):
                super().set_view(self.shelf(worker), headroom > 0, headroom)
            case Confirmed(worker, hashes, None):
                super().confirm(self.shelf(worker), hashes, now)
            case Confirmed(worker, hashes, Tier() as tier, start):
                super().set_tier(self.shelf(worker), hashes, start, tier)
            case Evicted(worker, hashes, width):
                super().remove(self.shelf(worker), hashes, width)
        return lock

    def unlock_departed(self, alive: set[str], now: float) -> list[PrefixLock]:
        """End, and return, the locks of gateways that will never end them."""
        departed = self._theirs.keys() - alive
        locks = [lock for gateway in departed for lock in self._theirs.pop(gateway).values()]
        for lock in locks:
            super().unlock(lock, 0, now)
        return locks
