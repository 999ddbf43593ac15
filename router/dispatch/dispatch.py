"""The request path: admit, read, wait for a plan, attempt it, and go on elsewhere if that fails."""

import asyncio
import logging
import time
from dataclasses import dataclass
from functools import partial
from typing import Self

from msgspec.structs import replace

from router.apis import CODECS
from router.apis.codec import Asked
from router.dispatch.attempt import Attempt
from router.dispatch.blame import Blame
from router.dispatch.carrier import Carrier, Connections
from router.dispatch.client import Client
from router.dispatch.failures import Unfit, WorkerFailed, WorkersError
from router.dispatch.fitness import targets_of
from router.dispatch.handoff import handoff_for
from router.dispatch.intake import Intake
from router.dispatch.outcome import AttemptResult, Outcome
from router.dispatch.relay import Relay
from router.dispatch.request import Call, Request
from router.dispatch.resume import continuation, sent_so_far
from router.dispatch.waking import Waking
from router.dispatch.watchdog import Watchdog
from router.fleet.fleet import Fleet
from router.fleet.worker import Worker
from router.protocol.errors import ApiError, ClientLeft
from router.scheduling.job import Job
from router.scheduling.plan import Plan, Reservation
from router.scheduling.pool import Pool
from router.settings.gateway import Settings
from router.tenants.tenant import Tenant
from router.tokenizer.prompt import Prompt
from router.tokenizer.remainder import Remainder

log = logging.getLogger(__name__)

WORTH_HANDING_OVER = 4096
"""In tokens that a worker has not seen. It has checkpoints of its own for the others."""


