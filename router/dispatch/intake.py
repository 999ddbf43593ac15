"""From a request's body to the frozen request that the rest of the path reads."""

import math
import re
import secrets
import time
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from router.apis import CODECS
from router.apis.codec import Codec
from router.apis.shapes import present
from router.apis.steering import without_steering
from router.dispatch.chains import Chains
from router.dispatch.fitness import USUAL_ANSWERS, outside, unfit_targets
from router.dispatch.request import Call, Request
from router.fleet.catalog import ServedModel
from router.fleet.fleet import Fleet
from router.protocol.bounds import LARGE_BODY, in_thread_if, parse_request
from router.protocol.errors import ApiError, UnknownModel, body_too_large, prompt_too_long
from router.protocol.forms import parse_form
from router.protocol.handover import HANDOVER_FIELD
from router.protocol.request import ABSENT, Fields
from router.scheduling.job import BACKGROUND, Job
from router.settings.gateway import Settings
from router.tenants.directory import Directory
from router.tenants.isolation import tenant_salt
from router.tenants.response_ids import ResponseIds
from router.tenants.tenant import Tenant
from router.tokenizer.prompt import Prompt
from router.tokenizer.remainder import Remainder

CACHE_KEY_FIELDS = ("extra_key", "lora_path")
HANDOVER_BYTES_PER_TOKEN = 6
"""Four in base64, with some to spare for the gateway's other changes."""

_is_priority = re.compile(rb"-?\d{1,2}").fullmatch


class Body(NamedTuple):
    """A request's bytes, and the same parsed."""

    raw: bytes
    fields: Fields
    heavy: bool
    """As in `Parsed`."""


class Intake:
    """Reads requests: their model, their prompt's hashes, and what keeps their tenant apart."""

    def __init__(self, fleet: Fleet, tenants: Directory, settings: Settings) -> None:
        self._fleet, self._tenants, self._secret = fleet, tenants, settings.secret_bytes
        self._own_secret = secrets.token_bytes()
        self._most_bytes = settings.limits.body_bytes
        self.chains = Chains(settings.tree.block_size)

    async def parse(self, call: Call, body: bytes) -> Body:
        if len(body) > self._most_bytes:  # A batch's line, as HTTP refuses it unread.
            raise body_too_large(self._most_bytes)
        is_form = CODECS[call.path].takes_form
        parse = partial(parse_form, content_type=call.content_type) if is_form else parse_request
        fields, heavy = await in_thread_if(len(body) > LARGE_BODY, parse, body)
        if overrides := call.batch and call.batch.overrides:
            fields = {n: v for n, v in {**fields, **overrides}.items() if v is not ABSENT}
        return Body(body, fields, heavy)

    def find_model(self, body: Body, tenant: Tenant) -> ServedModel:
        if not isinstance(name := body.fields.get("model"), str | None):
            raise ApiError(400, "`model` must be a string.", param="model")
        catalog, allowed = self._fleet.catalog, tenant.settings.models
        adapter = body.fields.get("lora_path")  # SGLang's other way to name one.
        if adapter and not catalog.allows(allowed, str(adapter)):
            raise UnknownModel(str(adapter), list(catalog.cards(allowed)))
        return catalog.find(name, allowed)

    async def read(
        self,
        call: Call,
        tenant: Tenant,
        body: Body,
        served: ServedModel,
        codec: Codec | None = None,
        early: bool = False,
    ) -> Request:
        """Nothing is sent or charged. `codec` is given for a body that has been translated.

        If `early`, it may leave a long new prompt's `remainder` for later.
        """
        codec, fields, batch = codec or CODECS[call.path], body.fields, call.batch
        asked = await in_thread_if(body.heavy, codec.read, fields)
        salt, changes = self._isolation(tenant, codec, fields)
        changes |= without_steering(fields) | asked.changes
        changes.update(batch.overrides if batch else {})
        changes |= self._renaming(fields, served, tenant)
        pool = served.pool
        output = codec.generates * (asked.max_tokens or USUAL_ANSWERS * pool.context.learned.output)
        # Near the limit, or behind a queue, there is a use for the whole prompt and no hurry.
        early = early and asked.reads_cache and pool.policy.decides_early and not pool.queue
        early = early and not pool.context.prefillers.get(served.name)
        room = served.least_context - output if early else 0
        read = (batch and batch.prompt) or await self._prompt(codec, body, served, salt, room)
        prompt, remainder = (read.opening, read) if isinstance(read, Remainder) else (read, None)
        if asked.previous_response:
            prompt = self.chains.continued(asked, prompt)
        if prompt.exact and asked.reads_cache and fields.get("truncation") != "auto":
            _check_length(prompt.tokens, served)
        ids = self._response_ids(tenant) if codec.stores_responses else None
        home = batch and batch.home
        if ids and asked.previous_response:  # It is stored in the worker that made it.
            targets = self._fleet.scheduler.targets
            changes["previous_response_id"], name = ids.trace(asked.previous_response, targets)
            home = targets[name]
        needs_salt, pinned = self._tenants.needs_salts and codec.computes, asked.previous_response
        length = 0 if pinned else prompt.tokens + output
        job = Job(
            prompt,
            time.monotonic(),
            model=served.name,
            max_tokens=asked.max_tokens,
            computes=codec.computes,
            generates=codec.generates,
            reads_cache=asked.reads_cache,
            streamed=asked.streamed,
            size=len(body.raw),
            tenant=tenant.name,
            priority=BACKGROUND if batch else _priority(call, tenant),
            home=home or None,
            pinned=bool(pinned),
            unfit=unfit_targets(served, codec, call.path, length, needs_salt)
            | outside(served, call.subset),
            prefill_first=bool(batch and batch.on_prefilled and codec.one_token),
            may_pull=(plain := asked.reads_cache and not (pinned or asked.further_tokens)),
            may_split=plain
            and not (remainder or batch)
            and _has_one_prefill(codec, call, fields, served, prompt),
        )
        return Request(
            call,
            codec,
            asked,
            body.raw,
            changes,
            salt,
            needs_salt,
            ids,
            served,
            job,
            None,
            remainder,
        )

    async def translated(self, request: Request) -> Request:
        """The same request, for a worker that lacks its API. Raises for what has no other form."""
        _, fields, heavy = await self.parse(request.call, request.body)
        habits = self._fleet.readers.get(request.served.model).habits
        codec, chat = await in_thread_if(heavy, request.codec.translate, fields, habits)
        asked, body = codec.read(chat), await in_thread_if(heavy, msgspec.json.encode, chat)
        changes = asked.changes | present(model=request.changes.get("model"))
        return replace(request, codec=codec, asked=asked, body=body, changes=changes)

    async def with_tokens(self, request: Request, room: int) -> Request:
        """The same request with its token ids, if they are at hand and its body has `room`."""
        codec, served = request.codec, request.served
        if len(request.body) + HANDOVER_BYTES_PER_TOKEN * request.job.prompt.tokens > room:
            return request
        _, fields, heavy = await self.parse(request.call, request.body)
        arguments = fields, codec.templated, _namespace(fields, served, request.salt)
        if tokens := await in_thread_if(heavy, self._fleet.reader(served).handover, *arguments):
            return replace(request, changes=request.changes | {HANDOVER_FIELD: tokens})
        return request

    async def _prompt(
        self, codec: Codec, body: Body, served: ServedModel, salt: str | None, room: float
    ) -> Prompt | Remainder:
        """It may stop at the end of its match if it seems to have at most `room` tokens."""
        raw, fields, heavy = body
        reader, habits = self._fleet.reader(served), self._fleet.readers.get(served.model).habits
        readable = await in_thread_if(heavy, codec.prompt_fields, fields, habits)
        if readable is None:
            return Prompt(await in_thread_if(heavy, codec.guess_tokens, raw), b"", exact=False)
        namespace = _namespace(fields, served, salt)
        arguments = readable, codec.templated, namespace, _worth_reading(served), heavy
        if room <= 0:
            return await reader.read(*arguments)
        ended = served.pool.match_has_ended
        return await reader.read_enough(
            *arguments, lambda opening: opening.tokens <= room and ended(opening.hashes)
        )

    def _renaming(self, fields: Fields, served: ServedModel, tenant: Tenant) -> Fields:
        """For an alias. Also for no name, if the worker's default may not be the tenant's."""
        given = fields.get("model")
        if given is None:
            return {"model": served.name} if tenant.settings.models else {}
        return {"model": real} if (real := self._fleet.catalog.real_name(given)) != given else {}

    def _isolation(self, tenant: Tenant, codec: Codec, fields: Fields) -> tuple[str | None, Fields]:
        """Where there are tenants: this one's salt, and the fields that it may not set."""
        if not self._tenants.isolating:
            return None, {}
        changes: Fields = {}
        if "priority" in fields:  # It would let a tenant jump the engine's own queue.
            changes["priority"] = ABSENT
        if codec.stores_responses:  # With it, vLLM lets a client pick any id.
            changes["request_id"] = ABSENT
        group = tenant.settings.cache_group or tenant.name
        return tenant_salt(self._secret, group, fields.get("cache_salt")), changes

    def _response_ids(self, tenant: Tenant) -> ResponseIds:
        secret = self._secret or (self._own_secret if self._tenants.isolating else b"")
        return ResponseIds(secret, tenant.name)


