"""Takes one batch from `validating`, or from where a restart found it, to its end."""

import asyncio
import contextlib
import copy
import logging
import time

from router.frontends.batch.api.objects import Batch, File, now
from router.frontends.batch.api.results import Results
from router.frontends.batch.api.store import STORAGE_ERRORS, Store
from router.frontends.batch.lines import Line, Problem, scan
from router.frontends.batch.runner import run_batch
from router.gateway import Gateway
from router.protocol.errors import ApiError
from router.waiting import first_error

log = logging.getLogger(__name__)

PROBLEMS_SHOWN = 100


class BatchRun:
    """One batch that has not ended."""

    def __init__(self, gateway: Gateway, store: Store, tenant: str, batch: Batch) -> None:
        self.batch = batch
        self._gateway, self._store, self._tenant = gateway, store, tenant
        self._input = store.path(batch.input_file_id)
        self._results = Results(store, batch)
        self._window: asyncio.Timeout | None = None

    async def run(self, turn: asyncio.Lock) -> None:
        """If the disk fails it, it can be called again."""
        await asyncio.to_thread(self._results.recover)
        try:
            await self._work_within_window(turn)
        except Exception as caught:
            error = first_error(caught)
            if isinstance(error, STORAGE_ERRORS) and not isinstance(error, FileNotFoundError):
                raise error from None
            if not isinstance(error, ApiError):
                log.exception("%s has failed", self.batch.id)
                error = ApiError(500, "The gateway failed: see its log.")
            self._report([Problem(None, error.code or error.type, error.message)])
        await self._finish()

    def cancel(self) -> None:
        if self.batch.status in ("validating", "in_progress"):
            self._enter("cancelling")
            if self._window and not self._window.expired():
                self._window.reschedule(0)

    async def _work_within_window(self, turn: asyncio.Lock) -> None:
        left = self.batch.expires_at - time.time()
        if left <= 0 or self.batch.status == "cancelling":
            return
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(left) as self._window, turn:
                    await self._work()
        finally:
            self._window = None

    async def _work(self) -> None:
        found = await asyncio.to_thread(scan, self._input)
        if self.batch.status == "validating":
            self._validate(found.lines, found.problems)
        if self.batch.status != "in_progress":
            return
        # Just after a restart the workers may be starting too, and every line would fail.
        while not self._gateway.fleet.ready:
            await asyncio.sleep(self._gateway.settings.health.interval)
        if lines := self._results.missing(found.lines):
            tenant = self._gateway.tenants.find(self._tenant)
            await run_batch(self._gateway, self._input, lines, tenant, self._results.record)
        if self.batch.status == "in_progress":
            self._enter("finalizing")

    def _validate(self, lines: list[Line], problems: list[Problem]) -> None:
        self._store.check_room(self._tenant)
        if lines and lines[0].url != self.batch.endpoint:  # The scan has compared the others.
            message = f"`url` is {lines[0].url}, but the batch's endpoint is {self.batch.endpoint}."
            problems = [Problem(lines[0].number, "mismatched_endpoint", message), *problems]
        if problems:
            self._report(problems[:PROBLEMS_SHOWN])
        else:
            self.batch.request_counts.total = len(lines)
            self._enter("in_progress")

    def _report(self, problems: list[Problem]) -> None:
        data = [problem._asdict() | {"param": None} for problem in problems]
        self.batch.errors = {"object": "list", "data": data}

    async def _finish(self) -> None:
        batch = self.batch
        endings = {"cancelling": "cancelled", "finalizing": "completed"}
        ending = "failed" if batch.errors else endings.get(batch.status, "expired")
        if batch.in_progress_at and ending != "completed":
            found = await asyncio.to_thread(scan, self._input)
            await asyncio.to_thread(self._results.give_up, found.lines, ending)
        output, errors = await asyncio.to_thread(self._results.seal)
        batch.output_file_id = output.id if output else None
        batch.error_file_id = errors.id if errors else None
        self._enter(ending, *filter(None, (output, errors)))

    def _enter(self, status: str, *files: File) -> None:
        """Clients are shown no status that has not been stored."""
        stored, at = copy.copy(self.batch), now()
        stored.enter(status, at)
        self._store.save(self._tenant, stored, *files)
        self.batch.enter(status, at)
