"""What a frontend gives the request path in place of a socket."""

from collections.abc import Awaitable
from typing import NamedTuple, Protocol

from router.protocol.asgi import ChunkWriter
from router.scheduling.plan import Reservation


class Reply(NamedTuple):
    """A whole answer, or a worker's own error."""

    status: int
    body: bytes
    headers: list[tuple[bytes, bytes]]


class Client(Protocol):
    """Where an answer goes: one `reply`, or `begin_stream` and then `write`s. It outlives attempts.

    After the last of these, the request path awaits nothing more.
    """

    def routed(self, reservation: Reservation, queued: float) -> None:
        """Called before each attempt, with where it goes and its seconds in the queue so far."""

    def expect_stream(self) -> None:
        """Called as soon as the request is known to ask for one."""

    async def reply(self, reply: Reply) -> None: ...

    async def begin_stream(self) -> ChunkWriter | None:
        """Called at each attempt's first output. It may offer a quicker way than `write`."""

    def write(self, events: bytes, last: bool) -> Awaitable[None]: ...
