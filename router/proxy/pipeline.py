"""The one path that every request takes: tokenize, match, schedule, relay, account."""

import asyncio
import re
import secrets
import time

from starlette.types import Receive, Scope, Send

from router.fleet.fleet import Fleet, Pool, Worker
from router.protocol.asgi import ClientLeft, read_body, respond_error, while_connected
from router.protocol.errors import ApiError, prompt_too_long
from router.protocol.request import Fields, parse_body, wants_usage, with_fields
from router.protocol.usage import whole_number
from router.proxy.exchange import Exchange
from router.proxy.metrics import Metrics
from router.proxy.relay import (
    BUSY,
    Dropped,
    Relay,
    Unreachable,
    WorkerFailed,
    end_in_error,
    send_reply,
)
from router.scheduling.job import Job
from router.scheduling.scheduler import Scheduler
from router.settings import Limits

CHAT = "/v1/chat/completions"
PATHS = frozenset({CHAT, "/v1/completions"})
CACHE_KEY_FIELDS = ("cache_salt", "extra_key", "lora_path")
CACHE_SKIPPING_FIELDS = ("prompt_logprobs", "echo", "truncate_prompt_tokens")

_is_plain_id = re.compile(rb"[\w.:-]{1,128}").fullmatch


class Pipeline:
    def __init__(
        self, fleet: Fleet, scheduler: Scheduler, relay: Relay, metrics: Metrics, limits: Limits
    ) -> None:
        self._fleet = fleet
        self._scheduler = scheduler
        self._relay = relay
        self._metrics = metrics
        self._limits = limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _open_exchange(scope, send)
        try:
            exchange.body = await read_body(scope, receive, self._limits.body_bytes)
            await while_connected(receive, self._serve(exchange))
        except ClientLeft:
            exchange.outcome = "cancelled"
        except ApiError as error:
            exchange.outcome = "error" if error.status >= 500 else "rejected"
            if exchange.responding:
                await end_in_error(exchange, error)
            else:
                await respond_error(send, error, exchange.headers())
        finally:
            self._metrics.record(exchange)

    async def _serve(self, exchange: Exchange) -> None:
        job = exchange.job = await self._read(exchange)
        errors: list[tuple[Worker, str]] = []
        for attempt in range(1, self._limits.attempts + 1):
            try:
                worker = await self._place(exchange, job)
                await self._relay.attempt(exchange, worker)
            except WorkerFailed as failure:
                self._blame(job, worker, failure, attempt, errors)
                untried = any(target not in job.tried for target in job.targets)
                if exchange.responding or attempt == self._limits.attempts or not untried:
                    return await _give_up(exchange, failure)
                self._metrics.retries.inc()
            else:
                # Only now is it clear that the request itself was not at fault.
                for erring, cause in errors if exchange.outcome == "ok" else ():
                    self._fleet.report(erring, cause)
                worker.health.request_passed()
                return None
            finally:
                self._scheduler.finish(job, exchange.counts)
        return None

    async def _read(self, exchange: Exchange) -> Job:
        fields = parse_body(exchange.body)
        model = fields.get("model")
        if not isinstance(model, str | None):
            raise ApiError(400, "`model` must be a string.", param="model")
        pool = self._fleet.pool(model)
        exchange.model = pool.model.name if pool.model else ""
        _prepare_stream(exchange, fields)
        namespace = (exchange.model or model or "", *_cache_key(fields))
        reader = self._fleet.readers.get(pool.model)
        prompt = await reader.read(fields, exchange.path == CHAT, namespace)
        reads_cache = not any(
            fields.get(name) not in (None, False) for name in CACHE_SKIPPING_FIELDS
        )
        if prompt.exact and reads_cache:
            _check_length(prompt.tokens, pool)
        most = whole_number(fields.get("max_completion_tokens") or fields.get("max_tokens"))
        job = Job(prompt, pool.targets, _ignore, time.monotonic(), most, reads_cache)
        job.streamed, job.size = bool(fields.get("stream")), len(exchange.body)
        return job

    async def _place(self, exchange: Exchange, job: Job) -> Worker:
        self._scheduler.submit(job)
        if job.held:
            decided = asyncio.Event()
            job.on_decided = lambda _: decided.set()
            await decided.wait()
        if job.refusal:
            raise job.refusal
        assert job.placement is not None
        exchange.placement = job.placement
        return self._fleet.workers[job.placement.target]

    def _blame(
        self,
        job: Job,
        worker: Worker,
        failure: WorkerFailed,
        attempt: int,
        errors: list[tuple[Worker, str]],
    ) -> None:
        if isinstance(failure, Dropped) and attempt == 1:
            # The same worker, with its cache, may have one more try on another connection.
            errors.append((worker, str(failure)))
            return
        job.tried.append(worker.target)
        if failure.reply is None:
            self._fleet.report(worker, str(failure), isinstance(failure, Unreachable))
        elif failure.status not in BUSY:
            errors.append((worker, str(failure)))


def _ignore(job: Job) -> None:
    pass


def _open_exchange(scope: Scope, send: Send) -> Exchange:
    exchange = Exchange(scope["path"], secrets.token_hex(12), send, time.monotonic())
    for name, value in scope["headers"]:
        if name == b"x-request-id" and _is_plain_id(value):
            exchange.request_id = value.decode()
        elif name == b"traceparent" and _is_plain_id(value):
            exchange.trace_headers["traceparent"] = value.decode()
    return exchange


def _prepare_stream(exchange: Exchange, fields: Fields) -> None:
    """Workers report usage in a stream only when asked, so the gateway always asks."""
    if not fields.get("stream"):
        return
    exchange.wants_usage = wants_usage(fields)
    exchange.choices = whole_number(fields.get("n")) or 1
    options = fields.get("stream_options") or {}
    if not exchange.wants_usage and isinstance(options, dict):
        changes = {"stream_options": options | {"include_usage": True}}
        exchange.body = with_fields(exchange.body, changes)


def _cache_key(fields: Fields) -> list[str]:
    return [f"{name}={fields[name]!r}" for name in CACHE_KEY_FIELDS if fields.get(name)]


def _check_length(tokens: int, pool: Pool) -> None:
    # Near the limit the worker decides: its count is the one that matters.
    limit = pool.model.context_tokens if pool.model else None
    if limit and tokens > limit + limit // 16:
        raise prompt_too_long(tokens, limit)


async def _give_up(exchange: Exchange, failure: WorkerFailed) -> None:
    if failure.reply is None:
        raise failure.as_error()
    exchange.outcome = "error"
    await send_reply(exchange, failure.reply)
