"""From a request's headers and body to the job that scheduling sees."""

import math
import re
import secrets
import time

from starlette.types import Scope, Send

from router.fleet.fleet import Fleet
from router.fleet.pools import Pool
from router.protocol.apis import APIS
from router.protocol.apis.responses import Responses
from router.protocol.errors import ApiError, prompt_too_long
from router.protocol.request import ABSENT, Fields, parse_body, wants_usage
from router.protocol.usage import BYTES_PER_TOKEN, whole_number
from router.proxy.exchange import Exchange
from router.scheduling.job import Job
from router.scheduling.ledger import Target
from router.settings import Settings
from router.tenants.directory import Directory
from router.tenants.isolation import tenant_salt
from router.tenants.response_ids import ResponseIds
from router.tokenizer.prompt import Prompt

PATHS = frozenset(APIS)
CACHE_KEY_FIELDS = ("extra_key", "lora_path")
CACHE_SKIPPING_FIELDS = ("prompt_logprobs", "echo", "truncate_prompt_tokens")

_is_plain_id = re.compile(rb"[\w.:-]{1,128}").fullmatch
_is_priority = re.compile(rb"-?\d{1,2}").fullmatch


class Intake:
    def __init__(self, fleet: Fleet, tenants: Directory, settings: Settings) -> None:
        self._fleet, self._tenants, self._secret = fleet, tenants, settings.secret_bytes
        self._own_secret = secrets.token_bytes()

    def open(self, scope: Scope, send: Send) -> Exchange:
        exchange = Exchange(scope["path"], secrets.token_hex(12), send, time.monotonic())
        for name, value in scope["headers"]:
            if name == b"x-request-id" and _is_plain_id(value):
                exchange.request_id = value.decode()
            elif name == b"traceparent" and _is_plain_id(value):
                exchange.trace_headers["traceparent"] = value.decode()
            elif name == b"x-prefixgate-priority":
                exchange.priority = value
        return exchange

    def admit(self, exchange: Exchange, key: bytes) -> None:
        tenant = self._tenants.authenticate(key)
        exchange.caller = tenant.name
        tenant.admit(exchange.arrived)
        exchange.tenant = tenant

    async def read(self, exchange: Exchange) -> Job:
        assert exchange.tenant is not None
        fields = parse_body(exchange.body)
        model = fields.get("model")
        if not isinstance(model, str | None):
            raise ApiError(400, "`model` must be a string.", param="model")
        pool = self._fleet.pools.find(model)
        exchange.model = pool.model.name if pool.model else ""
        api = exchange.api
        if api.native:
            _prepare_stream(exchange, fields)
        weights = pool.model.cache_name if pool.model else model or ""
        namespace = (weights, self._salt(exchange, fields), *_other_keys(fields))
        reader = self._fleet.readers.get(pool.model)
        if (readable := api.prompt_fields(fields)) is None:
            prompt = Prompt(len(exchange.body) // BYTES_PER_TOKEN, b"", exact=False)
        else:
            known = exchange.offline.prompt if exchange.offline else None
            prompt = known or await reader.read(readable, api.chat, namespace, _worth_reading(pool))
        # Asking for zero logprobs is still asking.
        reads_cache = readable is not None and all(
            fields.get(n) is None or fields[n] is False for n in CACHE_SKIPPING_FIELDS
        )
        if prompt.exact and reads_cache and fields.get("truncation") != "auto":
            _check_length(prompt.tokens, pool)
        return Job(
            prompt,
            self._response_targets(exchange, fields, pool)
            if isinstance(api, Responses)
            else pool.targets,
            exchange.wake,
            time.monotonic(),
            max_tokens=whole_number(
                fields.get("max_completion_tokens")
                or fields.get("max_tokens")
                or fields.get("max_output_tokens")
            ),
            reads_cache=reads_cache,
            tried=[] if api.native else self._lacking(exchange.path),
            streamed=bool(fields.get("stream")),
            size=len(exchange.body),
            tenant=exchange.tenant.name,
            priority=min(_priority(exchange.priority), exchange.tenant.settings.max_priority),
        )

    def _lacking(self, path: str) -> list[Target]:
        return [
            target
            for worker in self._fleet.workers.values()
            if worker.engine and path in worker.engine.missing_paths
            for target in worker.targets
        ]

    def _response_targets(self, exchange: Exchange, fields: Fields, pool: Pool) -> list[Target]:
        """A response is stored in the worker that made it, so only that one can continue it."""
        assert exchange.tenant is not None
        secret = self._secret
        if self._tenants.isolating:
            secret = secret or self._own_secret
            exchange.changes["request_id"] = ABSENT  # With it, vLLM lets a client pick any id.
        ids = exchange.response_ids = ResponseIds(secret, exchange.tenant.name)
        if not (previous := fields.get("previous_response_id")):
            return pool.targets
        workers_id, name = ids.trace(previous, (target.name for target in self._fleet.routes))
        exchange.changes["previous_response_id"] = workers_id
        return [target for target in pool.targets if target.name == name]

    def _salt(self, exchange: Exchange, fields: Fields) -> str:
        assert exchange.tenant is not None
        own = fields.get("cache_salt") or ""
        if not self._tenants.isolating:
            return str(own)
        if "priority" in fields:  # It would let a tenant jump the engine's own queue.
            exchange.changes["priority"] = ABSENT
        group = exchange.tenant.settings.cache_group or exchange.tenant.name
        exchange.salt = tenant_salt(self._secret, group, own)
        return exchange.salt


def _priority(header: bytes) -> int:
    if not _is_priority(header):
        raise ApiError(400, "x-prefixgate-priority must be a whole number from -99 to 99.")
    return int(header)


def _prepare_stream(exchange: Exchange, fields: Fields) -> None:
    """Workers report usage in a stream only when asked, so the gateway always asks."""
    if not fields.get("stream"):
        return
    exchange.wants_usage = wants_usage(fields)
    exchange.choices = whole_number(fields.get("n")) or 1
    options = fields.get("stream_options") or {}
    if not exchange.wants_usage and isinstance(options, dict):
        exchange.changes["stream_options"] = options | {"include_usage": True}


def _other_keys(fields: Fields) -> list[str]:
    return [f"{name}={fields[name]!r}" for name in CACHE_KEY_FIELDS if fields.get(name)]


def _worth_reading(pool: Pool) -> float:
    """Enough tokens to tell most clients by how much their prompt is too long."""
    return 2 * ((pool.model and pool.model.context_tokens) or math.inf)


def _check_length(tokens: int, pool: Pool) -> None:
    # Near the limit the worker decides: its count is the one that matters.
    limit = pool.model.context_tokens if pool.model else None
    if limit and tokens > limit + limit // 16:
        raise prompt_too_long(tokens, limit, at_least=tokens > _worth_reading(pool))
