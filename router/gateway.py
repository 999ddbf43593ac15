"""Builds the gateway's parts from its settings, and runs their background work."""

import asyncio
import logging
import time
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from random import Random

import aiohttp
from pydantic import ValidationError

from router.accounting.accounts import Accounts
from router.accounting.activity import Activity
from router.dispatch.carrier import Connections
from router.dispatch.dispatch import Dispatcher
from router.dispatch.intake import Intake
from router.dispatch.upstream import open_session
from router.dispatch.waking import Waking
from router.dispatch.watchdog import Watchdog
from router.fleet.discovery.dns import DnsSource
from router.fleet.discovery.source import Source
from router.fleet.fleet import Fleet
from router.fleet.followers import Followers
from router.fleet.handovers import Handovers
from router.fleet.pins import Pinner
from router.fleet.roster import Roster
from router.index.tree import PrefixTree
from router.policies import find_policy
from router.replication.replica import Replica
from router.replication.shared_tree import SharedTree
from router.replication.sync import Sync
from router.scheduling.scheduler import TICK, FleetScheduler
from router.settings.gateway import Settings
from router.settings.workers import Discovery
from router.tenants.directory import Directory

# Kubernetes' models import slowly.
lazy from router.fleet.discovery.inference_pool import PoolSource
lazy from router.fleet.discovery.kubernetes import ServiceSource

log = logging.getLogger(__name__)

RELOADABLE = {"workers", "tenants", "api_key", "admin_key", "allow_shared_caches", "pins"}


class Gateway:
    """All the parts of one gateway process. Frontends and admin routes are given this."""

    background: asyncio.Task[None]

    def __init__(self, settings: Settings, session: aiohttp.ClientSession) -> None:
        self.settings, self.passed_headers = settings, settings.passed_headers
        block_size = settings.tree.block_size
        capacity = settings.tree.default_cache_tokens // block_size
        self.tree = (SharedTree if settings.redis.url else PrefixTree)(capacity)
        policy, clock = find_policy(settings.policy), time.monotonic
        self.scheduler = FleetScheduler(
            self.tree, block_size, policy, settings.queue, clock, Random()
        )
        self.tenants = Directory(settings, clock)
        self.fleet = Fleet(settings, self.scheduler, session)
        self.roster = Roster(self.fleet)
        self.pins = Pinner(settings, self.fleet, self.tree)
        self.sync: Sync | None = None
        if isinstance(self.tree, SharedTree):
            replica = Replica(self.tree, self.scheduler, self.tenants, self.roster, self.fleet)
            self.sync = Sync(settings.redis, replica)
        store = self.sync.store if self.sync else None
        self.activity = Activity(self.scheduler.queued_everywhere, store)
        self.accounts = Accounts(settings, self.activity)
        intake = Intake(self.fleet, self.tenants, settings)
        watchdog = Watchdog(self.fleet, settings)
        connections, waking = Connections(session), Waking(self.fleet.catalog, settings.queue)
        self.dispatcher = Dispatcher(intake, self.fleet, watchdog, connections, waking, settings)
        self.sources = _sources(settings.discovery, self.roster)

    def reload(self, settings: Settings) -> None:
        fixed = sorted(
            n for n, value in settings if value != getattr(self.settings, n) and n not in RELOADABLE
        )
        if fixed:
            log.warning("These settings change only at a restart: %s", ", ".join(fixed))
        try:
            # Checked against the address in use: the new file may name a safer one.
            Settings(**dict(self.settings) | {name: getattr(settings, name) for name in RELOADABLE})
        except ValidationError as error:
            log.error("Nothing was reloaded: %s", error.errors()[0]["msg"])
            return
        self.roster.set_source("config", settings.workers)
        self.tenants.configure(settings)
        self.pins.configure(settings)
        log.info("Reloaded the workers, tenants, keys and pins")

    async def start(self) -> None:
        """Learn enough that the first request is routed as well as any other."""
        if self.sync:
            await self.sync.step()
        self.roster.set_source("config", self.settings.workers)
        await asyncio.gather(*(source.refresh() for source in self.sources))
        await self.fleet.first_probes()
        if not (self.settings.workers or self.sources):
            log.warning("No worker is configured: name one with --worker, or use the admin API")
        if self.sync:
            await self.sync.step()

    async def run(self, reloads: AsyncIterable[Settings] | None) -> None:
        followers = Followers(self.fleet, self.tree, self.fleet.readers.hasher, self._is_leader)
        async with asyncio.TaskGroup() as group:
            for chore in (self._tick, self._forget_idle, followers.run, self.pins.run):
                group.create_task(chore())
            group.create_task(Handovers(self.fleet, self._is_leader).run())
            group.create_task(self.activity.run())
            group.create_task(self.dispatcher.watchdog.run())
            for source in self.sources:
                group.create_task(source.run())
            if self.sync:
                group.create_task(self.sync.run())
            if reloads:
                async for settings in reloads:
                    self.reload(settings)

    async def close(self) -> None:
        await asyncio.gather(*(source.close() for source in self.sources))
        await self.fleet.close()
        if self.sync:
            await self.sync.close()
        await asyncio.to_thread(self.accounts.shut_down)

    def _is_leader(self) -> bool:
        return self.sync is None or self.sync.is_leader

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            self.scheduler.tick()

    async def _forget_idle(self) -> None:
        while True:
            await asyncio.sleep(min(self.settings.tree.max_idle, 10))
            self.scheduler.forget_idle(self.settings.tree.max_idle)
            self.fleet.catalog.forget_deserted(self.settings.tree.max_idle)
            self.roster.forget_spent()
            names = self.scheduler.targets.keys() | self.fleet.catalog.listed.keys()
            self.accounts.metrics.forget_all_but(names, time.monotonic())


def _sources(settings: Discovery, roster: Roster) -> list[Source]:
    sources: list[Source] = [DnsSource(name, roster, settings.interval) for name in settings.dns]
    sources += [ServiceSource(each, roster, settings.interval) for each in settings.kubernetes]
    sources += [PoolSource(each, roster, settings.interval) for each in settings.inference_pools]
    return sources


@asynccontextmanager
async def running(
    settings: Settings, reloads: AsyncIterable[Settings] | None
) -> AsyncIterator[Gateway]:
    async with open_session(settings.timeouts) as session:
        gateway = Gateway(settings, session)
        await gateway.start()
        gateway.background = asyncio.create_task(gateway.run(reloads))
        gateway.background.add_done_callback(_report_crash)
        try:
            yield gateway
        finally:
            gateway.background.cancel()
            await asyncio.wait([gateway.background])
            await gateway.close()


def _report_crash(task: asyncio.Task[None]) -> None:
    if not task.cancelled():
        log.critical("The gateway's background work has stopped", exc_info=task.exception())
