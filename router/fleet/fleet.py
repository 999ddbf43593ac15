"""The workers, as they come and go, kept up to date by probes."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Collection, Coroutine, Iterable
from itertools import count

import aiohttp
import msgspec

from router.fleet.catalog import ANY_MODEL, Catalog, ServedModel
from router.fleet.engines import recognise
from router.fleet.engines.base import Adapter, Link, Unwell
from router.fleet.health import UNPROBED, Health, Liveness
from router.fleet.readers import Readers
from router.fleet.trust import Trust
from router.fleet.warmup import warm_up
from router.fleet.worker import Worker
from router.scheduling.job import Counts
from router.scheduling.plan import Reservation
from router.scheduling.scheduler import FleetScheduler
from router.scheduling.target import Target
from router.settings.gateway import Settings
from router.settings.workers import WorkerSettings
from router.tokenizer.reader import PromptReader
from router.waiting import wait_at_most

log = logging.getLogger(__name__)

PROBES_BETWEEN_DESCRIPTIONS = 15
"""Adapters can be loaded into a running engine, so its models are listed again now and then."""
MOST_DEPARTED = 256
DEPARTED_SECONDS = 900
TIME_TO_SUBSCRIBE = 1.0
"""Events that cannot be replayed are lost if the warm-up probe causes them too early."""
# The last four are what an answer of an unexpected shape raises.
PROBE_ERRORS = (
    *(aiohttp.ClientError, OSError, Unwell, msgspec.DecodeError),
    *(LookupError, TypeError, ValueError, AttributeError),
)


class Fleet:
    """Every worker that the gateway knows, each with a task that probes it."""

    def __init__(
        self, settings: Settings, scheduler: FleetScheduler, session: aiohttp.ClientSession
    ) -> None:
        self._settings = settings
        self.scheduler = scheduler
        self._session = session
        self.readers = Readers(settings)
        always_listed = [model.name for model in settings.models if model.scales_to_zero]
        self.catalog = Catalog(scheduler, settings.aliases, always_listed)
        self.workers: dict[str, Worker] = {}
        self.doubts_elsewhere: dict[str, str] = {}
        """Other gateways' `doubts`. The leader follows events for all, but sees only its share."""
        self._sources: dict[str, list[WorkerSettings]] = {}
        self._unready: dict[str, Collection[str]] = {}
        self._excluded: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._unprobed: dict[Worker, asyncio.Event] = {}
        self._departed: deque[tuple[str, float]] = deque(maxlen=MOST_DEPARTED)

    @property
    def ready(self) -> bool:
        """Whether a request could be served, now or once a pool has woken."""
        in_service = any(not worker.problem for worker in self.workers.values())
        return in_service or bool(self.catalog.always_listed)

    def departed(self) -> dict[str, float]:
        """The workers that have left lately, or by a drain that still holds, and when."""
        lately = time.time() - DEPARTED_SECONDS
        return {
            name: when
            for name, when in self._departed
            if name not in self.workers and (when > lately or name in self._excluded)
        }

    def set_source(
        self, source: str, entries: Iterable[WorkerSettings], unready: Collection[str] = ()
    ) -> None:
        """Replace all that one source lists. Workers that no source lists are drained."""
        self._sources[source], self._unready[source] = list(entries), unready
        self._reconcile()

    def exclude(self, names: set[str]) -> None:
        """Drain these, whichever source lists them."""
        self._excluded = names
        self._reconcile()

    async def first_probes(self) -> None:
        for probed in list(self._unprobed.values()):
            await probed.wait()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def report(self, worker: Worker, cause: str, unreachable: bool = False) -> None:
        """A request failed, and the worker was to blame."""
        before, now = worker.problem, time.monotonic()
        worker.back_off(now)
        if unreachable:
            worker.health.unreachable(cause)
        else:
            worker.health.request_failed(cause, now)
        self._settle(worker, before)

    def set_stuck(self, worker: Worker, rank: Liveness, stuck: bool) -> None:
        before, rank.stuck = worker.problem, stuck
        self._settle(worker, before)

    def link(self, worker: Worker, target: Target) -> Link:
        return Link(self._session, worker.settings.url, worker.headers_for(target))

    def answered(self, worker: Worker, reservation: Reservation, counts: Counts) -> None:
        """Called with a worker's own counts for a request that was routed by its one prompt."""
        if not self._has_tokenizer(worker):
            return
        before = worker.trust.doubt
        worker.trust.answered(reservation, counts, time.monotonic())
        if worker.trust.doubt != before and not self._why_unfollowable(worker):
            level = logging.WARNING if worker.trust.doubt else logging.INFO
            log.log(level, "Worker %s: its cache events are %s", worker.name, self.events(worker))

    def doubts(self) -> dict[str, str]:
        """By worker: why this gateway's requests speak against following its cache events."""
        return {name: cause for name, each in self.workers.items() if (cause := each.trust.doubt)}

    def reader(self, served: ServedModel) -> PromptReader:
        """A model's own, unless its tokens have proved a worse guide than its text."""
        verdicts = (each.trust.far_off.cause for each in served.workers if not each.problem)
        is_far_off = next(verdicts, None) and all(verdicts)
        return self.readers.text if is_far_off else self.readers.get(served.model)

    def matching(self, worker: Worker) -> str:
        """What its prefixes are made of."""
        name = worker.models[0].name if worker.models else ANY_MODEL
        tokenizer = self.reader(self.catalog.served(name)).tokenizer
        if tokenizer and not tokenizer.templates:
            return "text for chats, tokens for completions"
        return "tokens" if tokenizer else "text"

    def notes(self, worker: Worker) -> list[str]:
        """What is amiss, in words for an operator."""
        reading = self.readers.problem(next(iter(worker.models), None))
        miscount = worker.trust.counts.cause or worker.trust.far_off.cause
        return [
            note for note in (miscount, worker.no_cached_count, reading) if note
        ] + worker.advice

    def why_unfollowed(self, worker: Worker) -> str | None:
        """Why its cache events cannot keep the tree exact, or None if they can."""
        doubt = worker.trust.doubt or self.doubts_elsewhere.get(worker.name)
        return self._why_unfollowable(worker) or doubt

    def events(self, worker: Worker) -> str:
        cause = self.why_unfollowed(worker)
        return f"not followed, as {cause}" if cause else "followed"

    def _why_unfollowable(self, worker: Worker) -> str | None:
        if not (worker.engine and worker.event_sources):
            return "it publishes none"
        ours, theirs = self._settings.tree.block_size, worker.engine.capabilities.block_size
        if theirs and theirs % ours:
            return f"its block size, {theirs}, is not a multiple of tree.block_size, {ours}"
        if not self._has_tokenizer(worker):
            return "they are in tokens, and the gateway lacks its tokenizer"
        return None

    def _has_tokenizer(self, worker: Worker) -> bool:
        return self.readers.get(next(iter(worker.models), None)).tokenizer is not None

    def _reconcile(self) -> None:
        listed = {entry.known_as: entry for entries in self._sources.values() for entry in entries}
        for name, entry in listed.items():
            if entry.api_key is None:
                listed[name] = entry.model_copy(update={"api_key": self._settings.worker_api_key})
        for name in sorted(listed.keys() - self._excluded - self.workers.keys()):
            worker = self.workers[name] = Worker(listed[name], Health(self._settings.health))
            self._unprobed[worker] = asyncio.Event()
            self._spawn(self._watch(worker))
        unready = {name for names in self._unready.values() for name in names}
        for name, worker in self.workers.items():
            before = worker.problem
            worker.draining = name not in listed or name in self._excluded
            if not worker.draining:
                worker.configure(listed[name], name in unready)
            self._settle(worker, before)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _watch(self, worker: Worker) -> None:
        for number in count():
            worker.probe_wanted.clear()
            describe = worker.outdated or number % PROBES_BETWEEN_DESCRIPTIONS == 0
            worker.outdated = False
            await self._probe(worker, describe)
            if probed := self._unprobed.pop(worker, None):
                probed.set()
            await wait_at_most(self._settings.health.interval, worker.probe_wanted)
            in_use = worker.owes_handover or any(t.own_load.requests for t in worker.targets)
            if worker.draining and not in_use:
                break
        del self.workers[worker.name]
        self._departed.append((worker.name, time.time()))
        self._set_ranks(worker, 0)
        self._regroup()
        log.info("Worker %s has left", worker.name)

    async def _probe(self, worker: Worker, describe: bool) -> None:
        # A worker that was away may have come back as something else.
        engine = None if describe or worker.health.problem else worker.engine
        try:
            async with asyncio.timeout(self._settings.health.timeout):
                link = Link(self._session, worker.settings.url, worker.headers)
                engine = engine or await recognise(link)
                await engine.check()
            if engine is not worker.engine:
                await self.readers.prepare(engine.capabilities.models)
            self._adopt(worker, engine)
        except Exception as error:  # Whatever a worker says, it must be probed again.
            before, refused = worker.problem, isinstance(error, aiohttp.ClientConnectorError)
            cause = str(error) or "its health check timed out"
            worker.health.probe_failed(cause, refused, time.monotonic())
        else:
            before, was_unwell = worker.problem, worker.health.problem
            worker.health.probe_passed(time.monotonic())
            recovered = was_unwell and not (worker.health.problem or worker.draining)
            if recovered:  # It may have been started again with another template.
                worker.trust = Trust()
            if recovered and type(engine) is not Adapter:
                self._spawn(self._warm_up(worker, engine))
        self._settle(worker, before)

    def _adopt(self, worker: Worker, engine: Adapter) -> None:
        told, default = engine.capabilities, self._settings.tree.default_cache_tokens
        changed = engine is not worker.engine or len(told.ranks) != len(worker.targets)
        worker.engine = engine
        if changed:
            self._set_ranks(worker, len(told.ranks))
        for target in worker.targets:
            changed |= (target.role, target.connector) != (worker.role, told.connector)
            target.role, target.connector = worker.role, told.connector
            target.set_order(worker.short_prefills_first)
        if changed:
            self._regroup()
        tokens = worker.settings.cache_tokens or told.cache_tokens or default
        for target, gauges in zip(worker.targets, told.ranks, strict=True):
            self.scheduler.describe(
                target, told.block_size, tokens, told.lower_tokens, told.generation
            )
            self.scheduler.observe(target, gauges)
            counters = told.counters.get(target.rank or 0)
            worker.liveness[target].observe(counters, gauges.running, time.monotonic())

    def _set_ranks(self, worker: Worker, ranks: int) -> None:
        if ranks == len(worker.targets):
            return
        for target in worker.targets:
            self.scheduler.remove_target(target)
        worker.targets = [
            self.scheduler.add_target(worker.name, rank if ranks > 1 else None)
            for rank in range(ranks)
        ]
        worker.liveness = {target: Liveness() for target in worker.targets}

    async def _warm_up(self, worker: Worker, engine: Adapter) -> None:
        if any(not source.replay_endpoint for source in worker.event_sources):
            await asyncio.sleep(TIME_TO_SUBSCRIBE)
        try:
            async with asyncio.timeout(self._settings.timeouts.idle):
                found = await warm_up(engine, self.readers.get(engine.capabilities.models[0]))
        except PROBE_ERRORS:
            return  # Real requests will show whether it is broken.
        worker.no_cached_count = found.no_cached_count
        if found.miscount:
            worker.trust.counts.raise_for(found.miscount, time.monotonic())
        for note in filter(None, found):
            log.warning("Worker %s: %s", worker.name, note)

    def _settle(self, worker: Worker, before: str | None) -> None:
        worker.note_state(time.time())
        if worker.problem == before:
            return
        if worker.problem:
            routine = worker.draining or worker.problem == UNPROBED
            level = logging.INFO if routine else logging.WARNING
            log.log(level, "Worker %s is out of service: %s", worker.name, worker.problem)
        elif worker.engine:
            mode = f"matching {self.matching(worker)}; cache events {self.events(worker)}"
            mode += "".join(f"; it lacks {flag}" for flag in worker.lacks)
            log.info("Worker %s (%s) is in service: %s", worker.name, worker.engine.name, mode)
        self._regroup()

    def _regroup(self) -> None:
        self.catalog.regroup(self.workers.values())
