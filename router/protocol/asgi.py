"""The few ASGI steps that the inference endpoints need, without a framework's cost."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from starlette.types import Receive, Scope, Send

from router.protocol.bounds import LARGE_BODY, in_thread_if
from router.protocol.errors import ApiError, ClientLeft, body_too_large

Header = tuple[bytes, bytes]
JSON: Header = (b"content-type", b"application/json")
EVENT_STREAM: list[Header] = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

ChunkWriter = Callable[[bytes], bool]
"""Writes a chunk of a stream that has begun, with its framing. Does the client keep up?"""
CHUNK_WRITER = "prefixgate.chunk_writer"
"""The key under which a server may offer one in a request's scope."""


async def read_body(scope: Scope, receive: Receive, limit: int) -> bytes:
    """The request's body, refused as soon as it is known to pass `limit` bytes."""
    declared = next((int(v) for name, v in scope["headers"] if name == b"content-length"), 0)
    parts, size = [], 0
    while max(declared, size) <= limit:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientLeft
        parts.append(message.get("body", b""))
        size += len(parts[-1])
        if size <= limit and not message.get("more_body"):
            return await in_thread_if(size > 8 * LARGE_BODY, b"".join, parts)
    raise body_too_large(limit)


async def respond(send: Send, status: int, body: bytes, headers: Sequence[Header]) -> None:
    length = (b"content-length", b"%d" % len(body))
    await send({"type": "http.response.start", "status": status, "headers": [*headers, length]})
    await send({"type": "http.response.body", "body": body})


def error_headers(error: ApiError) -> list[Header]:
    return [JSON, (b"retry-after", b"%d" % error.retry_after)] if error.retry_after else [JSON]


async def respond_error(send: Send, error: ApiError) -> None:
    await respond(send, error.status, error.body(), error_headers(error))


async def while_connected(receive: Receive, work: Awaitable[None]) -> None:
    """Await `work`, but cancel it and raise `ClientLeft` if the client goes first.

    The server also reports a disconnect once the response is complete, so `work` should await
    nothing after its last send.
    """
    try:
        async with asyncio.timeout(None) as timeout:

            async def watch() -> None:
                await receive()
                timeout.reschedule(0)

            watcher = asyncio.create_task(watch())
            try:
                await work
            finally:
                watcher.cancel()
    except TimeoutError:
        if timeout.expired():
            raise ClientLeft from None
        raise
