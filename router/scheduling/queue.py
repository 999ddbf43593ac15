"""A pool's queue: the one place where a waiting request is.

Requests take turns by class: higher priority first, then the tenant that has had least GPU time.
Within a class they go by the policy's rank. A class has heaps for each worker that is waited for,
and for each model name that any worker will do for: one of late requests, and one of the others.
So an event has to look only at a few heads, however long the queue is.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import count, islice, product
from typing import Any, NamedTuple

from router.protocol.errors import ApiError
from router.scheduling.job import Job
from router.scheduling.plan import Plan
from router.scheduling.target import Target

OnDecided = Callable[[Plan | ApiError], None]


class Wait(NamedTuple):
    """A policy's verdict that a request does not start now, and on what terms it waits."""

    rank: Any
    """Its place in its class: lowest first."""
    work: float
    """Its expected GPU time."""
    cached: int
    """The longest match on any worker, in tokens."""
    target: Target | None = None
    """The one worker worth waiting for, or None if several would do."""
    until: float = math.inf
    """When the policy wants to be asked again, at the latest."""
    late: bool = False
    """It can no longer show its first token in time."""
    deferred: bool = False
    """No free worker is offered to it. It is only asked about again now and then."""
    note: Any = None
    """The policy's own."""


@dataclass(eq=False, slots=True)
class QueueEntry:
    """A request from its arrival in a pool until it starts or is refused."""

    job: Job
    on_decided: OnDecided
    since: float
    """When its client began to wait, which for a retry is before it arrived."""
    wait: Wait | None = None
    """Set while it is in the queue."""
    first_missing: bytes = b""
    """Entries with the same one share a prefix that no worker holds."""
    ticket: int | None = None
    """Its current place in a heap. Items with any other ticket are stale."""
    due: float = math.inf


class Front(NamedTuple):
    """The cheapest waiting requests of the class whose turn it is, as other gateways hear."""

    priority: int
    tenant: str
    cheapest: dict[str, tuple[bool, float]]
    """Whether it is late, and its work: by the worker that it waits for, or "" for any."""


_Item = tuple[Any, int, QueueEntry]


@dataclass(slots=True)
class _Class:
    """The waiting requests of one priority and tenant."""

    entries: OrderedDict[QueueEntry, None] = field(default_factory=OrderedDict)
    for_worker: dict[tuple[Target, bool], list[_Item]] = field(default_factory=dict)
    for_any: dict[tuple[str, bool], list[_Item]] = field(default_factory=dict)
    ready: int = 0
    """The entries that are not deferred."""
    stale: int = 0

    def push(self, entry: QueueEntry, wait: Wait, ticket: int) -> None:
        if wait.target:
            heap = self.for_worker.setdefault((wait.target, wait.late), [])
        else:
            heap = self.for_any.setdefault((entry.job.model, wait.late), [])
        entry.ticket = ticket
        heappush(heap, (wait.rank, ticket, entry))
        self.ready += 1

    def pull(self, entry: QueueEntry) -> None:
        entry.ticket = None
        self.ready -= 1
        self.stale += 1
        if self.stale > self.ready + 64:
            self.stale = 0
            for heap in (*self.for_worker.values(), *self.for_any.values()):
                heap[:] = [item for item in heap if item[1] == item[2].ticket]
                heapify(heap)
            self.for_worker = {key: heap for key, heap in self.for_worker.items() if heap}

    def heads(self, workers: Iterable[Target]) -> list[QueueEntry]:
        heads, keys = [], product(workers, (False, True))
        for heap in (*self.for_any.values(), *map(self.for_worker.get, keys)):
            while heap and heap[0][1] != heap[0][2].ticket:
                heappop(heap)
            if heap:
                heads.append(heap[0])
        return [entry for _, _, entry in sorted(heads)]


