"""One attempt: sends a request to a worker and passes its answer to the client."""

import asyncio
import socket
from dataclasses import dataclass

import aiohttp
import msgspec

from router.fleet.worker import Route, Worker
from router.protocol.apis.base import AgentApi
from router.protocol.asgi import EVENT_STREAM, ClientLeft, Header, respond
from router.protocol.errors import ApiError
from router.protocol.request import Fields, with_fields
from router.protocol.sse import event_data, split_events
from router.protocol.usage import BYTES_PER_TOKEN
from router.proxy.agent_stream import AgentStream
from router.proxy.answers import edit_whole
from router.proxy.exchange import BUSY, Exchange
from router.proxy.stream import CompletionStream
from router.scheduling.scheduler import Scheduler
from router.settings import Timeouts
from router.tenants.isolation import conceal

LONGEST_EVENT = 64 * 2**20
SILENT_HOST = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}
"""A machine that dies closes no connection. With these, the kernel notices within 30 s."""
Stream = CompletionStream | AgentStream


@dataclass(slots=True)
class Reply:
    status: int
    body: bytes
    headers: list[Header]


class WorkerFailed(Exception):
    """An attempt failed at the worker. `reply` is the worker's own error, if it gave one."""

    def __init__(self, cause: str, status: int = 502, reply: Reply | None = None) -> None:
        super().__init__(cause)
        self.status = status
        self.reply = reply

    def as_error(self) -> ApiError:
        return ApiError(self.status, f"The worker failed: {self}.", code="worker_failed")


class Unreachable(WorkerFailed):
    pass


class Dropped(WorkerFailed):
    """The connection closed before any answer: perhaps it was just idle for too long."""


class LacksApi(WorkerFailed):
    """The worker is well, but does not serve the request's path."""

    def as_error(self) -> ApiError:
        message = f"The workers of this model do not serve {self}."
        return ApiError(404, message, code="api_not_supported")


class _Answer(msgspec.Struct):
    usage: Fields | None = None
    choices: msgspec.Raw = msgspec.Raw()


_decode_answer = msgspec.json.Decoder(_Answer).decode


def open_session(timeouts: Timeouts) -> aiohttp.ClientSession:
    # Engines close idle connections after five seconds, so ours must go sooner.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            limit=0, keepalive_timeout=4, socket_factory=_watched_socket
        ),
        timeout=aiohttp.ClientTimeout(sock_connect=timeouts.connect),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
    )


def _watched_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in SILENT_HOST.items():
        if hasattr(socket, name):  # Only Linux has them all.
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection


class Relay:
    def __init__(
        self, session: aiohttp.ClientSession, scheduler: Scheduler, timeouts: Timeouts
    ) -> None:
        self._session = session
        self._scheduler = scheduler
        self._timeouts = timeouts

    async def attempt(self, exchange: Exchange, route: Route) -> None:
        """Raises `WorkerFailed`; `exchange.responding` then says whether a retry is possible."""
        worker = route.worker
        headers = {
            "Content-Type": "application/json",
            "X-Request-Id": exchange.request_id,
            **exchange.trace_headers,
            **route.headers,
        }
        response = None
        try:
            async with asyncio.timeout(self._timeouts.first_byte) as patience:
                response = await self._session.post(
                    worker.url(exchange.path),
                    data=exchange.body_for(worker.engine),
                    headers=headers,
                    allow_redirects=False,
                )
                if response.status == 200 and response.content_type == "text/event-stream":
                    return await self._stream(exchange, response, patience)
                reply = Reply(response.status, await response.read(), _passed_on(response))
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Unreachable("it cannot be reached") from error
        except TimeoutError as error:
            if exchange.writing:
                raise ClientLeft from None  # It stopped reading: the worker is blameless.
            raise WorkerFailed("it went silent", 504) from error
        except aiohttp.ClientError as error:
            raise (WorkerFailed if response else Dropped)("it closed the connection") from error
        finally:
            if response is not None:
                response.close()  # Drops an unfinished connection, which cancels the request.
        if not exchange.api.native:
            _check_served(worker, exchange, reply)
        return await self._whole(exchange, reply)

    async def _whole(self, exchange: Exchange, reply: Reply) -> None:
        if reply.status >= 500 or reply.status in BUSY:
            raise WorkerFailed(f"it answered {reply.status}", reply.status, reply)
        if reply.status == 200:
            edit = _edit_completion if exchange.api.native else edit_whole
            try:
                reply.body = edit(exchange, reply.body)
            except (ValueError, RecursionError) as error:
                raise WorkerFailed("its answer was not a JSON object") from error
        else:
            exchange.fail(reply.status)
        await send_reply(exchange, reply)

    async def _stream(
        self, exchange: Exchange, response: aiohttp.ClientResponse, patience: asyncio.Timeout
    ) -> None:
        stream = _open_stream(exchange)
        read, send, clock = response.content.readany, exchange.send, asyncio.get_running_loop().time
        idle, renew_at = self._timeouts.idle, 0.0
        while not stream.closed and (data := await read()):
            events = stream.feed(data)
            if not events and stream.framer.buffered > LONGEST_EVENT:
                raise WorkerFailed("it sent an endless event")
            exchange.streamed_events = stream.events
            if exchange.conceal_beyond is not None:
                events = _concealed_events(exchange, events)
            if not exchange.responding:
                # Until there is output nothing is sent, so another worker can still take over.
                if not stream.events and not stream.closed:
                    continue
                await self._begin(exchange, stream)
            if (now := clock()) > renew_at:  # A new timer for every chunk would be costly.
                renew_at = now + idle / 8
                patience.reschedule(renew_at + idle)
            if stream.closed:
                # Reading to the end lets the connection be used again.
                await _drain(response)
                break
            if events:
                exchange.writing = True
                await send({"type": "http.response.body", "body": events, "more_body": True})
                exchange.writing = False
        else:
            if not stream.complete:
                raise WorkerFailed("its stream ended early")
            events = _concealed_events(exchange, stream.close())
        if stream.failed:
            exchange.fail(502, "worker_failed")
        exchange.writing = True
        await send({"type": "http.response.body", "body": events})

    async def _begin(self, exchange: Exchange, stream: Stream) -> None:
        assert exchange.job is not None
        if not stream.failed:
            self._scheduler.first_token(exchange.job)
        exchange.responding = True
        headers = EVENT_STREAM + exchange.headers()
        await exchange.send({"type": "http.response.start", "status": 200, "headers": headers})


