"""What every source of workers does: list them all, again and again."""

import asyncio
import logging
from abc import ABC, abstractmethod

from router.fleet.roster import Roster
from router.waiting import is_cancelled

log = logging.getLogger(__name__)

TIMEOUT = 10.0
"""For one listing, so that a silent server cannot hold up the start."""


class Source(ABC):
    """Something that lists workers, such as a DNS name or a Kubernetes Service."""

    def __init__(self, name: str, roster: Roster, interval: float) -> None:
        self.name, self.roster, self._interval = name, roster, interval
        self.problem: str | None = None

    @abstractmethod
    async def list_all(self) -> None:
        """Give the roster every worker."""

    async def follow(self) -> None:
        """Return when it is time to list again."""
        await asyncio.sleep(self._interval)

    async def close(self) -> None:  # noqa: B027
        pass

    async def refresh(self) -> None:
        """A failure leaves the last good list standing."""
        try:
            async with asyncio.timeout(TIMEOUT):
                await self.list_all()
        except Exception as error:  # Clients raise many kinds, and any means the same.
            cause = str(error) or type(error).__name__
            if not self.problem:
                log.warning("Cannot list %s: %s", self.name, cause)
            self.problem = cause
        else:
            if self.problem:
                log.info("%s can be listed again", self.name)
            self.problem = None

    async def run(self) -> None:
        while not is_cancelled():
            await (asyncio.sleep(self._interval) if self.problem else self.follow())
            await self.refresh()
