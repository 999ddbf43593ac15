"""Takes a batch's requests down the one request path, and turns the answers into results."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from starlette.types import Message

from router.batch.lines import Line, read_body
from router.batch.plan import Item
from router.protocol.errors import ApiError
from router.protocol.request import ABSENT, Fields, parse_body, with_fields
from router.proxy.exchange import Exchange, Offline
from router.proxy.pipeline import Pipeline
from router.scheduling.job import Job
from router.scheduling.ledger import Target
from router.tenants.tenant import Tenant
from router.tokenizer.prompt import Prompt

Result = dict[str, Any]
OnResult = Callable[[Line, Result], Awaitable[None]]

BUSY_TRIES = 8
"""For a worker's own 429 or 503. The gateway's are waited out, however long that takes."""
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 10.0
LIMIT_POLL = 0.05
UNSTREAMED = {"stream": ABSENT, "stream_options": ABSENT}
PREFILLABLE = ("/v1/chat/completions", "/v1/completions")
ONE_TOKEN = {"max_tokens": 1} | dict.fromkeys(
    ("max_completion_tokens", "min_tokens", "n", "best_of"), ABSENT
)


@dataclass
class Totals:
    completed: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """The prompt tokens that were never computed: a prefix's one prefill is not among them."""
    output_tokens: int = 0


@dataclass
class _Answer:
    """Stands where a client's connection would."""

    request_id: str = field(default_factory=lambda: secrets.token_hex(12))
    status: int = 0
    body: bytes = b""
    prompt: int = 0
    cached: int = 0
    output: int = 0

    async def send(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        self.body += message.get("body", b"")

    def take_counts(self, exchange: Exchange) -> None:
        if (counts := exchange.counts) and exchange.placement:
            self.prompt, self.output = counts.prompt, counts.output
            # Where a worker cannot keep tenants apart, its count could tell of another's prompts.
            known = counts.cached is not None and exchange.conceal_beyond is None
            cached = counts.cached if known else exchange.placement.predicted
            self.cached = min(cached or 0, counts.prompt)


class Sender:
    def __init__(
        self, pipeline: Pipeline, file: BinaryIO, tenant: Tenant, on_result: OnResult
    ) -> None:
        self.totals = Totals()
        self._pipeline, self._file = pipeline, file
        self._tenant, self._on_result = tenant, on_result
        self._prefilled: dict[Line, int] = {}
        self._turn = asyncio.Lock()
        self._open = 0

    async def preview(self, line: Line) -> Job | None:
        """How a request would be scheduled, or None if it would be refused."""
        body = read_body(self._file, line)
        try:
            return await self._pipeline.preview(self._exchange(line, body, _Answer(), Offline()))
        except ApiError:
            return None

    async def prefill(self, item: Item, home: Target) -> bool:
        """Ask for one token, so that those who share the prompt need not wait for a whole answer.

        False if the answer has to be waited for after all.
        """
        if item.line.url not in PREFILLABLE or item.output <= 1:
            return False
        body = with_fields(read_body(self._file, item.line), UNSTREAMED | ONE_TOKEN)
        answer = await self._ask(item.line, body, Offline(item.prompt, home))
        if answer.status == 200:
            self._prefilled[item.line] = answer.cached
        return answer.status == 200

    async def send(
        self, line: Line, prompt: Prompt | None = None, home: Target | None = None
    ) -> None:
        body = with_fields(read_body(self._file, line), UNSTREAMED)
        answer = await self._ask(line, body, Offline(prompt, home))
        self._count(line, answer)
        await self._on_result(line, _result(line, answer))

    def _count(self, line: Line, answer: _Answer) -> None:
        totals = self.totals
        totals.completed += answer.status == 200
        totals.failed += answer.status != 200
        totals.prompt_tokens += answer.prompt
        totals.cached_tokens += min(answer.cached, self._prefilled.pop(line, answer.cached))
        totals.output_tokens += answer.output

    async def _ask(self, line: Line, body: bytes, offline: Offline) -> _Answer:
        tries, pause = 1, FIRST_PAUSE
        while True:
            answer = _Answer()
            offline = offline._replace(last_try=tries == BUSY_TRIES)
            await self._serve(exchange := self._exchange(line, body, answer, offline))
            if not exchange.will_be_repeated:
                answer.take_counts(exchange)
                return answer
            tries += exchange.placement is not None
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def _exchange(self, line: Line, body: bytes, answer: _Answer, offline: Offline) -> Exchange:
        exchange = Exchange(line.url, answer.request_id, answer.send, time.monotonic())
        exchange.caller, exchange.tenant = self._tenant.name, self._tenant
        exchange.body, exchange.offline = body, offline
        return exchange

    async def _serve(self, exchange: Exchange) -> None:
        async with self._turn:
            while not self._admit():
                await asyncio.sleep(LIMIT_POLL)
        self._open += 1
        try:
            await self._pipeline.serve_admitted(exchange)
        finally:
            self._open -= 1

    def _admit(self) -> bool:
        """Half of a tenant's places are left for its interactive requests."""
        most = self._tenant.settings.max_concurrency
        if most and self._open >= max(most // 2, 1):
            return False
        try:
            self._tenant.admit(time.monotonic())
        except ApiError:
            return False
        return True


def _result(line: Line, answer: _Answer) -> Result:
    response = {"status_code": answer.status, "request_id": answer.request_id}
    return {
        "id": f"batch_req_{answer.request_id}",
        "custom_id": line.custom_id,
        "response": response | {"body": _fields(answer)},
        "error": None,
    }


def _fields(answer: _Answer) -> Fields:
    try:
        return parse_body(answer.body)
    except ApiError:  # Such as a proxy's error page.
        return ApiError(answer.status, answer.body[:1000].decode(errors="replace")).payload()
