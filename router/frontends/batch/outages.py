"""Whether a line that failed should be sent again: a fault of the fleet's is waited out."""

import asyncio
import contextlib
import logging
import time

from router.apis import CODECS
from router.dispatch.failures import BUSY
from router.dispatch.outcome import Outcome
from router.fleet.stalls import send_canary
from router.gateway import Gateway
from router.protocol.errors import ApiError, UnknownModel

log = logging.getLogger(__name__)

OWN_TRIES = 8
"""A line is at fault once it has failed this often on workers that had just been seen to work."""
MODEL_WAIT = 600.0
"""From a batch's start: how long a model that nobody lists may take to appear."""
LOG_INTERVAL = 30.0


class Outages:
    """One batch's judge of failures."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._fleet = gateway, gateway.fleet
        self._began, self._log_at = time.monotonic(), 0.0
        self._models: set[str] = set()

    def is_final(self, outcome: Outcome, error: ApiError | None, own_tries: int) -> bool:
        if outcome.model:
            self._models.add(outcome.model)
        if isinstance(error, UnknownModel):
            return not self._may_appear(error.name)
        if outcome.status in BUSY:
            return False
        if outcome.result == "error":
            return own_tries >= OWN_TRIES or outcome.status == 501
        return True

    def _may_appear(self, model: str) -> bool:
        """For a model that no worker lists. One that is still loading names none."""
        unknown = self._gateway.sources or any(not w.engine for w in self._fleet.workers.values())
        early = time.monotonic() < self._began + MODEL_WAIT
        return model in self._models or bool(unknown and early)

    async def worker_works(self, outcome: Outcome) -> bool:
        """Whether the worker that failed a line serves other requests now."""
        if outcome.last is None or outcome.status in BUSY:
            return False
        target = self._gateway.scheduler.targets.get(outcome.last.target)
        if target is None or (worker := self._fleet.workers[target.worker]).problem:
            return False
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._gateway.settings.timeouts.idle):
                status = await send_canary(self._fleet, worker, target)
                # A worker that only embeds has no route for a canary.
                return status in (200, 400) or (
                    status == 404 and not CODECS[outcome.call.path].generates
                )
        return False

    def waiting(self, cause: str) -> None:
        if (now := time.monotonic()) >= self._log_at:
            self._log_at = now + LOG_INTERVAL
            log.warning("A batch is waiting, and will try again (%s)", cause)
