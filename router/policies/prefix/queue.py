"""The held requests, by whose turn it is: priority first, then the tenant served least."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from heapq import heappop, heappush
from itertools import count, islice

from router.index.holdings import Shelf
from router.policies.prefix.room import Room, Waiter
from router.policies.prefix.worker_model import WorkerModel
from router.scheduling.job import Job

_RoomKey = tuple[int, str, int]


class Queue:
    def __init__(self, workers: Mapping[Shelf, WorkerModel]) -> None:
        self.waiters: OrderedDict[Job, Waiter] = OrderedDict()
        """Oldest first."""
        self._workers = workers
        self._rooms: dict[_RoomKey, Room] = {}
        self._parked: OrderedDict[Waiter, None] = OrderedDict()
        """Held for the cache's sake, and so in no lane."""
        self._siblings: defaultdict[bytes, dict[Waiter, None]] = defaultdict(dict)
        self._alarms: list[tuple[float, int, Job]] = []
        self._order = count()
        self._served: dict[str, float] = {}
        self._by_tenant: defaultdict[str, OrderedDict[Job, None]] = defaultdict(OrderedDict)

    def rooms(self) -> list[Room]:
        keys = sorted(self._rooms, key=lambda key: (-key[0], self._served[key[1]]))
        return [self._rooms[key] for key in keys]

    def may_go_ahead(self, job: Job) -> bool:
        """Whether a new request has no other tenant or priority to take turns with."""
        return self._rooms.keys() <= {_room_key(job)}

    def seat(self, waiter: Waiter, parked: bool) -> None:
        job = waiter.job
        self.waiters[job] = waiter
        self._by_tenant[job.tenant][job] = None
        if waiter.first_missing:
            self._siblings[waiter.first_missing][waiter] = None
        if parked:
            self._parked[waiter] = None
            return
        if (key := _room_key(job)) not in self._rooms:
            self._open_room(key, job)
        self._rooms[key].add(waiter)
        self._count(waiter, 1)

    def unseat(self, waiter: Waiter) -> None:
        """Take a waiter from its lane, to change it or let it go. It keeps its age."""
        if waiter.first_missing:
            del self._siblings[waiter.first_missing][waiter]
            if not self._siblings[waiter.first_missing]:
                del self._siblings[waiter.first_missing]
        if waiter.ticket is None:
            del self._parked[waiter]
            return
        self._count(waiter, -1)
        room = self._rooms[key := _room_key(waiter.job)]
        room.remove(waiter)
        if not room.size:
            del self._rooms[key]

    def remove(self, job: Job) -> None:
        if waiter := self.waiters.pop(job, None):
            self.unseat(waiter)
            del self._by_tenant[job.tenant][job]
        if not self.waiters:
            self._alarms.clear()

    def most_expendable(self) -> Job:
        """Of the tenant with most waiting: the oldest if it is late, else the newest.

        Refusing newcomers would keep a queue full of requests that are already too late.
        """
        jobs = max(self._by_tenant.values(), key=len)
        oldest = next(iter(jobs))
        return oldest if self.waiters[oldest].late else next(reversed(jobs))

    def charge(self, tenant: str, work: float) -> None:
        self._served[tenant] = self._served.get(tenant, 0) + work

    def wake_siblings(self, first_missing: bytes) -> None:
        """Those who share a cold prefix become cheap once any worker is computing it."""
        for waiter in self._siblings.get(first_missing, ()):
            self.set_alarm(waiter, 0)

    def longest_parked(self, most: int) -> list[Waiter]:
        return list(islice(self._parked, most))

    def set_alarm(self, waiter: Waiter, when: float) -> None:
        heappush(self._alarms, (when, next(self._order), waiter.job))

    def ringing(self, now: float) -> Iterator[Waiter]:
        while self._alarms and self._alarms[0][0] <= now:
            if waiter := self.waiters.get(heappop(self._alarms)[2]):
                yield waiter

    def _open_room(self, key: _RoomKey, job: Job) -> None:
        # A tenant that starts to wait joins level with the least served: it has saved no turns.
        waiting = {tenant for _, tenant, _ in self._rooms}
        if job.tenant not in waiting:
            level = min((self._served[tenant] for tenant in waiting), default=0.0)
            self._served = {tenant: self._served[tenant] for tenant in waiting}
            self._served[job.tenant] = level
        self._rooms[key] = Room(job.targets)

    def _count(self, waiter: Waiter, sign: int) -> None:
        if waiter.home and not waiter.late:
            self._workers[waiter.home.shelf].queued += sign * waiter.quote.work


def _room_key(job: Job) -> _RoomKey:
    return job.priority, job.tenant, id(job.targets)
