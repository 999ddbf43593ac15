"""One request's ext_proc stream, in terms of headers and bodies."""

from collections.abc import Iterable
from typing import Any

import grpc

from router.frontends.picker.messages import FULL_DUPLEX_STREAMED, OVERWRITE, ProcessingResponse
from router.protocol.asgi import Header
from router.protocol.errors import ClientLeft

LOAD_BALANCER, SUBSET_HINT = "envoy.lb", "envoy.lb.subset_hint"
DESTINATION = "x-gateway-destination-endpoint"
CHUNK_BYTES = 62_000
"""Of a body in one message, as the reference picker sends them."""


class ProxyStream:
    """Envoy's side of one request. Reading and writing raise `ClientLeft` once it has hung up."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._metadata: dict[str, Any] = {}
        self.ended = False
        """Whether the body that is being read has ended."""
        self.is_duplex = True

    async def read_headers(self, phase: str) -> list[Header]:
        """`phase` is `request_headers` or `response_headers`."""
        while not (message := await self._read()).HasField(phase):
            pass  # The request's trailers, which are dropped.
        if message.HasField("protocol_config"):
            modes = message.protocol_config
            self.is_duplex = {modes.request_body_mode, modes.response_body_mode} == {
                FULL_DUPLEX_STREAMED
            }
        self._metadata = {each.key: each.value for each in message.metadata_context.filter_metadata}
        head = getattr(message, phase)
        self.ended = head.end_of_stream
        return [(h.key.encode(), h.raw_value or h.value.encode()) for h in head.headers.headers]

    async def read_body(self) -> bytes:
        """The next chunk, or nothing once the body has ended."""
        while not self.ended:
            message = await self._read()
            phase = "response_body" if message.HasField("response_body") else "request_body"
            chunk = getattr(message, phase)
            self.ended = chunk.end_of_stream or not message.HasField(phase)  # Trailers end it too.
            if data := chunk.body:
                return bytes(data)
        return b""

    @property
    def subset(self) -> frozenset[str] | None:
        """After the request's headers: the endpoints that the proxy allows, if it says."""
        if (hint := self._hint(SUBSET_HINT, f"{DESTINATION}-subset")) is None:
            return None
        entries = hint.split(",") if isinstance(hint, str) else hint
        return frozenset(str(each).strip() for each in entries)

    @property
    def served(self) -> str | None:
        """After the response's headers: the endpoint that answered, if the proxy says."""
        served = self._hint(LOAD_BALANCER, f"{DESTINATION}-served")
        return served if isinstance(served, str) else None

    async def send_to(self, endpoints: str, headers: list[Header], removed: Iterable[str]) -> None:
        message = ProcessingResponse()
        headers = [*headers, (DESTINATION.encode(), endpoints.encode())]
        _mutate(message.request_headers.response.header_mutation, headers, removed)
        message.dynamic_metadata.update({LOAD_BALANCER: {DESTINATION: endpoints}})
        await self._write(message)

    async def write_response_headers(self, headers: list[Header], removed: Iterable[str]) -> None:
        message = ProcessingResponse()
        _mutate(message.response_headers.response.header_mutation, headers, removed)
        await self._write(message)

    async def write_body(self, phase: str, data: bytes, last: bool) -> None:
        """`phase` is `request_body` or `response_body`."""
        for start in range(0, len(data) or last, CHUNK_BYTES):
            message, end = ProcessingResponse(), start + CHUNK_BYTES
            chunk = getattr(message, phase).response.body_mutation.streamed_response
            chunk.body, chunk.end_of_stream = data[start:end], last and end >= len(data)
            await self._write(message)

    async def answer_at_once(self, status: int, headers: list[Header], body: bytes) -> None:
        """In place of any worker's response."""
        message = ProcessingResponse()
        message.immediate_response.status.code, message.immediate_response.body = status, body
        _mutate(message.immediate_response.headers, headers, ())
        await self._write(message)

    def _hint(self, namespace: str, key: str) -> Any:
        return dict(self._metadata.get(namespace, {}).items()).get(key)

    async def _read(self) -> Any:
        try:
            message = await self._context.read()
        except grpc.aio.BaseError as error:
            raise ClientLeft from error
        if message is grpc.aio.EOF:
            raise ClientLeft
        return message

    async def _write(self, message: object) -> None:
        try:
            await self._context.write(message)
        except grpc.aio.BaseError as error:
            raise ClientLeft from error


def _mutate(mutation: Any, headers: list[Header], removed: Iterable[str]) -> None:
    mutation.remove_headers.extend(removed)
    for name, value in headers:
        option = mutation.set_headers.add(append_action=OVERWRITE)
        option.header.key, option.header.raw_value = name.decode().lower(), value
