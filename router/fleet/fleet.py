"""The workers, grouped by the models that they serve, and kept up to date by probes."""

import asyncio
import logging
import time
from dataclasses import dataclass, field

import aiohttp
import msgspec
from yarl import URL

from router.fleet.engines import Facts, Model, Prober, Unwell
from router.fleet.health import Health
from router.fleet.readers import Readers
from router.protocol.errors import ApiError, unknown_model
from router.scheduling.ledger import Target
from router.scheduling.scheduler import Scheduler
from router.settings import Settings, WorkerSettings

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, settings: WorkerSettings, target: Target, health: Health) -> None:
        self.settings = settings
        self.target = target
        self.health = health
        self.facts: Facts | None = None
        key = settings.api_key
        self.headers = {"Authorization": f"Bearer {key.get_secret_value()}"} if key else {}
        self._urls: dict[str, URL] = {}

    def url(self, path: str) -> URL:
        if path not in self._urls:
            self._urls[path] = URL(self.settings.url + path)
        return self._urls[path]


@dataclass(slots=True)
class Pool:
    """The usable workers of one model. Those that name no model are in every pool."""

    model: Model | None
    targets: list[Target] = field(default_factory=list)


class Fleet:
    def __init__(
        self, settings: Settings, scheduler: Scheduler, session: aiohttp.ClientSession
    ) -> None:
        self._settings = settings
        self._scheduler = scheduler
        self._session = session
        self.readers = Readers(settings)
        self.workers: dict[Target, Worker] = {}
        self.pools: dict[str, Pool] = {}
        self._any_model = Pool(None)
        for entry in settings.workers:
            target = scheduler.add_target(entry.label)
            self.workers[target] = Worker(entry, target, Health(settings.health))

    @property
    def ready(self) -> bool:
        return any(not worker.health.problem for worker in self.workers.values())

    def pool(self, model: str | None) -> Pool:
        if model is None and len(self.pools) > 1:
            raise ApiError(400, f"Name a model: one of {', '.join(self.pools)}.", param="model")
        pool = next(iter(self.pools.values()), None) if model is None else self.pools.get(model)
        if pool is None and model is not None and self.pools and not self._any_model.targets:
            raise unknown_model(model, list(self.pools))
        return pool or self._any_model

    async def probe_all(self) -> None:
        await asyncio.gather(*map(self._probe, self.workers.values()))

    async def run(self) -> None:
        await asyncio.gather(*map(self._watch, self.workers.values()))

    def report(self, worker: Worker, cause: str, unreachable: bool = False) -> None:
        """A request failed, and the worker was to blame."""
        before = worker.health.problem
        if unreachable:
            worker.health.unreachable(cause)
        else:
            worker.health.request_failed(cause, time.monotonic())
        self._settle(worker, before)

    async def _watch(self, worker: Worker) -> None:
        while True:
            await asyncio.sleep(self._settings.health.interval)
            await self._probe(worker)

    async def _probe(self, worker: Worker) -> None:
        prober = Prober(self._session, worker.settings.url, worker.headers)
        try:
            async with asyncio.timeout(self._settings.health.timeout):
                # A worker that was away may have come back as something else.
                known = None if worker.health.problem else worker.facts
                facts = known or await prober.describe()
                await prober.check(facts)
        except (aiohttp.ClientError, OSError, Unwell, msgspec.DecodeError, KeyError) as error:
            before = worker.health.problem
            worker.health.probe_failed(str(error) or "its health check timed out")
        else:
            if facts is not known:
                await self.readers.prepare(facts.models)
            self._adopt(worker, facts)
            before = worker.health.problem
            worker.health.probe_passed(time.monotonic())
        self._settle(worker, before)

    def _adopt(self, worker: Worker, facts: Facts) -> None:
        worker.facts = facts
        worker.target.block_size = facts.block_size
        self._scheduler.observe(worker.target, facts.gauges)
        tree, shelf = self._settings.tree, worker.target.shelf
        tokens = worker.settings.cache_tokens or facts.cache_tokens or tree.default_cache_tokens
        described = (tokens // tree.block_size, facts.generation)
        if described != (shelf.capacity, shelf.generation):
            self._scheduler.tree.describe(shelf, *described)

    def _settle(self, worker: Worker, before: str | None) -> None:
        name, problem = worker.target.name, worker.health.problem
        if problem == before:
            return
        if problem:
            log.warning("Worker %s is out of service: %s", name, problem)
        else:
            log.info("Worker %s is in service", name)
        self._regroup()

    def _regroup(self) -> None:
        # Lists are changed in place, as waiting requests hold them.
        known = [(w, w.facts.models) for w in self.workers.values() if w.facts]
        models = {model.name: model for _, served in known for model in served}
        for pool in (*self.pools.values(), self._any_model):
            pool.targets.clear()
        self.pools = {name: self.pools.get(name) or Pool(None) for name in models}
        for name, pool in self.pools.items():
            pool.model = models[name]
        for worker, served in known:
            if not worker.health.problem:
                own = [self.pools[model.name] for model in served]
                for pool in own or (*self.pools.values(), self._any_model):
                    pool.targets.append(worker.target)
        self._scheduler.fleet_changed()
