"""The batches that have not ended, and the files that they need."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from itertools import count

from router.frontends.batch.api.objects import Batch, File
from router.frontends.batch.api.run import BatchRun
from router.frontends.batch.api.store import STORAGE_ERRORS, STORAGE_RETRY, Store
from router.gateway import Gateway

log = logging.getLogger(__name__)

SWEEP_INTERVAL = 60.0


class BatchRuns:
    def __init__(self, gateway: Gateway, store: Store) -> None:
        self._gateway, self._store = gateway, store
        self._runs: dict[str, BatchRun] = {}
        self._tasks = {asyncio.create_task(self._sweep())}
        # A tenant's batches take turns: together they would evict each other's prefixes.
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)
        for tenant, batch in store.unfinished():
            self.start(tenant, batch)

    def start(self, tenant: str, batch: Batch) -> None:
        run = self._runs[batch.id] = BatchRun(self._gateway, self._store, tenant, batch)
        task = asyncio.create_task(self._run(run, self._turns[tenant]))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def current(self, batch: Batch) -> Batch:
        """A running batch's counts are ahead of the stored ones."""
        return run.batch if (run := self._runs.get(batch.id)) else batch

    def cancel(self, batch: Batch) -> None:
        if run := self._runs.get(batch.id):
            run.cancel()

    def need(self, file: File) -> bool:
        return any(run.batch.input_file_id == file.id for run in self._runs.values())

    async def close(self) -> None:
        """The next owner of the folder takes the batches up again."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _run(self, run: BatchRun, turn: asyncio.Lock) -> None:
        for tries in count():
            try:
                await run.run(turn)
                break
            except STORAGE_ERRORS as error:
                if not tries:
                    log.error("%s waits, as it cannot be stored: %s", run.batch.id, error)
            await asyncio.sleep(STORAGE_RETRY)
        del self._runs[run.batch.id]

    async def _sweep(self) -> None:
        while True:
            with contextlib.suppress(*STORAGE_ERRORS):  # The next sweep tries again.
                for file in self._store.expired():
                    if not self.need(file):
                        self._store.delete(file)
                self._store.forget_history()
            await asyncio.sleep(SWEEP_INTERVAL)
