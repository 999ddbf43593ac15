"""Requests for a model whose pool is scaled to zero. They wait, and their count wakes it."""

import asyncio
from collections import Counter

from router.fleet.catalog import Catalog, ServedModel
from router.scheduling.pool import queue_full, queue_timeout
from router.scheduling.settings import QueueSettings

INTERVAL = 0.25


class Waking:
    """They wait apart from the pool's queue, as no prompt can be read until a worker is known."""

    def __init__(self, catalog: Catalog, settings: QueueSettings) -> None:
        self._catalog, self._settings = catalog, settings
        self.waiting = Counter[str]()
        self._bytes = Counter[str]()

    def is_asleep(self, served: ServedModel) -> bool:
        return served.name in self._catalog.always_listed and not self._catalog.targets(served.name)

    async def wait(self, name: str, size: int) -> ServedModel:
        """Under the queue's own bounds and timeout."""
        limits = self._settings
        if self.waiting[name] >= limits.max_requests or self._bytes[name] + size > limits.max_bytes:
            raise queue_full()
        self.waiting[name] += 1
        self._bytes[name] += size
        try:
            async with asyncio.timeout(limits.timeout):
                while self.is_asleep(served := self._catalog.served(name)):
                    await asyncio.sleep(INTERVAL)
        except TimeoutError:
            raise queue_timeout(limits.timeout) from None
        finally:
            self.waiting[name] -= 1
            self._bytes[name] -= size
        return served
