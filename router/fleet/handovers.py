"""Has a leaving worker's prefixes pulled to the others, and a new worker's cache warmed."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

import msgspec

from router.fleet.fleet import PROBE_ERRORS, Fleet
from router.fleet.worker import Worker
from router.protocol import transfer as wire
from router.scheduling import handover
from router.scheduling.policy import Context
from router.scheduling.target import Target
from router.tokenizer.blocks import TOKEN_BYTES, cut_blocks

log = logging.getLogger(__name__)

INTERVAL = 0.25


class Handovers:
    """Watches the fleet. Of the gateways on one Redis, only the leader moves anything."""

    def __init__(self, fleet: Fleet, is_leader: Callable[[], bool]) -> None:
        self._fleet, self._is_leader, self._hasher = fleet, is_leader, fleet.readers.hasher
        self._busy: set[Worker] = set()
        self._warmed: dict[Worker, str] = {}
        """The generation of each worker's cache that has had its turn."""

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.sleep(INTERVAL)
                workers = set(self._fleet.workers.values())
                self._warmed = {w: done for w, done in self._warmed.items() if w in workers}
                for worker in workers - self._busy:
                    if work := self._due(worker):
                        self._busy.add(worker)
                        group.create_task(self._do(work, worker))

    def _due(self, worker: Worker) -> Callable[[Worker], Awaitable[None]] | None:
        if not worker.engine:
            return None
        told = worker.engine.capabilities
        if worker.owes_handover:
            return self._hand_over if told.lists_prefixes else self._linger
        if worker.problem:
            return None
        worker.handed_over, before = False, self._warmed.get(worker)
        self._warmed[worker] = told.generation
        return self._warm if told.lists_prefixes and before != told.generation else None

    async def _do(self, work: Callable[[Worker], Awaitable[None]], worker: Worker) -> None:
        try:
            if work == self._linger:
                await work(worker)
            elif self._is_leader():
                async with asyncio.timeout(handover.MOST_SECONDS):
                    await work(worker)
        except PROBE_ERRORS as error:
            cause = str(error) or "time ran out"
            log.warning("Worker %s: not all prefixes were moved: %s", worker.name, cause)
        finally:
            worker.handed_over = work != self._warm
            self._busy.remove(worker)

    async def _linger(self, worker: Worker) -> None:
        """vLLM lists no prefixes, so it stays a while for the conversations that come back."""
        await asyncio.sleep(handover.MOST_SECONDS)

    async def _hand_over(self, worker: Worker) -> None:
        """Twice: at once, and when its last requests have added their answers."""
        (leaver,), context = worker.targets, self._context(worker)
        was_busy, tokens = leaver.load.requests, await self._move_live(context, leaver)
        if was_busy:
            while leaver.load.requests:
                await asyncio.sleep(INTERVAL)
            tokens += await self._move_live(context, leaver)
        log.info("Worker %s has handed over %d tokens", worker.name, tokens)

    async def _move_live(self, context: Context, leaver: Target) -> int:
        tokens = 0
        for prefix, hashes in await self._prefixes(leaver):
            if heir := handover.heir(context, leaver, hashes):
                tokens += await self._pull(context, leaver, heir, prefix, hashes)
        return tokens

    async def _warm(self, worker: Worker) -> None:
        (newcomer,), context = worker.targets, self._context(worker)
        for peer in handover.warmers(context, newcomer):
            listed = await self._prefixes(peer)
            for place, blocks in handover.hottest(context, newcomer, [each for _, each in listed]):
                prefix, hashes = listed[place]
                tokens = prefix.tokens[: blocks * context.block_size * TOKEN_BYTES]
                await self._pull(context, peer, newcomer, wire.Prefix(tokens, prefix.salt), hashes)

    def _context(self, worker: Worker) -> Context:
        return self._fleet.catalog.served(worker.models[0].name).pool.context

    async def _prefixes(self, target: Target) -> list[tuple[wire.Prefix, bytes]]:
        """What a worker has cached, each with the gateway's hashes of it."""
        worker, hasher = self._fleet.workers[target.worker], self._hasher
        listing = await self._fleet.link(worker, target).post(wire.PREFIXES_PATH)
        prefixes = msgspec.msgpack.decode(listing, type=list[wire.Prefix])
        model = worker.models[0].cache_name
        named = ((p, hasher.chain(hasher.root(model, p.salt), p.tokens)) for p in prefixes)
        return await asyncio.to_thread(list, named)

    async def _pull(
        self, context: Context, source: Target, target: Target, prefix: wire.Prefix, hashes: bytes
    ) -> int:
        """Returns the tokens that arrived. A worker that fails is passed over for a while."""
        giver, taker = (self._fleet.workers[each.worker] for each in (source, target))
        order = wire.pull_order(taker.key, giver.settings.url, handover.MOST_SECONDS / 2)
        body = msgspec.msgpack.encode(wire.PullForLater(order, prefix))
        try:
            answer = await self._fleet.link(taker, target).post(wire.PULL_PATH, body)
            pulled = msgspec.json.decode(answer, type=wire.Pulled)
        except PROBE_ERRORS:
            taker.back_off(time.monotonic())
            return 0
        held = cut_blocks(hashes, 0, pulled.held // context.block_size)
        handover.arrived(context, source, target, held, pulled.arrived, pulled.seconds)
        return pulled.arrived
