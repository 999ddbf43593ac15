"""Watches the attempts in flight for silence, so that a stream pays for no timer of its own."""

import asyncio
import time

from router.dispatch.failures import WorkerFailed
from router.dispatch.relay import Relay
from router.fleet.fleet import Fleet
from router.fleet.health import Liveness
from router.fleet.stalls import SUSPECT_SHARE, StallCheck
from router.scheduling.target import Target
from router.settings.gateway import Settings

LONGEST_INTERVAL = 0.5
PREFILL_MARGIN = 2


class Watchdog:
    """Ends attempts that time out, has silent workers checked, and moves a lost one's requests."""

    def __init__(self, fleet: Fleet, settings: Settings) -> None:
        self._fleet, self._health, self._timeouts = fleet, settings.health, settings.timeouts
        self._relays: dict[Target, set[Relay]] = {}
        self._checks: dict[Target, asyncio.Task[None]] = {}

    def watch(self, relay: Relay) -> None:
        self._relays.setdefault(relay.attempt.reservation.target, set()).add(relay)

    def forget(self, relay: Relay) -> None:
        attempt, target = relay.attempt, relay.attempt.reservation.target
        self._relays[target].remove(relay)
        if not self._relays[target]:
            del self._relays[target]
        if attempt.editor.counts and attempt.request.job.computes:
            attempt.worker.health.request_passed()
            if liveness := attempt.worker.liveness.get(target):
                liveness.alive_at = time.monotonic()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.sleep(min(self._health.interval, LONGEST_INTERVAL))
                self._checks = {t: check for t, check in self._checks.items() if not check.done()}
                for target, relays in self._relays.items():
                    if check := self._look(target, relays, time.monotonic()):
                        self._checks[target] = group.create_task(check.run())

    def _look(self, target: Target, relays: set[Relay], now: float) -> StallCheck | None:
        """Returns a check to start, if the worker has been silent for too long."""
        some = next(iter(relays)).attempt
        worker, liveness = some.worker, some.worker.liveness.get(target) or Liveness()
        if sum(relay.look(now) for relay in relays):
            liveness.alive_at = now
        lost = liveness.stuck or (worker.health.is_dead(liveness.alive_at) and not worker.draining)
        for relay in relays:
            if lost and relay.could_move():
                relay.stop(WorkerFailed("it stopped making progress", status=504))
            elif self._is_late(relay, liveness, now):
                relay.stop()
        checkable = target in worker.liveness and target not in self._checks
        if checkable and self._is_suspect(target, relays, liveness, now):
            return StallCheck(self._fleet, self._health, target, some.request.pool.targets)
        return None

    def _is_late(self, relay: Relay, liveness: Liveness, now: float) -> bool:
        quiet, idle = now - relay.quiet_since, self._timeouts.idle
        if not (relay.writing or relay.attempt.editor.events):
            return quiet > self._timeouts.first_byte
        # An engine that computes may be keeping its output back, as a tool parser does.
        excused = not relay.writing and now - liveness.working_at < idle
        return quiet > idle and not (excused and quiet < self._timeouts.first_byte)

    def _is_suspect(
        self, target: Target, relays: set[Relay], liveness: Liveness, now: float
    ) -> bool:
        allowed = SUSPECT_SHARE * self._health.stall * liveness.patience
        if now - liveness.alive_at < allowed:
            return False
        running = [relay.attempt.reservation for relay in relays]
        silence = now - max(liveness.alive_at, min(each.started for each in running))
        # Not every engine shows progress within a prefill.
        prefill = max(
            target.cost.prefill(each.predicted, each.predicted + each.prefill) for each in running
        )
        return silence > allowed + PREFILL_MARGIN * prefill
