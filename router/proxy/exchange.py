"""One request's state, from its arrival to its record."""

import asyncio
import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from starlette.types import Send

from router.fleet.engines.base import Engine
from router.fleet.worker import Route
from router.protocol.apis import APIS
from router.protocol.apis.base import Api
from router.protocol.asgi import Header
from router.protocol.request import Fields, with_fields
from router.protocol.usage import add_cached, estimated_usage, reported_cached, whole_number
from router.scheduling.job import Counts, Job, Placement
from router.scheduling.ledger import Target
from router.tenants.response_ids import ResponseIds
from router.tenants.tenant import Tenant
from router.tokenizer.prompt import Prompt

BUSY = (429, 503)


class Offline(NamedTuple):
    """What a batch has settled about one of its requests."""

    prompt: Prompt | None = None
    home: Target | None = None
    last_try: bool = False
    """Whether a busy worker's refusal is final."""


@dataclass(slots=True)
class Exchange:
    path: str
    request_id: str
    send: Send
    arrived: float
    trace_headers: dict[str, str] = field(default_factory=dict)
    priority: bytes = b"0"
    caller: str | None = None
    """The name of the tenant whose key it bears, or whose batch it is in."""
    tenant: Tenant | None = None
    """Set once that tenant's limits have admitted it."""
    body: bytes = b""
    changes: Fields = field(default_factory=dict)
    """To the body, on its way to the worker."""
    salt: str | None = None
    """Set where tenants are kept apart."""
    conceal_beyond: int | None = None
    """Set where the worker cannot: the hit that the tenant's own traffic explains."""
    response_ids: ResponseIds | None = None
    """Set where the answer has an id that a later request may continue from."""
    model: str = ""
    """The served model's name: never a client's own text."""
    wants_usage: bool = False
    choices: int = 1
    job: Job | None = None
    attempts: int = 0
    held: float = 0.0
    """Seconds in the queue, over all attempts."""
    placement: Placement | None = None
    route: Route | None = None
    """These two are the latest attempt's."""
    decided: asyncio.Event | None = None
    counts: Counts | None = None
    told_first_token: float | None = None
    """When an unstreamed answer began, where the worker's own times tell."""
    told_prefill: float = math.inf
    streamed_events: int = 0
    responding: bool = False
    """Bytes have gone to the client, so there can be no retry."""
    writing: bool = False
    """A wait now is for the client to read, not for the worker."""
    outcome: str = "ok"
    status: int = 200
    error: str | None = None
    offline: Offline | None = None

    @property
    def api(self) -> Api:
        return APIS[self.path]

    @property
    def will_be_repeated(self) -> bool:
        """A batch waits and asks again when the fleet is busy."""
        if self.offline is None or self.status not in BUSY:
            return False
        return not (self.placement and self.offline.last_try)

    def wake(self, job: Job) -> None:
        if self.decided:
            self.decided.set()

    def begin(self, job: Job, placement: Placement, route: Route) -> None:
        assert self.tenant is not None
        if self.placement is None:
            self.tenant.spend(job.prompt.tokens, placement.started)
        self.tenant.spending.work += placement.work
        self.placement, self.route = placement, route
        self.attempts += 1

    def fail(self, status: int, code: str | None = None) -> None:
        self.status, self.error = status, code or f"http_{status}"
        self.outcome = "error" if status >= 500 else "rejected"

    def release(self) -> None:
        """Close the tenant's account of this request, and let go of what refers back to it."""
        if self.tenant:
            output = self.counts.output if self.counts else self.streamed_events
            self.tenant.spend(output, time.monotonic())
            self.tenant.leave()
        if self.job:
            self.job.on_decided = _nothing

    def body_for(self, engine: Engine | None) -> bytes:
        assert self.placement is not None
        changes = self.changes
        if not self.salt:
            self.conceal_beyond = None
        elif engine is None or not engine.salts:
            self.conceal_beyond = self.placement.predicted
        elif self.api.salted_by is None or engine.name in self.api.salted_by:
            changes, self.conceal_beyond = changes | {"cache_salt": self.salt}, None
        else:
            # The tenant's salted chats raise the prediction, but explain no unsalted hit.
            self.conceal_beyond = 0
        return with_fields(self.body, changes) if changes else self.body

    def headers(self) -> list[Header]:
        headers = [(b"x-request-id", self.request_id.encode())]
        if self.job and (placement := self.placement):
            held = placement.started - self.job.arrived
            route = f"{placement.reason}; best={placement.best}; chosen={placement.predicted}"
            headers.append((b"x-prefixgate-worker", placement.target.name.encode()))
            headers.append((b"x-prefixgate-route", f"{route}; held={held:.3f}".encode()))
        return headers

    def annotate(self, usage: Fields | None, output_estimate: int) -> Fields:
        """Take the worker's counts from its `usage`, and add the gateway's fields."""
        assert self.job is not None and self.placement is not None
        prompt, placement = self.job.prompt, self.placement
        usage = usage or estimated_usage(prompt.tokens, output_estimate)
        self.counts = Counts(
            whole_number(usage.get("prompt_tokens")) or 0,
            reported_cached(usage),
            whole_number(usage.get("completion_tokens")) or 0,
        )
        add_cached(usage, placement.predicted / max(prompt.tokens, 1))
        if isinstance(waited := usage.get("queue_time"), int | float):
            usage["queue_time"] = round(waited + placement.started - self.job.arrived, 6)
            if isinstance(prefill := usage.get("prefill_time"), int | float):
                told = placement.started + max(waited + prefill, 0)
                self.told_first_token, self.told_prefill = min(told, time.monotonic()), prefill
        if placement.first_token is not None:
            usage.setdefault("decoding_time", round(time.monotonic() - placement.first_token, 6))
        return usage


def _nothing(job: Job) -> None:
    pass
