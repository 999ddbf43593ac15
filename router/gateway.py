"""Builds the gateway's parts from its settings, and runs their background work."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from random import Random

import aiohttp

from router.fleet.fleet import Fleet
from router.index.shared import SharedTree
from router.index.sync import Sync
from router.index.tree import PrefixTree
from router.policies import find_policy
from router.policies.base import Context
from router.proxy.metrics import Metrics
from router.proxy.pipeline import Pipeline
from router.proxy.relay import Relay, open_session
from router.scheduling.scheduler import TICK, Scheduler
from router.settings import Settings


class Gateway:
    def __init__(self, settings: Settings, session: aiohttp.ClientSession) -> None:
        self.settings = settings
        block_size = settings.tree.block_size
        capacity = settings.tree.default_cache_tokens // block_size
        self.tree = tree = (SharedTree if settings.redis.url else PrefixTree)(capacity)
        context = Context(tree, block_size, time.monotonic, Random(), settings.queue)
        self.scheduler = Scheduler(find_policy(settings.policy), context)
        self.sync: Sync | None = None
        if isinstance(tree, SharedTree):
            self.sync = Sync(settings.redis, tree, self.scheduler.ledger)
        self.fleet = Fleet(settings, self.scheduler, session)
        self.metrics = Metrics(self.fleet)
        relay = Relay(session, self.scheduler, settings.timeouts)
        self.pipeline = Pipeline(self.fleet, self.scheduler, relay, self.metrics, settings.limits)

    async def tick(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            self.scheduler.tick()

    async def forget_idle(self) -> None:
        while True:
            await asyncio.sleep(min(self.settings.tree.max_idle, 10))
            for shelf in self.tree.shelves.values():
                self.tree.expire(shelf, time.monotonic() - self.settings.tree.max_idle)


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Gateway]:
    async with open_session(settings.timeouts) as session:
        gateway = Gateway(settings, session)
        chores = [gateway.fleet.run(), gateway.tick(), gateway.forget_idle()]
        if gateway.sync:
            await gateway.sync.step()
            chores.append(gateway.sync.run())
        await gateway.fleet.probe_all()
        if gateway.sync:
            await gateway.sync.step()
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(chore) for chore in chores]
            yield gateway
            for task in tasks:
                task.cancel()
        if gateway.sync:
            await gateway.sync.close()
