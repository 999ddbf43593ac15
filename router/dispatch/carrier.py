"""Who carries an attempt to its worker: the gateway's own connections, or a proxy in front."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol

import aiohttp

from router.dispatch.failures import Dropped, Unreachable
from router.dispatch.request import Request
from router.dispatch.shortcut import Shortcut
from router.fleet.worker import Worker
from router.protocol.asgi import ChunkWriter, Header
from router.scheduling.job import Job
from router.scheduling.plan import Reservation


class Outgoing(NamedTuple):
    """An attempt's call, ready to send."""

    request: Request
    reservation: Reservation
    worker: Worker
    headers: dict[str, str]
    body: bytes


class Incoming(Protocol):
    """A worker's response, from its head on. Reading raises `aiohttp.ClientError` if it breaks."""

    status: int
    content_type: str
    headers: Sequence[Header]

    def read_some(self) -> Awaitable[bytes]:
        """Nothing once it has ended."""

    async def read_all(self) -> bytes: ...

    def take_shortcut(self, passes: Callable[[bytes], bool], write: ChunkWriter) -> None:
        """From now on it may give `write` the reads that `passes` lets by."""

    def close(self) -> None:
        """Cancels the request at the worker, unless it has ended."""


class Carrier(Protocol):
    """Sends a request's answering attempts."""

    async def send(self, outgoing: Outgoing) -> Incoming:
        """Raises `WorkerFailed`."""

    def retry(self, failed: Job, again: Job | None) -> Job | None:
        """Called after a failure, with the job that the gateway would try next."""


class Connections:
    """The `Carrier` of a gateway that is its own proxy."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def send(self, outgoing: Outgoing) -> Incoming:
        request, _, worker, headers, body = outgoing
        try:
            url = worker.url(request.path)
            sent = self._session.post(url, data=body, headers=headers, allow_redirects=False)
            return _OverHttp(await sent)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Unreachable("it cannot be reached") from error
        except aiohttp.ClientError as error:
            raise Dropped("it closed the connection") from error

    def retry(self, failed: Job, again: Job | None) -> Job | None:
        return again


class _OverHttp:
    __slots__ = ("_response", "close", "content_type", "headers", "read_all", "read_some", "status")

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response, self.status, self.content_type = (
            response,
            response.status,
            response.content_type,
        )
        self.headers: Sequence[Header] = response.raw_headers
        self.read_some: Callable[[], Awaitable[bytes]] = response.content.readany
        self.read_all, self.close = response.read, response.close

    def take_shortcut(self, passes: Callable[[bytes], bool], write: ChunkWriter) -> None:
        connection = self._response.connection
        if connection and connection.transport:
            self.read_some = Shortcut(self._response, connection.transport, passes, write).read
