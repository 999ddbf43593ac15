"""One request through the proxy, as the gateway's own ASGI application sees it.

The application reads the request and writes the response as it does for any client. Only its call
to the worker differs: that is handed back to the proxy, whose response comes through here again.
"""

import asyncio
from collections.abc import Callable, Sequence
from urllib.parse import unquote

from msgspec.structs import replace
from starlette.types import Message, Scope

from router.dispatch.carrier import Incoming, Outgoing
from router.dispatch.failures import Unreachable
from router.fleet.fleet import Fleet
from router.frontends.http import CARRIER, SUBSET
from router.frontends.picker.stream import ProxyStream
from router.protocol.asgi import ChunkWriter, Header
from router.scheduling.job import Job
from router.scheduling.target import Target

NOT_FOR_WORKERS = ("content-length", "content-encoding", "accept-encoding", "x-data-parallel-rank")
KEY_HEADERS = ("authorization", "x-api-key")


class ProxiedResponse:
    """The `Incoming` that the proxy's worker has sent."""

    def __init__(self, stream: ProxyStream, headers: Sequence[Header]) -> None:
        self.headers, by_name = headers, dict(headers)
        self.status = int(by_name[b":status"])
        self.content_type = by_name.get(b"content-type", b"").decode("latin-1").partition(";")[0]
        self.has_body, self.read_some = not stream.ended, stream.read_body

    async def read_all(self) -> bytes:
        chunks = []
        while chunk := await self.read_some():
            chunks.append(chunk)
        return b"".join(chunks)

    def take_shortcut(self, passes: Callable[[bytes], bool], write: ChunkWriter) -> None:
        """Every chunk must go back by gRPC."""

    def close(self) -> None:
        """The proxy ends the worker's request when it ends the client's."""


class Exchange:
    """ASGI's `receive` and `send` over a stream, and the `Carrier` of its one attempt."""

    def __init__(self, stream: ProxyStream, fleet: Fleet, fallbacks: int, hides_keys: bool) -> None:
        self._stream, self._fleet, self._fallbacks = stream, fleet, fallbacks
        self._removed = NOT_FOR_WORKERS + (KEY_HEADERS if hides_keys else ())
        self.client_left = asyncio.Event()
        self._received = self._forwarded = self._responding = False
        self._response: ProxiedResponse | None = None
        self._served_by: Target | None = None
        self._head: Message = {}

    def scope(self, headers: list[Header]) -> Scope:
        pseudo = dict(headers)
        path, _, query = pseudo.get(b":path", b"").partition(b"?")
        return {
            "type": "http",
            "method": pseudo.get(b":method", b"").decode("latin-1"),
            "path": unquote(path.decode("latin-1")),
            "query_string": query,
            "headers": [header for header in headers if not header[0].startswith(b":")],
            CARRIER: self,
            SUBSET: self._stream.subset,
        }

    async def receive(self) -> Message:
        if self._received:
            await self.client_left.wait()
            return {"type": "http.disconnect"}
        chunk = await self._stream.read_body()
        self._received = self._stream.ended
        return {"type": "http.request", "body": chunk, "more_body": not self._received}

    async def respond(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._head = message
            return
        body, last = message.get("body", b""), not message.get("more_body")
        if not self._responding:
            self._responding, status, response = True, self._head["status"], self._response
            headers = [each for each in self._head["headers"] if each[0] != b"content-length"]
            if not (response and response.has_body and response.status == status):
                await self._stream.answer_at_once(status, headers, body)
                return
            await self._stream.write_response_headers(headers, ["content-length"])
        await self._stream.write_body("response_body", body, last)

    async def send(self, outgoing: Outgoing) -> Incoming:
        if self._response:  # It is from a fallback, to which the request has now been charged.
            return self._response
        request, reservation, worker, headers, body = outgoing
        others = self._alike(outgoing)[: self._fallbacks]
        endpoints = [worker.endpoint, *(self._fleet.workers[t.worker].endpoint for t in others)]
        fields = [(name.encode(), value.encode()) for name, value in headers.items()]
        fields.append((b":path", request.path.encode()))
        self._forwarded = True
        await self._stream.send_to(",".join(endpoints), fields, self._removed)
        await self._stream.write_body("request_body", body, last=True)
        head = await self._stream.read_headers("response_headers")
        self._response, served = ProxiedResponse(self._stream, head), self._stream.served
        if served not in (None, worker.endpoint):
            ranks = (t for w in request.served.workers if w.endpoint == served for t in w.targets)
            self._served_by = next((t for t in ranks if t.rank == reservation.target.rank), None)
            if self._served_by:
                raise Unreachable("the proxy in front could not reach it")
        return self._response

    def retry(self, failed: Job, again: Job | None) -> Job | None:
        """The proxy makes one call, with its own retries."""
        served_by, self._served_by = self._served_by, None
        if served_by:
            return replace(failed, home=served_by, placed=True)
        return None if self._forwarded else again

    def _alike(self, outgoing: Outgoing) -> list[Target]:
        """The fallbacks that could take the very same call."""
        request, reservation, worker, _, _ = outgoing
        return [
            target
            for target in request.pool.context.fallbacks(reservation.job, reservation.target)
            if (other := self._fleet.workers[target.worker]).key == worker.key
            and type(other.engine) is type(worker.engine)
            and target.rank == reservation.target.rank
            and other.serves(request.path)
        ]
