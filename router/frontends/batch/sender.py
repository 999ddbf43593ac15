"""Takes a batch's requests down the one request path, and turns the answers into results."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

from router.apis import CODECS
from router.dispatch.client import Reply
from router.dispatch.dispatch import Dispatch
from router.dispatch.failures import error_reply
from router.dispatch.outcome import Outcome
from router.dispatch.request import BatchHints, Call
from router.frontends.batch.lines import Line, read_body
from router.frontends.batch.outages import Outages
from router.gateway import Gateway
from router.protocol.errors import ApiError
from router.protocol.request import ABSENT, Fields, parse_body
from router.scheduling.job import Job
from router.scheduling.plan import Reservation
from router.tenants.tenant import Tenant

Result = dict[str, Any]
OnResult = Callable[[Line, Result], Awaitable[None]]

FIRST_PAUSE = 0.25
LONGEST_PAUSE = 10.0
LIMIT_POLL = 0.05
UNSTREAMED = {"stream": ABSENT, "stream_options": ABSENT}


@dataclass
class Totals:
    """The sums of a batch's results."""

    completed: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0

    def add(self, outcome: Outcome) -> None:
        self.completed += outcome.result == "ok"
        self.failed += outcome.result != "ok"
        if outcome.last and (counts := outcome.last.counts):
            self.prompt_tokens += counts.prompt
            self.cached_tokens += outcome.last.cached
            self.output_tokens += counts.output


class _Collector:
    """The `Client` that keeps an answer in memory."""

    def __init__(self) -> None:
        self.status, self.body = 200, b""

    def expect_stream(self) -> None:
        """A batch never asks for one."""

    def routed(self, reservation: Reservation, queued: float) -> None:
        """A result does not say where it was computed."""

    async def reply(self, reply: Reply) -> None:
        self.status, self.body = reply.status, reply.body

    async def begin_stream(self) -> None:
        raise ApiError(
            502, "The worker streamed, though it was not asked to.", code="worker_failed"
        )

    async def write(self, events: bytes, last: bool) -> None:
        """No stream is ever begun."""


class Sender:
    """Sends one batch's lines, within its tenant's limits, and gives `on_result` each result."""

    def __init__(
        self,
        gateway: Gateway,
        file: BinaryIO,
        tenant: Tenant,
        on_result: OnResult,
        model: str | None,
    ) -> None:
        """`model` replaces each line's own."""
        self.totals = Totals()
        self._gateway, self._file = gateway, file
        self._tenant, self._on_result = tenant, on_result
        self._overrides = UNSTREAMED | ({"model": model} if model else {})
        self._outages = Outages(gateway)
        self._turn = asyncio.Lock()
        self._open = 0

    async def preview(self, line: Line) -> Job | None:
        """How a request would be scheduled, or None if it would be refused. Nothing is sent."""
        intake, raw = self._gateway.dispatcher.intake, read_body(self._file, line)
        call = Call(line.url, "", time.monotonic(), batch=BatchHints(overrides=self._overrides))
        try:
            body = await intake.parse(call, raw)
            served = intake.find_model(body, self._tenant)
            return (await intake.read(call, self._tenant, body, served)).job
        except ApiError:
            return None

    async def send(self, line: Line, hints: BatchHints) -> None:
        """Until it has an answer, or has failed by a fault of its own."""
        body = read_body(self._file, line)
        hints = hints._replace(overrides=self._overrides, prefill_hits={})
        own_tries, pause = 1, FIRST_PAUSE
        while True:
            answer, outcome = await self._try(line, body, hints, own_tries)
            if answer:
                break
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)
            own_tries += await self._outages.worker_works(outcome)
        self.totals.add(outcome)
        await self._on_result(line, _result(line, outcome.call.id, answer))

    async def _try(
        self, line: Line, body: bytes, hints: BatchHints, own_tries: int
    ) -> tuple[_Collector | None, Outcome]:
        """There is no answer if it should be tried again."""
        async with self._turn:
            while not self._has_room():
                await asyncio.sleep(LIMIT_POLL)
        accounts, answer = self._gateway.accounts, _Collector()
        call = accounts.open(Call(line.url, secrets.token_hex(12), time.monotonic(), batch=hints))
        dispatch, failure = Dispatch(self._gateway.dispatcher, call), None
        self._open += 1
        try:
            with dispatch:
                dispatch.admit(self._tenant)
                await dispatch.serve(body, answer)
        except ApiError as error:
            failure = error
            await answer.reply(error_reply(error, CODECS[line.url]))
        finally:
            self._open -= 1
            final = self._outages.is_final(dispatch.outcome, failure, own_tries)
            accounts.close(dispatch.outcome, counted=final)
        if failure and not final and failure.status != 429:
            self._outages.waiting(failure.code or f"a worker answered {failure.status}")
        return answer if final else None, dispatch.outcome

    def _has_room(self) -> bool:
        """Half of a tenant's places are left for its interactive requests."""
        self._tenant = self._gateway.tenants.find(self._tenant.name)
        most = self._tenant.settings.max_concurrency
        if most and self._open >= max(most // 2, 1):
            return False
        return self._tenant.refusal(time.monotonic()) is None


def _result(line: Line, request_id: str, answer: _Collector) -> Result:
    response = {"status_code": answer.status, "request_id": request_id, "body": _fields(answer)}
    return {
        "id": f"batch_req_{request_id}",
        "custom_id": line.custom_id,
        "response": response,
        "error": None,
    }


def _fields(answer: _Collector) -> Fields:
    try:
        return parse_body(answer.body)
    except ApiError:  # Such as a proxy's error page.
        return ApiError(answer.status, answer.body[:1000].decode(errors="replace")).payload()
