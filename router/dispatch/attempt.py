"""One request on one worker."""

import asyncio
import contextlib
import time
from functools import partial

import aiohttp

from router.apis.continuation import Resumption
from router.apis.editor import AnswerEditor, Edits
from router.dispatch.carrier import Carrier, Incoming, Outgoing
from router.dispatch.client import Reply
from router.dispatch.failures import (
    Erred,
    NeedsTranslation,
    Unfit,
    WorkerFailed,
    WorkersError,
)
from router.dispatch.fitness import cache_not_isolated, honours_salt, targets_of
from router.dispatch.handoff import Handoff
from router.dispatch.outcome import AttemptResult
from router.dispatch.request import Request
from router.fleet.worker import Worker
from router.protocol.asgi import JSON, ChunkWriter
from router.protocol.bounds import LARGE_BODY, in_thread_if
from router.protocol.errors import ApiError
from router.protocol.forms import rewrite_form
from router.protocol.request import Fields, with_fields
from router.scheduling.job import Counts
from router.scheduling.plan import PlanStep

LONGEST_EVENT = 64 * 2**20
PASSED_ON = (b"content-type", b"retry-after", b"metadata")
"""The last describes the tensors in a binary answer of vLLM's."""
TENSORS = "application/octet-stream"
NOT_THE_REQUESTS_FAULT = (401, 403, 404, 405, 408, 429)
"""Among the 4xx. The gateway has checked the key, the model and the route."""