class Queue:
    """The waiting requests of one pool. Only the pool changes it, and its policy reads it."""

    def __init__(self) -> None:
        self.entries: OrderedDict[QueueEntry, None] = OrderedDict()
        """Oldest first."""
        self.bytes = 0
        self.elsewhere: list[Front] = []
        """Of this pool's queues in other gateways."""
        self._work: defaultdict[tuple[Target | None, bool], float] = defaultdict(float)
        self._classes: dict[tuple[int, str], _Class] = {}
        self._served: dict[str, float] = {}
        self._deferred: OrderedDict[QueueEntry, None] = OrderedDict()
        self._sharers: defaultdict[bytes, dict[QueueEntry, None]] = defaultdict(dict)
        self._timers: list[tuple[float, int, QueueEntry]] = []
        self._tickets = count()

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def oldest(self) -> QueueEntry:
        return next(iter(self.entries))

    def heads(self, workers: list[Target]) -> Iterator[QueueEntry]:
        """The first of each heap that one of `workers` could serve, in the order of their turns."""
        for key in sorted(self._classes, key=self._turn):
            yield from self._classes[key].heads(workers)

    def work(self, target: Target | None, late: bool) -> float:
        """The seconds that wait for one worker, or for any. Late ones count only if `late`."""
        work = self._work
        return work.get((target, False), 0) + (work.get((target, True), 0) if late else 0)

    def front(self, workers: list[Target]) -> Front | None:
        if not self.entries:
            return None
        key, cheapest = min(self._classes, key=self._turn), dict[str, tuple[bool, float]]()
        for entry in self._classes[key].heads(workers):
            if wait := entry.wait:
                cheapest.setdefault(wait.target.name if wait.target else "", (wait.late, wait.work))
        return Front(*key, cheapest)

    def has_rivals(self, job: Job) -> bool:
        """Whether a new request has another tenant or priority to take turns with."""
        own = job.priority, job.tenant
        return any(waiting.ready for key, waiting in self._classes.items() if key != own)

    def put(self, entry: QueueEntry, wait: Wait, first_missing: bytes) -> None:
        """Enqueue an entry, or change its terms. It keeps its age."""
        job = entry.job
        if entry.wait is None:
            self.entries[entry] = None
            self.bytes += job.size
            self._class_of(job).entries[entry] = None
        else:
            self._unfile(entry, entry.wait)
        entry.wait, entry.first_missing = wait, first_missing
        if first_missing:
            self._sharers[first_missing][entry] = None
        if wait.deferred:
            self._deferred[entry] = None
        else:
            self._class_of(job).push(entry, wait, next(self._tickets))
            self._work[wait.target, wait.late] += wait.work
        self._set_due(entry, wait.until)

    def remove(self, entry: QueueEntry) -> None:
        if entry.wait is None:
            return
        self._unfile(entry, entry.wait)
        job, entry.wait = entry.job, None
        del self.entries[entry]
        self.bytes -= job.size
        del (waiting := self._class_of(job)).entries[entry]
        if not waiting.entries:
            del self._classes[job.priority, job.tenant]
        if not self.entries:
            self._timers.clear()
            self._work.clear()

    def most_expendable(self, late_before: float) -> QueueEntry:
        """Of the lowest priority, and the tenant with most waiting: the oldest if it is late.

        Otherwise the newest. Always refusing newcomers would keep a queue full of late requests.
        """
        key = min(self._classes, key=lambda key: (key[0], -len(self._classes[key].entries)))
        entries = self._classes[key].entries
        oldest = next(iter(entries))
        return oldest if oldest.job.arrived < late_before else next(reversed(entries))

    def charge(self, tenant: str, work: float) -> None:
        """Any gateway has started this much of a tenant's work."""
        if tenant in self._served:
            self._served[tenant] += work

    def wake_sharers(self, first_missing: bytes) -> None:
        """Those who share a cold prefix become cheap once any worker is computing it."""
        for entry in self._sharers.get(first_missing, ()):
            self._set_due(entry, 0)

    def longest_deferred(self, most: int) -> list[QueueEntry]:
        return list(islice(self._deferred, most))

    def take_due(self, now: float) -> list[QueueEntry]:
        """The entries that the policy should be asked about again."""
        due = []
        while self._timers and self._timers[0][0] <= now:
            when, _, entry = heappop(self._timers)
            if entry.wait and entry.due == when:
                entry.due = math.inf
                due.append(entry)
        return due

    def _turn(self, key: tuple[int, str]) -> tuple[int, float]:
        priority, tenant = key
        return -priority, self._served[tenant]

    def _set_due(self, entry: QueueEntry, when: float) -> None:
        if when < entry.due:
            entry.due = when
            heappush(self._timers, (when, next(self._tickets), entry))

    def _class_of(self, job: Job) -> _Class:
        if (key := (job.priority, job.tenant)) not in self._classes:
            # A tenant that starts to wait joins level with the least served: it has saved no turns.
            self._served = {tenant: self._served[tenant] for _, tenant in self._classes}
            self._served.setdefault(job.tenant, min(self._served.values(), default=0.0))
            self._classes[key] = _Class()
        return self._classes[key]

    def _unfile(self, entry: QueueEntry, wait: Wait) -> None:
        if entry.first_missing:
            del (sharers := self._sharers[entry.first_missing])[entry]
            if not sharers:
                del self._sharers[entry.first_missing]
        if wait.deferred:
            del self._deferred[entry]
        else:
            self._class_of(entry.job).pull(entry)
            self._work[wait.target, wait.late] -= wait.work
