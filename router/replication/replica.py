"""What one gateway tells its replicas at each exchange, and what it does with their news.

There is no I/O here. `Sync` carries the bytes through Redis, and the simulator through a delay.
"""

from collections.abc import Iterable

import msgspec

from router.fleet.fleet import Fleet
from router.fleet.roster import Override, Roster
from router.replication.changes import Locked, decode_changes
from router.replication.shared_tree import SharedTree
from router.scheduling.pressure import Demand
from router.scheduling.queue import Front
from router.scheduling.scheduler import FleetScheduler
from router.scheduling.target import Load
from router.tenants.directory import Directory
from router.tenants.tenant import Spending

CONFIRM_INTERVAL = 0.25


class PoolReport(msgspec.Struct):
    """What lets the gateways schedule a pool as one, though each has a queue of its own."""

    demand: Demand
    front: Front | None = None


class ReplicaReport(msgspec.Struct):
    """One gateway's present state. It lapses if the gateway dies."""

    loads: dict[str, Load] = {}
    spending: dict[str, Spending] = {}
    overrides: dict[str, Override] = msgspec.field(default={}, name="orders")
    queued: int = msgspec.field(default=0, name="held")
    work: dict[str, dict[str, float]] = {}
    """By pool and tenant: the seconds of GPU time that it has ever started."""
    pools: dict[str, PoolReport] = {}
    doubts: dict[str, str] = {}
    """By worker: why its cache events should not be followed."""


_decode_report = msgspec.msgpack.Decoder(ReplicaReport).decode


class Replica:
    """One gateway's end of the exchange. A simulated gateway has no tenants, roster or fleet."""

    def __init__(
        self,
        tree: SharedTree,
        scheduler: FleetScheduler,
        tenants: Directory | None = None,
        roster: Roster | None = None,
        fleet: Fleet | None = None,
    ) -> None:
        self.tree, self._fleet = tree, fleet
        self._scheduler, self._tenants, self._roster = scheduler, tenants, roster
        self._reports: dict[str, ReplicaReport] = {}
        self._confirm_due = 0.0

    def outgoing(self) -> tuple[bytes, bytes]:
        """The changes to the tree since the last call, if any, and this gateway's report."""
        tree, scheduler = self.tree, self._scheduler
        if (now := scheduler.clock()) >= self._confirm_due:
            self._confirm_due = now + CONFIRM_INTERVAL
            tree.post_confirmed()
        changes, tree.outbox = tree.outbox, []
        report = ReplicaReport(
            loads=scheduler.own_loads(),
            spending=self._tenants.spending() if self._tenants else {},
            overrides=self._roster.overrides if self._roster else {},
            queued=scheduler.queued,
            doubts=self._fleet.doubts() if self._fleet else {},
            work={name: pool.work_started for name, pool in scheduler.pools.items()},
            pools={
                name: PoolReport(pool.context.pressure.demand(now), pool.queue.front(pool.targets))
                for name, pool in scheduler.pools.items()
            },
        )
        return msgspec.msgpack.encode(changes) if changes else b"", msgspec.msgpack.encode(report)

    def incoming(self, changes: Iterable[tuple[str, bytes]], reports: dict[str, bytes]) -> None:
        """Take in the others' changes, each after its author, and the reports of all who live."""
        now = self._scheduler.clock()
        for gateway, batch in changes:
            for change in decode_changes(batch):
                lock = self.tree.apply(gateway, change, now)
                if lock and isinstance(change, Locked):
                    self._scheduler.started_elsewhere(lock)
                elif lock:
                    self._scheduler.ended_elsewhere(lock)
        self.unlock_all_but(set(reports))
        heard = {gateway: _decode_report(report) for gateway, report in reports.items()}
        self._hear(heard)
        if self._tenants:
            self._tenants.hear({gateway: report.spending for gateway, report in heard.items()})

    def lose_contact(self) -> None:
        """Called for each exchange that fails."""
        self.unlock_all_but(set())
        self._hear({})
        if self._tenants:
            self._tenants.lose_contact()

    def unlock_all_but(self, gateways: set[str]) -> None:
        """Called for gateways that have died, and for all when changes have been lost."""
        for lock in self.tree.unlock_departed(gateways, self._scheduler.clock()):
            self._scheduler.ended_elsewhere(lock)

    def _hear(self, reports: dict[str, ReplicaReport]) -> None:
        earlier, self._reports = self._reports, reports
        self._scheduler.queued_elsewhere = [report.queued for report in reports.values()]
        self._scheduler.set_loads_elsewhere([report.loads for report in reports.values()])
        if self._fleet:
            doubts = (each for report in reports.values() for each in report.doubts.items())
            self._fleet.doubts_elsewhere = dict(doubts)
        for name, pool in self._scheduler.pools.items():
            heard = [report.pools[name] for report in reports.values() if name in report.pools]
            pool.context.pressure.elsewhere = [each.demand for each in heard]
            pool.queue.elsewhere = [each.front for each in heard if each.front]
        for gateway, report in reports.items():
            # What a gateway had done when first heard of may be long past.
            self._share_work(earlier.get(gateway, report), report)
            if self._roster:
                self._roster.merge(report.overrides)

    def _share_work(self, earlier: ReplicaReport, report: ReplicaReport) -> None:
        for name in report.work.keys() & self._scheduler.pools.keys():
            before = earlier.work.get(name, {})
            for tenant, seconds in report.work[name].items():
                if (more := seconds - before.get(tenant, 0)) > 0:
                    self._scheduler.pools[name].queue.charge(tenant, more)
