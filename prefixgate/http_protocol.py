"""uvicorn's HTTP protocol, with the limit on headers that it lacks, and a `ChunkWriter`."""

from typing import cast

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from router.protocol.asgi import CHUNK_WRITER
from router.protocol.errors import ApiError

MOST_HEAD_BYTES = 64 * 1024
_MESSAGE = f"The request's line and headers are over the limit of {MOST_HEAD_BYTES} bytes."
_BODY = ApiError(431, _MESSAGE, code="too_large").body()
_REFUSAL = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
    b"content-length: %d\r\nconnection: close\r\n\r\n%b" % (len(_BODY), _BODY)
)


class BoundedProtocol(HttpToolsProtocol):
    """Hangs up on a client that sends much without getting on: in headers, or in trailers."""

    _since_progress = 0

    def data_received(self, data: bytes | memoryview) -> None:
        self._since_progress += len(data)
        super().data_received(data)
        if self._since_progress > MOST_HEAD_BYTES:
            self._refuse()

    def on_headers_complete(self) -> None:
        # The last read may hold some of the body too, so the count alone proves nothing.
        if self._since_progress > MOST_HEAD_BYTES and self._head_bytes() > MOST_HEAD_BYTES:
            self._refuse()
            raise ValueError(_MESSAGE)  # It stops the parser.
        self._since_progress = 0
        cast(Scope, self.scope)[CHUNK_WRITER] = self._write_chunk
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._since_progress = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        if not self.transport.is_closing():
            super().send_400_response(msg)

    def _write_chunk(self, chunk: bytes) -> bool:
        if self.transport.is_closing():
            return False
        self.transport.write(chunk)
        return not self.flow.write_paused

    def _head_bytes(self) -> int:
        return len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)

    def _refuse(self) -> None:
        if not self.transport.is_closing():
            self.transport.write(_REFUSAL)
            self.transport.close()
