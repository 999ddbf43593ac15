"""Follows the cache events of every worker that publishes them, while this gateway should."""

import asyncio
import logging
from collections.abc import Callable

from router.fleet.engines.base import EventSource
from router.fleet.fleet import Fleet
from router.fleet.worker import Worker
from router.index.events.mirror import Mirror
from router.index.events.subscriber import Subscriber
from router.index.tree import PrefixTree
from router.scheduling.ledger import Target
from router.tokenizer.blocks import BlockHasher

log = logging.getLogger(__name__)

INTERVAL = 0.25


class Followers:
    def __init__(
        self, fleet: Fleet, tree: PrefixTree, hasher: BlockHasher, on_duty: Callable[[], bool]
    ) -> None:
        """Of the gateways on one Redis only one is `on_duty`, so events reach Redis once."""
        self._fleet, self._tree, self._hasher, self._on_duty = fleet, tree, hasher, on_duty
        self._tasks: dict[tuple[Target, EventSource], asyncio.Task[None]] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                wanted = self._wanted() if self._on_duty() else {}
                for key in self._tasks.keys() - wanted.keys():
                    self._tasks.pop(key).cancel()
                for key in wanted.keys() - self._tasks.keys():
                    self._tasks[key] = group.create_task(self._follow(wanted[key], *key))
                await asyncio.sleep(INTERVAL)

    def _wanted(self) -> dict[tuple[Target, EventSource], Worker]:
        return {
            (target, source): worker
            for worker in self._fleet.workers.values()
            for target, source in zip(worker.targets, worker.event_sources, strict=False)
            if (target.block_size or 1) % self._hasher.block_size == 0
        }

    async def _follow(self, worker: Worker, target: Target, source: EventSource) -> None:
        assert worker.engine is not None
        base = next((m.cache_name for m in worker.engine.facts.models), "")
        mirror = Mirror(self._tree, target.shelf, self._hasher, base)
        host = worker.url("").host or ""
        await Subscriber(mirror, host, *source).run()
