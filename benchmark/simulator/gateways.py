"""The gateway's own schedulers, joined by a delay in place of Redis."""

from collections.abc import Sequence
from copy import copy
from random import Random

from benchmark.simulator.clock import VirtualClock
from benchmark.simulator.conditions import Setup
from benchmark.simulator.worker import SimulatedWorker
from router.index.holdings import Shelf
from router.index.shared import AnyChange, SharedTree
from router.index.tree import PrefixTree
from router.policies.base import Context, Policy
from router.scheduling.job import Job
from router.scheduling.ledger import Gauges, Load
from router.scheduling.scheduler import TICK, Scheduler

PROBE_INTERVAL = 1.0
SCRAPE_INTERVAL = 0.05
"""For the exact view: as often as llm-d reads its engines' gauges."""


class ExactTree(PrefixTree):
    """Matches against the workers' real caches, as instant cache events would allow."""

    workers: Sequence[SimulatedWorker]

    def match(self, hashes: bytes) -> dict[Shelf, int]:
        return {
            self.shelves[worker.name]: worker.scheduler.tiers.peek(hashes)
            for worker in self.workers
        }


class Gateways:
    def __init__(
        self,
        policy: type[Policy],
        workers: Sequence[SimulatedWorker],
        setup: Setup,
        clock: VirtualClock,
        seed: int,
    ) -> None:
        self._workers, self._setup, self._clock = workers, setup, clock
        self.schedulers = [
            self._build(policy, Random(f"gateway {number} {seed}"))
            for number in range(setup.gateways)
        ]
        self._targets = {s: list(s.ledger.targets.values()) for s in self.schedulers}
        self._ticking: set[Scheduler] = set()
        self._probe()
        if setup.gateways > 1:
            self._publish()

    def submit(self, scheduler: Scheduler, job: Job) -> None:
        job.targets = self._targets[scheduler]
        scheduler.submit(job)
        if job.held and scheduler not in self._ticking:
            self._ticking.add(scheduler)
            self._clock.call_later(TICK, self._tick, scheduler)

    def _build(self, policy: type[Policy], random: Random) -> Scheduler:
        tree = SharedTree(0) if self._setup.gateways > 1 else PrefixTree(0)
        if self._setup.exact_view:
            tree = ExactTree(0)
            tree.workers = self._workers
        block_size = self._workers[0].scheduler.block_size
        context = Context(tree, block_size, self._clock.time, random, self._setup.queue)
        scheduler = Scheduler(policy, context)
        for worker in self._workers:
            target = scheduler.add_target(worker.name)
            target.block_size = block_size
            info = worker.scheduler.info()
            lower = max(info.host_tokens, info.disk_tokens) - info.cache_tokens
            target.shelf.lower = max(lower, 0) // block_size
            tree.describe(target.shelf, worker.scheduler.cache.capacity + target.shelf.lower, "")
        return scheduler

    def _tick(self, scheduler: Scheduler) -> None:
        scheduler.tick()
        if scheduler.held:
            self._clock.call_later(TICK, self._tick, scheduler)
        else:
            self._ticking.remove(scheduler)

    def _probe(self) -> None:
        for index, worker in enumerate(self._workers):
            info = worker.scheduler.info()
            gauges = Gauges(info.running, info.waiting, info.used_tokens / info.cache_tokens)
            for scheduler, targets in self._targets.items():
                scheduler.observe(targets[index], gauges)
        interval = SCRAPE_INTERVAL if self._setup.exact_view else PROBE_INTERVAL
        self._clock.call_later(interval, self._probe)

    def _publish(self) -> None:
        # Changes wait up to half the lag to be sent, and three quarters on the way: one on average.
        changes: list[list[AnyChange]] = []
        loads = []
        for scheduler in self.schedulers:
            changes.append([])
            if isinstance(tree := scheduler.tree, SharedTree):
                changes[-1], tree.outbox = tree.outbox, []
            loads.append({name: copy(load) for name, load in scheduler.ledger.own_loads().items()})
        self._clock.call_later(self._setup.lag * 3 / 4, self._deliver, changes, loads)
        self._clock.call_later(self._setup.lag / 2, self._publish)

    def _deliver(self, changes: list[list[AnyChange]], loads: list[dict[str, Load]]) -> None:
        for me, scheduler in enumerate(self.schedulers):
            scheduler.ledger.set_others(loads[:me] + loads[me + 1 :])
            for author, batch in enumerate(changes):
                if author != me and isinstance(scheduler.tree, SharedTree):
                    for change in batch:
                        scheduler.tree.apply(str(author), change, self._clock.now)
