"""Follows the cache events of every worker that publishes them, while this gateway should."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from router.fleet.engines.base import EventSource
from router.fleet.fleet import Fleet
from router.fleet.subscriber import Subscriber
from router.index.mirror import Mirror
from router.index.rehash import TokenRehasher
from router.index.tree import PrefixTree
from router.scheduling.target import Target
from router.tokenizer.blocks import BlockHasher

INTERVAL = 0.25


class _Feed(NamedTuple):
    """What a follower depends on. If any of it changes, the follower starts again."""

    target: Target
    source: EventSource
    host: str
    model: str
    generation: str


class Followers:
    """Runs a `Subscriber` for each target whose events can be followed."""

    def __init__(
        self, fleet: Fleet, tree: PrefixTree, hasher: BlockHasher, is_leader: Callable[[], bool]
    ) -> None:
        """Of the gateways on one Redis only the leader follows, so events reach Redis once."""
        self._fleet, self._tree, self._hasher, self._is_leader = fleet, tree, hasher, is_leader
        self._tasks: dict[_Feed, asyncio.Task[None]] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                feeds = self._feeds()
                wanted = feeds if self._is_leader() else set()
                # Stopping and starting take turns, so that a port is free before its next use.
                if stale := self._tasks.keys() - wanted:
                    for feed in stale:
                        self._tasks.pop(feed).cancel()
                else:
                    for feed in wanted - self._tasks.keys():
                        self._tasks[feed] = group.create_task(self._follow(feed))
                if self._is_leader():
                    self._approximate_all_but({feed.target for feed in feeds})
                await asyncio.sleep(INTERVAL)

    def _feeds(self) -> set[_Feed]:
        return {
            _Feed(
                target,
                source,
                worker.url("").host or "",
                capabilities.base_model,
                capabilities.generation,
            )
            for worker in self._fleet.workers.values()
            if worker.engine and not self._fleet.why_unfollowed(worker)
            for capabilities in [worker.engine.capabilities]
            for target, source in zip(worker.targets, worker.event_sources, strict=False)
        }

    def _approximate_all_but(self, followed: set[Target]) -> None:
        for target in self._fleet.scheduler.targets.values():
            if target.shelf.exact and target not in followed:
                self._tree.set_view(target.shelf, exact=False)

    async def _follow(self, feed: _Feed) -> None:
        size, rehash = self._hasher.block_size, TokenRehasher(self._hasher, feed.model)
        mirror = Mirror(self._tree, feed.target.shelf, size, rehash, time.monotonic)
        await Subscriber(mirror, feed.host, *feed.source).run()
