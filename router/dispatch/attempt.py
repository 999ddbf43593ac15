"""One request on one worker."""

import asyncio
import time
from functools import partial

import aiohttp

from router.apis.editor import AnswerEditor, Edits
from router.dispatch.client import Reply
from router.dispatch.failures import BUSY, Dropped, LacksApi, Unreachable, WorkerFailed
from router.dispatch.outcome import AttemptResult
from router.dispatch.request import Request
from router.fleet.worker import Worker
from router.protocol.request import Fields, with_fields
from router.scheduling.plan import PlanStep

LONGEST_EVENT = 64 * 2**20
PASSED_ON = (b"content-type", b"retry-after")


class Attempt:
    """Sends one step of a plan to its worker, and gives back the edited answer.

    It never touches the client. Call `start`; for a stream, then `read` until the editor is closed.
    Both raise `WorkerFailed`. Call `close` in any case.
    """

    def __init__(
        self, request: Request, step: PlanStep, worker: Worker, earlier: "Attempt | None"
    ) -> None:
        """`earlier` is the plan's step before this one."""
        self._request, self.reservation, self.worker = request, step.reservation, worker
        self._response: aiohttp.ClientResponse | None = None
        self.status = 200
        self.streaming = False
        """Whether output has been given out, so that no other worker can take over."""
        reservation, ids = step.reservation, request.response_ids
        self._changes, conceal_beyond = _isolated(request, worker, reservation.predicted)
        self._prefill_only = step.prefill_only
        if step.prefill_only:
            self._changes = self._changes | (request.codec.one_token or {})
        edits = Edits(
            prompt_tokens=request.job.prompt.tokens,
            predicted=reservation.predicted,
            queued=reservation.started - request.job.arrived,
            cached_at_most=counts.cached if earlier and (counts := earlier.editor.counts) else None,
            conceal_beyond=conceal_beyond,
            sign=partial(ids.sign, worker=reservation.target.name) if ids else None,
        )
        self.editor: AnswerEditor = request.codec.editor(request.asked, edits)

    @property
    def served(self) -> bool:
        """Once it has ended: whether the answer was neither a refusal nor an error event."""
        return self.status == 200 and not self.editor.failed

    async def start(self, session: aiohttp.ClientSession) -> Reply | bytes:
        """The whole answer, or a stream's first output."""
        request, changes = self._request, self._changes
        headers = {
            "Content-Type": "application/json",
            "X-Request-Id": request.call.id,
            **request.call.trace_headers,
            **self.worker.headers_for(self.reservation.target),
        }
        try:
            self._response = response = await session.post(
                self.worker.url(request.call.path),
                data=with_fields(request.body, changes) if changes else request.body,
                headers=headers,
                allow_redirects=False,
            )
            if response.status == 200 and response.content_type == "text/event-stream":
                return await self._first_output(response)
            body = await response.read()
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Unreachable("it cannot be reached") from error
        except aiohttp.ClientError as error:
            kind = WorkerFailed if self._response else Dropped
            raise kind("it closed the connection") from error
        return self._whole(response, body)

    async def read(self) -> bytes:
        """A stream's next events. They are its last if `editor.closed` is then set."""
        editor = self.editor
        try:
            while data := await self._read_some():
                events = editor.feed(data)
                if editor.closed:
                    await self._drain()
                    return events
                if events:
                    return events
                if editor.framer.buffered > LONGEST_EVENT:
                    raise WorkerFailed("it sent an endless event")
            last = editor.close()
        except aiohttp.ClientError as error:
            raise WorkerFailed("it closed the connection") from error
        except (ValueError, RecursionError) as error:
            raise WorkerFailed("its answer was not JSON") from error
        if last is None:
            raise WorkerFailed("its stream ended early")
        return last

    def close(self) -> None:
        """Drops an unfinished connection, which cancels the request at the worker."""
        if self._response is not None:
            self._response.close()

    def result(self) -> AttemptResult:
        reservation, editor, counts = self.reservation, self.editor, self.editor.counts
        target, first_token, saved = reservation.target, reservation.first_token, 0.0
        if counts:
            if first_token is None and counts.prefill_time is not None:
                told = reservation.started + (counts.queue_time or 0) + counts.prefill_time
                first_token = min(told, time.monotonic())
            hit = reservation.predicted if counts.cached is None else counts.cached
            saved = target.estimator.known_prefill(min(hit, counts.prompt))
        return AttemptResult(
            worker=self.worker.settings,
            target=target.name,
            rank=target.rank,
            reason=reservation.reason,
            predicted=reservation.predicted,
            best=reservation.best,
            started=reservation.started,
            first_token=first_token,
            counts=counts,
            cached=editor.cached,
            events=editor.events,
            prefill_saved=saved,
        )

    async def _first_output(self, response: aiohttp.ClientResponse) -> bytes:
        editor, self._read_some = self.editor, response.content.readany
        events = await self.read()
        while not (editor.events or editor.closed):  # Only the worker's keep-alives so far.
            events = await self.read()
        if not editor.failed:
            self._request.pool.first_token(self.reservation)
        editor.output_began()
        self.streaming = True
        return events

    def _whole(self, response: aiohttp.ClientResponse, body: bytes) -> Reply:
        request, status = self._request, response.status
        self.status = status
        headers = [
            (n.lower(), value) for n, value in response.raw_headers if n.lower() in PASSED_ON
        ]
        if status == 200:
            try:
                body = self.editor.whole(body)
            except (ValueError, RecursionError) as error:
                raise WorkerFailed("its answer was not a JSON object") from error
            if self._prefill_only:
                self._prefilled()
            return Reply(status, body, headers)
        if not request.codec.universal and _lacks_route(request, status, body):
            self.worker.lacks_route(request.call.path)
            raise LacksApi(request.call.path)
        reply = Reply(status, request.codec.worker_error(status, body), headers)
        if status >= 500 or status in BUSY:
            raise WorkerFailed(f"it answered {status}", status, reply)
        return reply

    def _prefilled(self) -> None:
        self._request.pool.first_token(self.reservation)
        if (batch := self._request.call.batch) and batch.on_prefilled:
            batch.on_prefilled()

    async def _drain(self) -> None:
        """Reading to the end lets the connection be used again."""
        assert self._response is not None
        if not self._response.content.is_eof():
            try:
                async with asyncio.timeout(0.05):
                    await self._response.content.read()
            except (TimeoutError, aiohttp.ClientError):
                pass  # The answer is whole; only the connection is lost.


def _isolated(request: Request, worker: Worker, predicted: int) -> tuple[Fields, int | None]:
    """The changes to the body, and the hit to conceal beyond if this worker takes no salt."""
    engine, salted_by = worker.engine, request.codec.salted_by
    if not request.salt:
        return request.changes, None
    if engine is None or not engine.salts:
        return request.changes, predicted
    if salted_by is None or engine.name in salted_by:
        return request.changes | {"cache_salt": request.salt}, None
    # The tenant's salted chats raise the prediction, but explain no unsalted hit.
    return request.changes, 0


def _lacks_route(request: Request, status: int, body: bytes) -> bool:
    # A worker that has the route answers 404 too, for a model or a response that it lacks.
    named = b"model" in body.lower() or request.asked.previous_response
    return (status == 404 and not named) or status in (405, 501)
