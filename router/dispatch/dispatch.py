"""The request path: admit, read, wait for a plan, attempt it, and retry elsewhere."""

import asyncio
import time
from dataclasses import dataclass
from typing import Self

import aiohttp
from msgspec.structs import replace

from router.dispatch.attempt import Attempt
from router.dispatch.client import Client
from router.dispatch.failures import Blame, WorkerFailed, WorkersError
from router.dispatch.intake import Intake
from router.dispatch.outcome import Outcome
from router.dispatch.relay import relay
from router.dispatch.request import Call, Request
from router.fleet.fleet import Fleet
from router.protocol.errors import ApiError, ClientLeft
from router.protocol.request import parse_body
from router.scheduling.job import Job
from router.scheduling.plan import Plan, PlanStep
from router.scheduling.pool import Pool
from router.settings.gateway import Settings
from router.tenants.tenant import Tenant


@dataclass(frozen=True)
class Dispatcher:
    """What every request of one gateway is served with."""

    intake: Intake
    fleet: Fleet
    session: aiohttp.ClientSession
    settings: Settings


class Dispatch:
    """One request's way down the path. A frontend drives it like this:

        with Dispatch(dispatcher, call) as dispatch:
            dispatch.admit(tenant)
            await dispatch.serve(body, client)

    An `ApiError` from the block is the frontend's to report. However the block ends, the tenant's
    slot is then free and `outcome` is set.
    """

    outcome: Outcome

    def __init__(self, dispatcher: Dispatcher, call: Call) -> None:
        self._with, self._call = dispatcher, call
        self._tenant: Tenant | None = None
        self._admitted = False
        self._model = ""
        self._job: Job | None = None
        self._attempt: Attempt | None = None
        self._attempts = 0
        self._queued = 0.0

    def __enter__(self) -> Self:
        return self

    def admit(self, tenant: Tenant) -> None:
        """Count the request against its tenant's limits, or refuse it."""
        self._tenant = tenant
        tenant.admit(time.monotonic())
        self._admitted = True

    async def serve(self, body: bytes, client: Client) -> None:
        request = await self._read(body)
        pool, job, settings = request.pool, request.job, self._with.settings
        blame = Blame(self._with.fleet, settings.limits.attempts, job.avoid)
        while True:
            plan = await self._acquire(pool, job)
            try:
                for step in plan:
                    attempt = self._begin(request, step, client)
                    reader = None if step.prefill_only else client
                    await relay(attempt, reader, self._with.session, settings.timeouts)
            except WorkerFailed as failure:
                blame.failed(attempt.worker, failure)
                job = replace(job, avoid=blame.avoid)
                if attempt.streaming or not (blame.may_retry and pool.has_untried(job)):
                    raise failure.as_error() from None
            else:
                return blame.answered(attempt.worker, attempt.served)
            finally:
                self._release(pool, plan)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        tenant, now = self._tenant, time.monotonic()
        last = self._attempt.result() if self._attempt else None
        if tenant and self._admitted:
            if last:
                tenant.spend(last.counts.output if last.counts else last.events, now)
            tenant.leave()
        result, status, code = self._ending(error)
        self.outcome = Outcome(
            call=self._call,
            tenant=tenant.name if tenant else None,
            model=self._model,
            job=self._job,
            result=result,
            status=status,
            error=code or (None if status == 200 else f"http_{status}"),
            attempts=self._attempts,
            last=last,
            queued=self._queued,
            ended=now,
        )

    async def _read(self, body: bytes) -> Request:
        assert self._tenant is not None
        intake, fields = self._with.intake, parse_body(body)
        served = intake.find_model(fields)
        self._model = served.name
        request = await intake.read(self._call, self._tenant, body, fields, served)
        self._job = request.job
        return request

    async def _acquire(self, pool: Pool, job: Job) -> Plan:
        """Wait in the pool's queue for a plan. Raises the pool's refusal."""
        verdicts: list[Plan | ApiError] = []
        decided = asyncio.Event()

        def on_decided(verdict: Plan | ApiError) -> None:
            verdicts.append(verdict)
            decided.set()

        entry = pool.submit(job, on_decided)
        if not verdicts:
            began = time.monotonic()
            try:
                await decided.wait()
            except asyncio.CancelledError:
                pool.withdraw(entry)
                if verdicts and not isinstance(verdicts[0], ApiError):  # Granted just too late.
                    self._release(pool, verdicts[0])
                raise
            finally:
                self._queued += time.monotonic() - began
        if isinstance(verdict := verdicts.pop(), ApiError):
            raise verdict
        return verdict

    def _begin(self, request: Request, step: PlanStep, client: Client) -> Attempt:
        assert self._tenant is not None
        reservation, earlier = step.reservation, self._attempt
        if earlier is None:
            self._tenant.spend(request.job.prompt.tokens, reservation.started)
        if earlier is None or earlier.reservation is not reservation:
            self._attempts += 1
            client.routed(reservation)
        worker = self._with.fleet.workers[reservation.target.worker]
        self._attempt = Attempt(request, step, worker, earlier)
        return self._attempt

    def _release(self, pool: Pool, plan: Plan) -> None:
        attempt = self._attempt
        for step in plan:
            ran = attempt is not None and attempt.reservation is step.reservation
            pool.release(step.reservation, attempt.editor.counts if attempt and ran else None)

    def _ending(self, error: BaseException | None) -> tuple[str, int, str | None]:
        """The result, the status and the error's code."""
        match error:
            case None if self._attempt and self._attempt.status != 200:
                return "rejected", self._attempt.status, None
            case None if self._attempt and self._attempt.editor.failed:
                return "error", 502, "worker_failed"
            case None:
                return "ok", 200, None
            case WorkersError():  # Even with a 429, as it is no fault of the client's.
                return "error", error.status, None
            case ApiError():
                return "error" if error.status >= 500 else "rejected", error.status, error.code
            case ClientLeft():
                return "cancelled", 200, None
            case asyncio.CancelledError():  # Only a batch is cancelled while the gateway runs.
                return ("cancelled", 200, None) if self._call.batch else ("error", 500, "shutdown")
        return "error", 500, None
