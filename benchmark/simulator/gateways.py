"""The gateway's own schedulers and replica exchange, with delays in place of sockets."""

from collections.abc import Sequence
from random import Random

from benchmark.simulator.clock import VirtualClock
from benchmark.simulator.conditions import Setup
from benchmark.simulator.worker import SimulatedWorker
from router.index.mirror import Mirror
from router.index.tree import PrefixTree
from router.protocol.events import BlockStored
from router.replication.replica import Replica
from router.replication.shared_tree import SharedTree
from router.scheduling.job import Job
from router.scheduling.policy import Policy
from router.scheduling.pool import Pool
from router.scheduling.queue import OnDecided, QueueEntry
from router.scheduling.scheduler import TICK, FleetScheduler
from router.scheduling.target import Connector, Gauges, Role
from router.tokenizer.blocks import HASH_BYTES

MODEL = ""
CONNECTOR = Connector("simulated", serves_cache=True)
PROBE_INTERVAL = 1.0
SCRAPE_INTERVAL = 0.05
"""For the exact view: as often as llm-d reads its engines' gauges."""


class Gateways:
    """One or more gateways in front of the same workers, which serve one model."""

    def __init__(
        self,
        policy: type[Policy],
        workers: Sequence[SimulatedWorker],
        setup: Setup,
        clock: VirtualClock,
        seed: int,
    ) -> None:
        self._setup, self._clock = setup, clock
        self.in_service: list[SimulatedWorker] = []
        self.schedulers = [
            FleetScheduler(
                SharedTree(0) if setup.gateways > 1 else PrefixTree(0),
                workers[0].scheduler.block_size,
                policy,
                setup.queue,
                clock.time,
                Random(f"gateway {number} {seed}"),
            )
            for number in range(setup.gateways)
        ]
        self.pools = [scheduler.pool(MODEL) for scheduler in self.schedulers]
        self._ticking: set[Pool] = set()
        self._replicas = {
            str(number): Replica(scheduler.tree, scheduler)
            for number, scheduler in enumerate(self.schedulers)
            if isinstance(scheduler.tree, SharedTree)
        }
        self.leaving: list[SimulatedWorker] = []
        for number, worker in enumerate(workers):
            self.add(worker, setup.role_of(number))
        self._probe()
        if self._replicas:
            self._publish()

    def submit(self, pool: Pool, job: Job, on_decided: OnDecided) -> QueueEntry:
        entry = pool.submit(job, on_decided)
        if pool.queue and pool not in self._ticking:
            self._ticking.add(pool)
            self._clock.call_later(TICK, self._tick, pool)
        return entry

    def add(self, worker: SimulatedWorker, role: Role) -> None:
        info, leader = worker.scheduler.info(), self.schedulers[0]
        for scheduler in self.schedulers:
            target = scheduler.add_target(worker.name)
            scheduler.describe(target, info.block_size, info.cache_tokens, info.lower_tokens)
            target.set_order(info.short_prefills_first)
            target.role, target.connector = role, CONNECTOR if worker.profile.link_token else None
        if self._setup.exact_view:
            shelf = leader.targets[worker.name].shelf
            mirror = Mirror(leader.tree, shelf, leader.block_size, _same_hashes, self._clock.time)
            mirror.begin()
            worker.publish_events(mirror.apply)
        self.in_service.append(worker)
        self._regroup()

    def drain(self, worker: SimulatedWorker) -> None:
        self.in_service.remove(worker)
        self.leaving.append(worker)
        self._regroup()

    def remove(self, worker: SimulatedWorker) -> None:
        (self.leaving if worker in self.leaving else self.in_service).remove(worker)
        self._regroup()

    def _regroup(self) -> None:
        for scheduler, pool in zip(self.schedulers, self.pools, strict=True):
            members = [scheduler.targets[each.name] for each in self.in_service]
            leaving = [scheduler.targets[each.name] for each in self.leaving]
            pool.set_members({MODEL: members}, leaving)

    def _tick(self, pool: Pool) -> None:
        pool.tick()
        if pool.queue:
            self._clock.call_later(TICK, self._tick, pool)
        else:
            self._ticking.remove(pool)

    def _probe(self) -> None:
        for worker in self.in_service:
            gauges = Gauges.of(worker.scheduler.info())
            for scheduler in self.schedulers:
                scheduler.observe(scheduler.targets[worker.name], gauges)
        interval = SCRAPE_INTERVAL if self._setup.exact_view else PROBE_INTERVAL
        self._clock.call_later(interval, self._probe)

    def _publish(self) -> None:
        # Changes wait up to half the lag to be sent, and three quarters on the way: one on average.
        sent = {name: replica.outgoing() for name, replica in self._replicas.items()}
        self._clock.call_later(self._setup.lag * 3 / 4, self._deliver, sent)
        self._clock.call_later(self._setup.lag / 2, self._publish)

    def _deliver(self, sent: dict[str, tuple[bytes, bytes]]) -> None:
        for me, replica in self._replicas.items():
            others = {name: news for name, news in sent.items() if name != me}
            replica.incoming(
                [(name, changes) for name, (changes, _) in others.items() if changes],
                {name: report for name, (_, report) in others.items()},
            )


def _same_hashes(event: BlockStored, parent: bytes) -> bytes:
    """Simulated prompts have no tokens, and a worker names their blocks as the gateway does."""
    return b"".join([int(name).to_bytes(HASH_BYTES) for name in event.block_hashes])