def _check_served(worker: Worker, exchange: Exchange, reply: Reply) -> None:
    # A worker that has the route answers 404 too, for a model or a response that it lacks.
    no_route = reply.status == 404 and not (
        b"model" in reply.body.lower() or "previous_response_id" in exchange.changes
    )
    if no_route or reply.status in (405, 501):
        if worker.engine:
            worker.engine.missing_paths.add(exchange.path)
        raise LacksApi(exchange.path)


def _open_stream(exchange: Exchange) -> Stream:
    if not (api := exchange.api).native and isinstance(api, AgentApi):
        return AgentStream(exchange, api)
    return CompletionStream(exchange.annotate, exchange.wants_usage, exchange.choices)


def _edit_completion(exchange: Exchange, body: bytes) -> bytes:
    answer = _decode_answer(body)
    usage = exchange.annotate(answer.usage, len(answer.choices) // BYTES_PER_TOKEN)
    return _concealed(exchange, with_fields(body, {"usage": usage}))


async def send_reply(exchange: Exchange, reply: Reply) -> None:
    if reply.status != 200:
        reply.body = exchange.api.worker_error(reply.status, reply.body)
    exchange.responding = True
    await respond(exchange.send, reply.status, reply.body, reply.headers + exchange.headers())


async def end_in_error(exchange: Exchange, error: ApiError) -> None:
    """End a stream with the event that makes the API's clients raise."""
    await exchange.send({"type": "http.response.body", "body": exchange.api.error_event(error)})


def _concealed(exchange: Exchange, answer: bytes) -> bytes:
    if exchange.conceal_beyond is None or answer == b"[DONE]":
        return answer
    try:
        fields = msgspec.json.decode(answer, type=Fields)
    except (ValueError, RecursionError) as error:
        raise WorkerFailed("its answer was not JSON") from error
    conceal(fields, exchange.conceal_beyond)
    return msgspec.json.encode(fields)


def _concealed_events(exchange: Exchange, events: bytes) -> bytes:
    if exchange.conceal_beyond is None or not exchange.api.native:  # Others conceal as they edit.
        return events
    payloads = filter(None, map(event_data, split_events(events)))
    return b"".join(b"data: %b\n\n" % _concealed(exchange, data) for data in payloads)


async def _drain(response: aiohttp.ClientResponse) -> None:
    if not response.content.is_eof():
        try:
            async with asyncio.timeout(0.05):
                await response.content.read()
        except (TimeoutError, aiohttp.ClientError):
            pass  # The answer is whole; only the connection is lost.


def _passed_on(response: aiohttp.ClientResponse) -> list[Header]:
    wanted = (b"content-type", b"retry-after")
    return [(name.lower(), value) for name, value in response.raw_headers if name.lower() in wanted]
