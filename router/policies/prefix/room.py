"""Where held requests wait, in order, so that no event has to look at more than a few."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from itertools import count

from router.policies.prefix.pricing import Quote
from router.scheduling.job import Job
from router.scheduling.ledger import Target


@dataclass(eq=False, slots=True)
class Waiter:
    job: Job
    quote: Quote
    home: Target | None = None
    """The one worker that it waits for, or None if several would do."""
    late: bool = False
    """It can no longer show its first token in time."""
    was_parked: bool = False
    first_missing: bytes = b""
    """Waiters with the same one share a prefix that no worker holds."""
    ticket: int | None = None
    """Its current place in a lane. Entries with any other ticket are stale."""


_Entry = tuple[bool, float, int, Waiter]


class Room:
    """The waiters of one tenant, priority and model: a lane for each home.

    In a lane, those who can still be on time go first, and among them the cheapest.
    """

    def __init__(self, targets: Sequence[Target]) -> None:
        self.targets = targets
        self.size = 0
        self._lanes: defaultdict[Target | None, list[_Entry]] = defaultdict(list)
        self._tickets = count()
        self._stale = 0

    def add(self, waiter: Waiter) -> None:
        waiter.ticket = next(self._tickets)
        heappush(self._lanes[waiter.home], (waiter.late, waiter.quote.work, waiter.ticket, waiter))
        self.size += 1

    def remove(self, waiter: Waiter) -> None:
        waiter.ticket = None
        self.size -= 1
        self._stale += 1
        if self._stale > self.size + 64:
            self._stale = 0
            for lane in self._lanes.values():
                lane[:] = [entry for entry in lane if entry[2] == entry[3].ticket]
                heapify(lane)

    def heads(self, homes: Iterable[Target]) -> list[Waiter]:
        """The first of each lane that one of `homes` could serve, best first."""
        heads = []
        for home in (None, *homes):
            if lane := self._lanes.get(home):
                while lane and lane[0][2] != lane[0][3].ticket:
                    heappop(lane)
                heads += lane[:1]
        return [entry[3] for entry in sorted(heads)]

    def stranded(self) -> Iterator[Waiter]:
        """Those whose home is out of service."""
        for home in self._lanes.keys() - {None, *self.targets}:
            yield from (entry[3] for entry in self._lanes.pop(home) if entry[2] == entry[3].ticket)
