"""What a gateway's pools share: the tree, and the workers' state."""

from collections.abc import Callable
from random import Random

from router.index.entries import PrefixLock
from router.index.tree import PrefixTree
from router.scheduling.policy import Context, Policy
from router.scheduling.pool import Pool
from router.scheduling.settings import QueueSettings
from router.scheduling.target import Gauges, Load, Target

TICK = 0.025
"""How often `tick` should be called while requests wait."""


class FleetScheduler:
    """All of one gateway's scheduling state. Probes and replicas keep it up to date."""

    def __init__(
        self,
        tree: PrefixTree,
        block_size: int,
        policy: type[Policy],
        settings: QueueSettings,
        clock: Callable[[], float],
        random: Random,
    ) -> None:
        self.tree, self.block_size, self.clock = tree, block_size, clock
        self._policy, self._settings, self._random = policy, settings, random
        self.targets: dict[str, Target] = {}
        self.pools: dict[str, Pool] = {}
        self.queued_elsewhere: list[int] = []
        """The length of each other gateway's queues."""
        self._loads_elsewhere: list[dict[str, Load]] = []

    @property
    def queued(self) -> int:
        return sum(len(pool.queue) for pool in self.pools.values())

    def queued_everywhere(self) -> int:
        return self.queued + sum(self.queued_elsewhere)

    def pool(self, name: str) -> Pool:
        if name not in self.pools:
            context = Context(self.tree, self.block_size, self.clock, self._random, self._settings)
            self.pools[name] = Pool(self._policy, context)
        return self.pools[name]

    def tick(self) -> None:
        for pool in self.pools.values():
            pool.tick()

    def add_target(self, worker: str, rank: int | None = None) -> Target:
        name = worker if rank is None else f"{worker}#{rank}"
        target = self.targets[name] = Target(name, self.tree.shelf(name), worker, rank)
        return target

    def remove_target(self, target: Target) -> None:
        del self.targets[target.name]
        self.tree.expire(target.shelf, self.clock())

    def describe(
        self,
        target: Target,
        block_size: int | None,
        cache_tokens: int,
        lower_tokens: int = 0,
        generation: str = "",
    ) -> None:
        """Record the sizes of a worker's KV cache, as a probe found them."""
        shelf = target.shelf
        target.block_size, shelf.lower = block_size, lower_tokens // self.block_size
        capacity = cache_tokens // self.block_size + shelf.lower
        if (capacity, generation) != (shelf.capacity, shelf.generation):
            self.tree.describe(shelf, capacity, generation)

    def observe(self, target: Target, gauges: Gauges) -> None:
        """Record a worker's load, as a probe found it."""
        target.observe(gauges, self.block_size, self.clock())
        if target.shelf.lower and not target.shelf.exact:
            self.tree.imitate_tiers(target.shelf)

    def forget_idle(self, seconds: float) -> None:
        for shelf in list(self.tree.shelves.values()):
            self.tree.expire(shelf, self.clock() - seconds)
            if not shelf.size and shelf.name not in self.targets:
                del self.tree.shelves[shelf.name]

    def own_loads(self) -> dict[str, Load]:
        return {name: t.own_load for name, t in self.targets.items() if t.own_load.requests}

    def set_loads_elsewhere(self, gateways: list[dict[str, Load]]) -> None:
        if gateways == self._loads_elsewhere:
            return
        self._loads_elsewhere = gateways
        for name, target in self.targets.items():
            target.load = Load()
            for load in (target.own_load, *(loads[name] for loads in gateways if name in loads)):
                target.load.add(load.requests, load.prefill, load.context)

    def started_elsewhere(self, lock: PrefixLock) -> None:
        """Another gateway has started a request. Only its whole blocks are known here."""
        if found := self._find(lock):
            pool, target = found
            pool.prefix_locked(target, lock, lock.node.end * self.block_size + self.block_size // 2)

    def ended_elsewhere(self, lock: PrefixLock) -> None:
        if found := self._find(lock):
            pool, target = found
            pool.prefix_unlocked(target, lock)

    def _find(self, lock: PrefixLock) -> tuple[Pool, Target] | None:
        if target := self.targets.get(lock.shelf.name):
            for pool in self.pools.values():
                if target in pool.targets:
                    return pool, target
        return None