@dataclass(frozen=True)
class Dispatcher:
    """What every request of one gateway is served with."""

    intake: Intake
    fleet: Fleet
    watchdog: Watchdog
    connections: Connections
    waking: Waking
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

    def __init__(self, dispatcher: Dispatcher, call: Call, carrier: Carrier | None = None) -> None:
        self._with, self._call = dispatcher, call
        self._carrier = carrier or dispatcher.connections
        self._tenant: Tenant | None = None
        self._admitted = False
        self._model = ""
        self._job: Job | None = None
        self._attempt: Attempt | None = None
        self._attempts = 0
        self._queued = 0.0
        self._reserved = 0
        self._first_token: float | None = None
        self._remainder: Remainder | None = None

    def __enter__(self) -> Self:
        return self

    def admit(self, tenant: Tenant) -> None:
        """Count the request against its tenant's limits, or refuse it."""
        self._tenant = tenant
        tenant.admit(time.monotonic(), CODECS[self._call.path].computes)
        self._admitted = True

    async def serve(self, body: bytes, client: Client) -> None:
        request = first = await self._read(body, client)
        job: Job | None = request.job
        blame = Blame(self._with.fleet, self._with.settings.limits.attempts)
        while job:
            plan = await self._acquire(request.pool, job)
            try:
                worker = self._with.fleet.workers[plan[-1].reservation.target.worker]
                form = await self._in_its_api(request, worker)
                if room := _room_for_tokens(form, plan[-1].reservation, worker):
                    form = await self._with.intake.with_tokens(form, room)
                return self._learn_from(await self._take_steps(form, plan, client, blame))
            except WorkerFailed as failure:
                blame.failed(failure.worker or worker, failure)
                error = failure.error
            finally:
                self._release(request.pool, plan)
            if not (again := await self._what_remains(first, request)):
                break
            request, job = again, self._carrier.retry(again.job, blame.next_job(again))
        raise error

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        tenant, now = self._tenant, time.monotonic()
        if self._remainder:
            self._remainder.task.cancel()
            self._remainder.on_read = None  # It refers back here, and so holds the body.
        last = self._attempt.result() if self._attempt else None
        if last and self._first_token:
            last = replace(last, first_token=self._first_token)
        result, status, code = self._ending(error)
        if tenant and self._admitted:
            tenant.spend(self._cost(last, result) - self._reserved, now)
            tenant.leave()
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

    async def _read(self, raw: bytes, client: Client) -> Request:
        assert self._tenant is not None
        intake = self._with.intake
        body = await intake.parse(self._call, raw)
        served = intake.find_model(body, self._tenant)
        self._model = served.name
        if body.fields.get("stream") and CODECS[self._call.path].generates:
            client.expect_stream()
        if self._with.waking.is_asleep(served):
            began = time.monotonic()
            try:
                served = await self._with.waking.wait(served.name, len(raw))
            finally:
                self._queued += time.monotonic() - began
        request = await intake.read(
            self._call, self._tenant, body, served, early=not self._call.batch
        )
        self._job = job = request.job
        if remainder := request.remainder:
            self._remainder, remainder.on_read = remainder, partial(self._complete, request)
        if job.computes:
            tokens = job.prompt.tokens + request.asked.further_tokens
            self._tenant.reserve(tokens, job.arrived)
            self._reserved = tokens
        return request

    def _complete(self, request: Request, prompt: Prompt) -> None:
        """Called once the rest of a prompt has been hashed."""
        assert self._tenant is not None
        self._job = request.pool.complete(request.job, prompt)
        more = prompt.tokens - request.job.prompt.tokens
        self._tenant.spend(more, time.monotonic())
        self._reserved += more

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
            if verdict.__cause__:
                log.error("%s", verdict.__cause__)
            raise verdict
        return verdict

    async def _in_its_api(self, request: Request, worker: Worker) -> Request:
        if not request.codec.translatable or worker.serves(request.path):
            return request
        try:
            return await self._with.intake.translated(request)
        except ApiError as error:
            lacking = (each for each in request.served.workers if not each.serves(request.path))
            raise Unfit(error, targets_of(lacking)) from None

    async def _take_steps(
        self, request: Request, plan: Plan, client: Client, blame: Blame
    ) -> Attempt:
        """Returns the attempt that answered."""
        self._attempts += 1
        client.routed(plan[-1].reservation, self._queued)
        workers, watchdog = self._with.fleet.workers, self._with.watchdog
        handoff, beside = handoff_for(plan, workers), None
        for step in plan:
            form = request if step.reservation.job.answers else _for_prefill_worker(request)
            worker = workers[step.reservation.target.worker]
            self._attempt = attempt = Attempt(form, step, worker, handoff)
            carrier = self._with.connections if step.prefill_only else self._carrier
            relay = Relay(attempt, blame, watchdog, carrier)
            if not step.prefill_only:
                await relay.run(client, beside)
            elif handoff and handoff.side_by_side:
                beside = relay
            else:
                await relay.run(None)
        return attempt

    def _learn_from(self, attempt: Attempt) -> None:
        """Called once a request has its answer, with the worker's own counts."""
        request, editor, reservation = attempt.request, attempt.editor, attempt.reservation
        if not (counts := editor.counts) or counts.estimated or not counts.prompt:
            return
        if editor.response_id:
            chains = self._with.intake.chains
            chains.remember(editor.response_id, request.asked, reservation.job.prompt, counts)
        is_plain = not (request.resumption or request.asked.further_tokens or reservation.pull)
        if request.job.reads_cache and is_plain:
            self._with.fleet.answered(attempt.worker, reservation, counts)

    async def _what_remains(self, first: Request, failed: Request) -> Request | None:
        """After a failure: the same request, or a continuation if it had begun to stream."""
        if failed.remainder:
            job = replace(failed.job, prompt=await failed.remainder.whole())
            failed = replace(failed, job=job, remainder=None)
        broken = self._attempt
        if not (broken and broken.streaming):
            return failed
        assert self._tenant is not None
        self._first_token = self._first_token or broken.reservation.first_token
        sent = sent_so_far(broken.editor, broken.request.resumption)
        intake, fleet = self._with.intake, self._with.fleet
        return sent and await continuation(intake, fleet, self._tenant, first, sent)

    def _cost(self, last: AttemptResult | None, result: str) -> int:
        """The tokens to charge: the worker's count, or what is known without one."""
        if last is None or not (self._job and self._job.computes):
            return 0
        if last.counts:
            return (last.counts.prompt or self._reserved) + last.counts.output
        return self._reserved + last.events if last.events or result == "cancelled" else 0

    def _release(self, pool: Pool, plan: Plan) -> None:
        attempt = self._attempt
        for step in plan:
            ran = attempt is not None and attempt.reservation is step.reservation
            pool.release(step.reservation, attempt.counts if attempt and ran else None)

    def _ending(self, error: BaseException | None) -> tuple[str, int, str | None]:
        """The result, the status and the error's code."""
        match error:
            case None if self._attempt and self._attempt.status != 200:
                return "rejected", self._attempt.status, None
            case None:
                return "ok", 200, None
            case WorkersError(status=400 | 413 | 422):
                return "rejected", error.status, None
            case WorkersError():  # Even with a 429, as it is no fault of the client's.
                return "error", error.status, None
            case ApiError():
                return "error" if error.status >= 500 else "rejected", error.status, error.code
            case ClientLeft():
                return "cancelled", 200, None
            case asyncio.CancelledError():  # Only a batch is cancelled while the gateway runs.
                return ("cancelled", 200, None) if self._call.batch else ("error", 500, "shutdown")
        return "error", 500, None


def _room_for_tokens(request: Request, reservation: Reservation, worker: Worker) -> int:
    """The body's limit, if the worker should be handed the prompt's token ids. Otherwise 0."""
    prompt = request.job.prompt
    if prompt.tokens - reservation.predicted < max(WORTH_HANDING_OVER, prompt.tokens // 8):
        return 0
    is_plain = prompt.exact and not (request.resumption or request.asked.further_tokens)
    return worker.engine.capabilities.handover_bytes if is_plain and worker.engine else 0


def _for_prefill_worker(request: Request) -> Request:
    """Nobody reads its answer, so that needs no translating."""
    call = replace(request.call, path=request.path)
    return replace(request, call=call, codec=CODECS[call.path], asked=Asked())