def _has_one_prefill(
    codec: Codec, call: Call, fields: Fields, served: ServedModel, prompt: Prompt
) -> bool:
    """Whether it reaches any worker as a chat or a completion of one choice, and tokens alone."""
    if not (served.pool.context.sources and prompt.exact) or fields.get("n") not in (None, 1):
        return False
    translated = codec.translatable and not any(each.serves(call.path) for each in served.workers)
    return bool(codec.one_token) or translated


def _priority(call: Call, tenant: Tenant) -> int:
    if not _is_priority(call.priority):
        raise ApiError(400, "x-prefixgate-priority must be a whole number from -99 to 99.")
    return min(int(call.priority), tenant.settings.max_priority)


def _namespace(fields: Fields, served: ServedModel, salt: str | None) -> tuple[str, ...]:
    weights = served.model.cache_name if served.model else fields.get("model") or ""
    return weights, salt or str(fields.get("cache_salt") or ""), *_other_keys(fields)


def _other_keys(fields: Fields) -> list[str]:
    return [f"{name}={fields[name]!r}" for name in CACHE_KEY_FIELDS if fields.get(name)]


def _worth_reading(served: ServedModel) -> float:
    """Enough tokens to tell most clients by how much their prompt is too long."""
    return 2 * ((served.model and served.model.context_tokens) or math.inf)


def _check_length(tokens: int, served: ServedModel) -> None:
    # Near the limit the worker decides: its count is the one that matters.
    limit = served.model.context_tokens if served.model else None
    if not limit or tokens <= limit + limit // 16:
        return
    if not any(worker.trust.counts.cause for worker in served.workers):
        raise prompt_too_long(tokens, limit, at_least=tokens > _worth_reading(served))
