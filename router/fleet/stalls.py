"""Tells a stuck worker from a slow one, once it has had requests and shown nothing for a while.

It is sent a canary: a request for one token. It is stuck if neither that nor anything else shows it
alive in time, while another worker of its pool is. Where all are that slow, none is judged.
"""

import asyncio
import contextlib
import random
import time
from collections import deque
from collections.abc import Sequence

import aiohttp

from router.fleet.engines.base import Unwell
from router.fleet.fleet import Fleet
from router.fleet.worker import Worker
from router.protocol.request import Fields
from router.scheduling.target import Target
from router.settings.workers import HealthSettings

SUSPECT_SHARE = 1 / 3
"""Of `health.stall`: the silence before the first canary. The rest is that canary's time."""
OPEN_CANARIES = 12
"""A recovered engine may never answer an old one, and a slow one needs time for any."""
FALSE_ALARM_SHARE = 0.1
MOST_PATIENCE = 64
CANARIES: dict[str, Fields] = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
    "/v1/completions": {"prompt": "Hi"},
}


async def send_canary(fleet: Fleet, worker: Worker, target: Target) -> int | None:
    """Its status, with 500 for any that shows the worker unwell. None if the connection failed."""
    link, status = fleet.link(worker, target), 0
    named = {"model": worker.models[0].name} if worker.models else {}
    try:
        for path, prompt in CANARIES.items():  # A base model takes no chat.
            status, _ = await link.call(path, {**named, **prompt, "max_tokens": 1})
            if status not in (400, 404):
                break
    except Unwell:
        return 500
    except aiohttp.ClientError, OSError:
        return None
    return status


class StallCheck:
    """One suspect rank, watched until it shows life or leaves the fleet."""

    def __init__(
        self, fleet: Fleet, settings: HealthSettings, target: Target, pool: Sequence[Target]
    ) -> None:
        self._fleet, self._settings, self._target, self._pool = fleet, settings, target, pool
        self._worker = fleet.workers[target.worker]
        self._liveness = self._worker.liveness[target]
        self._began = time.monotonic()
        self._canaries: deque[asyncio.Task[None]] = deque()

    async def run(self) -> None:
        liveness, stall = self._liveness, self._settings.stall
        seconds, judged_at = (1 - SUSPECT_SHARE) * stall * liveness.patience, None
        try:
            while await self._stays_silent(seconds):
                if not liveness.stuck and await self._peer_is_alive() and self._is_silent:
                    self._fleet.set_stuck(self._worker, liveness, True)
                    judged_at = time.monotonic()
        finally:
            for canary in self._canaries:
                canary.cancel()
        if judged_at is not None:
            self._fleet.set_stuck(self._worker, liveness, False)
            # It woke as its requests were taken away: the canary had only been waiting its turn.
            if liveness.alive_at - judged_at < FALSE_ALARM_SHARE * stall:
                liveness.patience = min(2 * liveness.patience, MOST_PATIENCE)

    @property
    def _is_silent(self) -> bool:
        return self._liveness.alive_at < self._began and self._target in self._worker.liveness

    async def _stays_silent(self, seconds: float) -> bool:
        self._canaries.append(asyncio.create_task(self._ask()))
        if len(self._canaries) > OPEN_CANARIES:
            self._canaries.popleft().cancel()
        for _ in range(20):
            await asyncio.sleep(seconds / 20)
            if not self._is_silent:
                return False
            self._worker.back_off(time.monotonic())
        return True

    async def _ask(self) -> None:
        # A worker that refuses connections has died or is shutting down, and probes judge those.
        if await send_canary(self._fleet, self._worker, self._target) != 500:
            self._liveness.alive_at = time.monotonic()

    async def _peer_is_alive(self) -> bool:
        workers = self._fleet.workers
        peers = [target for target in self._pool if target.worker != self._worker.name]
        if any(workers[peer.worker].liveness[peer].alive_at > self._began for peer in peers):
            return True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SUSPECT_SHARE * self._settings.stall):
                for peer in random.sample(peers, min(len(peers), 1)):
                    return await send_canary(self._fleet, workers[peer.worker], peer) == 200
        return False
