"""The inference routes, as plain ASGI: a framework would cost more than all the rest."""

import asyncio
import math
import re
import secrets
import time
from collections.abc import Awaitable

from starlette.types import Receive, Scope, Send

from router.apis import CODECS
from router.dispatch.client import Reply
from router.dispatch.dispatch import Dispatch
from router.dispatch.failures import WorkersError, error_reply
from router.dispatch.request import Call
from router.frontends.compression import decompress
from router.gateway import Gateway
from router.protocol.asgi import (
    CHUNK_WRITER,
    EVENT_STREAM,
    ChunkWriter,
    Header,
    read_body,
    respond,
    while_connected,
)
from router.protocol.errors import ApiError, ClientLeft
from router.protocol.keys import presented_key
from router.protocol.sse import KEEP_ALIVE
from router.scheduling.plan import Reservation
from router.tenants.tenant import Tenant

CARRIER, SUBSET = "prefixgate.carrier", "prefixgate.subset"
"""The keys under which the picker gives a scope its `Carrier`, and `Call.subset`."""
HANG_UP = (b"connection", b"close")
KEEP_ALIVE_CHECK = 7.0
"""A stream that is silent from one check to the next gets a keep-alive: within 15 s, at worst."""

_is_plain_id = re.compile(rb"[\w.:-]{1,128}").fullmatch
_is_printable = re.compile(rb"[ -~]*").fullmatch


async def serve_http(gateway: Gateway, scope: Scope, receive: Receive, send: Send) -> None:
    """Answer a POST to one of the paths in `CODECS`."""
    call = gateway.accounts.open(_call(scope, gateway.passed_headers))
    carrier = scope.get(CARRIER)
    client = _HttpClient(call, send, scope.get(CHUNK_WRITER), keeps_alive=carrier is None)
    dispatch = Dispatch(gateway.dispatcher, call, carrier)
    refusal = None
    try:
        with dispatch:
            client.tenant = gateway.tenants.authenticate(presented_key(scope))
            dispatch.admit(client.tenant)
            body = await _receive(gateway, scope, receive)
            await while_connected(receive, dispatch.serve(body, client))
    except ApiError as error:
        refusal = error.with_traceback(None)
    except ClientLeft:
        pass
    finally:
        client.stop_keep_alives()
        gateway.accounts.close(dispatch.outcome)
    if refusal:  # The tenant's slot is free by now, however slowly the client reads this.
        await client.fail(refusal)


def _call(scope: Scope, passed: frozenset[bytes]) -> Call:
    request_id, trace_headers, priority, headers = "", {}, b"0", {}
    content_type = ""
    for name, value in scope["headers"]:
        if name == b"x-request-id" and _is_plain_id(value):
            request_id = value.decode()
        elif name == b"traceparent" and _is_plain_id(value):
            trace_headers["traceparent"] = value.decode()
        elif name == b"x-prefixgate-priority":
            priority = value
        elif name == b"content-type":
            content_type = value.decode("latin-1")
        elif name in passed and _is_printable(value):
            headers[name.decode()] = value.decode()
    request_id = request_id or secrets.token_hex(12)
    return Call(
        scope["path"],
        request_id,
        time.monotonic(),
        trace_headers,
        priority,
        None,
        headers,
        content_type,
        scope.get(SUBSET),
    )


async def _receive(gateway: Gateway, scope: Scope, receive: Receive) -> bytes:
    seconds, limit = gateway.settings.timeouts.body, gateway.settings.limits.body_bytes
    try:
        async with asyncio.timeout(seconds):
            body = await read_body(scope, receive, limit)
    except TimeoutError:
        message = f"The request body did not arrive within {seconds:g} s."
        raise ApiError(408, message, code="request_timeout") from None
    encoding = dict(scope["headers"]).get(b"content-encoding", b"").decode("latin-1").lower()
    if encoding in ("", "identity"):
        return body
    return await asyncio.to_thread(decompress, body, encoding, limit)


class _HttpClient:
    """The `Client` that writes to an ASGI connection."""

    def __init__(
        self, call: Call, send: Send, chunks: ChunkWriter | None, keeps_alive: bool
    ) -> None:
        self._keeps_alive = keeps_alive
        self._call, self._send, self._chunks = call, send, chunks
        self.tenant: Tenant | None = None
        self._route: list[Header] = []
        self._streaming = False
        self._wrote, self._latest = True, b""
        self._timer: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def expect_stream(self) -> None:
        if self._keeps_alive:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(KEEP_ALIVE_CHECK, self._check_silence)

    def stop_keep_alives(self) -> None:
        if self._timer:
            self._timer.cancel()

    def routed(self, reservation: Reservation, queued: float) -> None:
        hits = f"best={reservation.best}; chosen={reservation.predicted}"
        route = f"{reservation.reason}; {hits}; held={queued:.3f}"
        if pull := reservation.pull:
            route += f"; pulled={pull.tokens}; from={pull.source.name}"
        self._route = [
            (b"x-prefixgate-worker", reservation.target.name.encode()),
            (b"x-prefixgate-route", route.encode()),
        ]

    async def reply(self, reply: Reply) -> None:
        self.stop_keep_alives()
        if not self._streaming:
            await respond(self._send, reply.status, reply.body, self._with_ours(reply.headers))
        elif reply.status == 200:
            raise ApiError(502, "The worker did not stream its answer.", code="worker_failed")
        else:
            await self.fail(WorkersError(reply))

    async def begin_stream(self) -> ChunkWriter | None:
        if not self._streaming:
            self._streaming, headers = True, self._with_ours(EVENT_STREAM)
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        return self._write_chunk if self._chunks else None

    def write(self, events: bytes, last: bool) -> Awaitable[None]:
        self._wrote, self._latest = True, events
        if last:
            self.stop_keep_alives()
        return self._send({"type": "http.response.body", "body": events, "more_body": not last})

    async def fail(self, error: ApiError) -> None:
        codec = CODECS[self._call.path]
        if self._streaming:
            await self.write(codec.error_event(error, self._latest), last=True)
            return
        reply = error_reply(error, codec)
        if error.status == 408:
            reply.headers.append(HANG_UP)
        await self.reply(reply)

    def _write_chunk(self, chunk: bytes) -> bool:
        self._wrote = True
        return self._chunks is not None and self._chunks(chunk)

    def _check_silence(self) -> None:
        if self._wrote:
            self._wrote = False
            self.expect_stream()
        else:
            self._timer = asyncio.create_task(self._keep_alive())

    async def _keep_alive(self) -> None:
        """Proxies hang up on silence. It commits to a 200, so errors are events from here on."""
        await self.begin_stream()
        await self._send({"type": "http.response.body", "body": KEEP_ALIVE, "more_body": True})
        self._wrote = True
        self.expect_stream()

    def _with_ours(self, headers: list[Header]) -> list[Header]:
        headers = [*headers, (b"x-request-id", self._call.id.encode()), *self._route]
        return headers + _rate_limits(self.tenant) if self.tenant else headers


def _rate_limits(tenant: Tenant) -> list[Header]:
    """In OpenAI's form."""
    return [
        (f"x-ratelimit-{figure}-{name}".encode(), str(value).encode())
        for name, (most, remaining, seconds) in tenant.allowances(time.monotonic()).items()
        for figure, value in (
            ("limit", most),
            ("remaining", remaining),
            ("reset", f"{math.ceil(seconds)}s"),
        )
    ]