class Attempt:
    """Sends one step of a plan to its worker, and gives back the edited answer.

    It never touches the client. Call `start`; for a stream, then `read` until the editor is closed.
    Both raise `WorkerFailed`. Call `close` in any case.
    """

    def __init__(
        self, request: Request, step: PlanStep, worker: Worker, handoff: Handoff | None = None
    ) -> None:
        self.request, self.reservation, self.worker = request, step.reservation, worker
        self._response: Incoming | None = None
        self.status = 200
        self.streaming = False
        """Whether output has been given out, so that another worker could only continue it."""
        reservation, ids = step.reservation, request.response_ids
        self._changes, conceal_beyond = _isolated(request, worker, reservation.predicted)
        resumption = request.resumption
        if resumption and (as_ids := _prompt_as_ids(request, resumption, worker)):
            self._changes, resumption = self._changes | as_ids, resumption._replace(overlap="")
        self._prefill_only, self._handoff = step.prefill_only, handoff
        self._sent = time.monotonic()
        self.pull = None
        """Set if its worker has been told to take KV cache from another."""
        if not reservation.job.answers:
            assert handoff is not None
            self._changes = self._changes | handoff.for_prefill(reservation, request.codec)
            resumption = None
        elif handoff and (pulling := handoff.for_answer(reservation, request.codec)):
            self._changes, self.pull = self._changes | pulling, reservation.pull
        if step.prefill_only and reservation.job.answers:
            self._changes = self._changes | (request.codec.one_token or {})
        batch = request.call.batch
        self._prefill_hits = {} if not batch or batch.prefill_hits is None else batch.prefill_hits
        edits = Edits(
            prompt_tokens=reservation.job.prompt.tokens,
            predicted=reservation.predicted,
            counts_hits=worker.counts_hits(request.path),
            queued=reservation.started - request.job.arrived,
            cached_at_most=self._prefill_hits.get(
                reservation.target.name, handoff.prefill_hit if handoff else None
            ),
            resumption=resumption,
            conceal_beyond=conceal_beyond,
            sign=partial(ids.sign, worker=reservation.target.name) if ids else None,
        )
        self.editor: AnswerEditor = request.codec.editor(request.asked, edits)

    async def start(self, carrier: Carrier) -> Reply | bytes:
        """The whole answer, or a stream's first output."""
        request, changes, body = self.request, self._changes, self.request.body
        if request.needs_salt and not honours_salt(self.worker, request.codec):
            raise Unfit(cache_not_isolated())  # It joined while the request waited.
        content_type, large = "application/json", len(body) > LARGE_BODY
        if request.codec.takes_form:
            form = body, request.call.content_type, changes
            body, content_type = await in_thread_if(large, rewrite_form, *form)
        elif changes:
            body = await in_thread_if(large, with_fields, body, changes)
        headers = {
            **request.codec.default_headers,
            **request.call.headers,
            "Content-Type": content_type,
            "X-Request-Id": request.call.id,
            **request.call.trace_headers,
            **self.worker.headers_for(self.reservation.target),
        }
        outgoing = Outgoing(request, self.reservation, self.worker, headers, body)
        self._response = response = await carrier.send(outgoing)
        try:
            if request.remainder:  # The answer's usage may need the prompt's length.
                self.editor.set_prompt_tokens((await request.remainder.whole()).tokens)
            if response.status == 200 and response.content_type == "text/event-stream":
                return await self._first_output()
            body = await response.read_all()
        except aiohttp.ClientError as error:
            raise WorkerFailed("it closed the connection") from error
        return self._whole(response, body)

    def take_shortcut(self, write: ChunkWriter) -> None:
        """From now on, while `read` waits, ordinary events go straight to `write`."""
        assert self._response is not None
        self._response.take_shortcut(self.editor.passes, write)

    async def read(self) -> bytes:
        """A stream's next events. They are its last if `editor.closed` is then set."""
        editor, response = self.editor, self._response
        assert response is not None
        try:
            while not editor.error and (data := await response.read_some()):
                events = editor.feed(data)
                if editor.closed:
                    await self._drain()
                    return events
                if events:
                    return events
                if editor.framer.buffered > LONGEST_EVENT:
                    raise WorkerFailed("it sent an endless event")
            cause = "its stream ended early"
        except aiohttp.ClientError:
            cause = "it closed the connection"
        except (ValueError, RecursionError) as error:
            raise WorkerFailed("its answer was not JSON") from error
        if editor.error:
            raise Erred("it sent an error event", editor.error)
        if (last := editor.close()) is None:
            raise WorkerFailed(cause)
        return last

    def close(self) -> None:
        """Drops an unfinished connection, which cancels the request at the worker."""
        if self._response is not None:
            self._response.close()

    @property
    def counts(self) -> Counts | None:
        """For its pool. Where an engine does not time its pull, the first token bounds that."""
        counts, pull, first_token = self.editor.counts, self.pull, self.reservation.first_token
        if (
            counts
            and counts.pull_time is None
            and pull
            and first_token
            and pull.source.role != "prefill"
        ):
            return counts._replace(pulled=pull.tokens, pull_time=first_token - self._sent)
        return counts

    def result(self) -> AttemptResult:
        reservation, editor, counts = self.reservation, self.editor, self.editor.totals
        target, first_token, saved = reservation.target, reservation.first_token, 0.0
        prefill = None
        if counts:
            prefill = counts.prefill_time
            if first_token is None and counts.prefill_time is not None:
                told = reservation.started + (counts.queue_time or 0) + counts.prefill_time
                first_token = min(told, time.monotonic())
            hit = reservation.predicted if counts.cached is None else counts.cached
            saved = target.estimator.known_prefill(min(hit, counts.prompt))
            if prefill is None and (saved or not hit):
                prefill = max(target.estimator.known_prefill(counts.prompt) - saved, 0) or None
        told_pulled = editor.counts.pulled if editor.counts else 0
        return AttemptResult(
            pulled=0 if not self.pull else self.pull.tokens if told_pulled is None else told_pulled,
            pulled_from=self.pull.source.name if self.pull else None,
            worker=self.worker.settings,
            target=target.name,
            rank=target.rank,
            reason=reservation.reason,
            miss=reservation.miss,
            predicted=reservation.predicted,
            best=reservation.best,
            started=reservation.started,
            sent=self._sent,
            first_token=first_token,
            counts=counts,
            cached=editor.cached,
            events=editor.events + (resumed.tokens if (resumed := self.request.resumption) else 0),
            prefill_saved=saved,
            prefill_time=prefill,
        )

    async def _first_output(self) -> Reply | bytes:
        """Keeps back what comes before it, so that a retry can start afresh."""
        editor, opening = self.editor, []
        with contextlib.suppress(Erred):
            while not (editor.has_output or editor.closed):
                events = await self.read()
                if editor.events and not editor.error:  # More than the worker's keep-alives.
                    opening.append(events)
                    self.request.pool.first_token(self.reservation)
        if editor.error:
            return self._told(editor.error)
        editor.output_began()
        self.streaming = True
        return b"".join(opening) or events

    def _whole(self, response: Incoming, body: bytes) -> Reply:
        request, status = self.request, response.status
        headers = [(n.lower(), value) for n, value in response.headers if n.lower() in PASSED_ON]
        if status != 200:
            if not request.codec.universal and _lacks_route(request, status, body):
                self.worker.lacks_route(request.path)
                message = f"The workers of this model do not serve {request.call.path}."
                kind = NeedsTranslation if request.codec.translatable else Unfit
                raise kind(ApiError(404, message, code="api_not_supported"))
            return self._refused(Reply(status, request.codec.worker_error(status, body), headers))
        if not request.codec.generates and response.content_type == TENSORS:
            return Reply(status, self.editor.unread(body), headers)
        try:
            body = self.editor.whole(body)
        except (ValueError, RecursionError) as error:
            raise WorkerFailed("its answer was not a JSON object") from error
        if self.editor.error:
            return self._told(self.editor.error)
        if self._prefill_only:
            self._prefilled(body)
        return Reply(status, body, headers)

    def _told(self, error: ApiError) -> Reply:
        """An error that came with a 200 gets the status that it should have had."""
        return self._refused(Reply(error.status, self.request.codec.error_body(error), [JSON]))

    def _refused(self, reply: Reply) -> Reply:
        """Returns an error that is the request's own. Another worker might not give any other."""
        served, worker, status = self.request.served, self.worker, reply.status
        self.status = status
        if status == 404 and (self.request.job.pinned or not worker.models):
            return reply
        if not 400 <= status < 500 or status in NOT_THE_REQUESTS_FAULT:
            worker.outdated |= status == 404
            raise Erred(f"it answered {status}", WorkersError(reply))
        # Engines word "too long" in many ways, and the gateway's count may be only a guess.
        context = worker.context_tokens(served.name)
        alike = [each for each in served.workers if each.context_tokens(served.name) <= context]
        if len(alike) < len(served.workers):
            raise Unfit(WorkersError(reply), targets_of(alike))
        return reply

    def _prefilled(self, answer: bytes) -> None:
        self.request.pool.first_token(self.reservation)
        if self._handoff and not self.reservation.job.answers:
            self._handoff.prefilled(answer, self.editor.cached)
        if (counts := self.editor.counts) and counts.cached is not None:
            self._prefill_hits.setdefault(self.reservation.target.name, counts.cached)
        if (batch := self.request.call.batch) and batch.on_prefilled:
            batch.on_prefilled()

    async def _drain(self) -> None:
        """Reading to the end lets the connection be used again."""
        assert self._response is not None
        with contextlib.suppress(TimeoutError, aiohttp.ClientError):  # The answer is whole.
            async with asyncio.timeout(0.05):
                await self._response.read_all()


def _isolated(request: Request, worker: Worker, predicted: int) -> tuple[Fields, int | None]:
    """The changes to the body, and the hit to conceal beyond if this worker takes no salt."""
    if not request.salt:
        return request.changes, None
    if honours_salt(worker, request.codec):
        return request.changes | {"cache_salt": request.salt}, None
    # Where other APIs are salted, the tenant's chats raise the prediction but explain no hit here.
    return request.changes, 0 if worker.engine and worker.engine.salts else predicted


def _prompt_as_ids(request: Request, resumption: Resumption, worker: Worker) -> Fields:
    """The changes that give a continuation its exact tokens, if this worker's are the same."""
    engine, tokens = worker.engine, resumption.prompt_ids
    if not (tokens and engine and engine.continues_chats) or worker.trust.counts.cause:
        return {}
    return engine.with_prompt_ids(tokens) if request.codec.templated else {"prompt": tokens}


def _lacks_route(request: Request, status: int, body: bytes) -> bool:
    """A worker that has the route gives these too: for a model, a response or an image format."""
    if status == 404:
        return not (b"model" in body.lower() or request.asked.previous_response)
    return status == 405 or (status == 501 and b'"message"' not in body)
