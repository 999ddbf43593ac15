"""Passes a stream's ordinary events from the worker's socket straight to the client's.

Both connections use HTTP's chunked framing, so a read that is one chunk with one ordinary event
can be written as it is. That spares it aiohttp's parser, a task switch and the ASGI call.
"""

import asyncio
from collections.abc import Callable
from typing import cast

import aiohttp

from router.protocol.asgi import ChunkWriter


class Tap(asyncio.Protocol):
    """Stands before aiohttp's protocol on a connection, and hands it all that it does not pass."""

    def __init__(self, inner: asyncio.Protocol) -> None:
        self._inner = inner
        self.shortcut: Shortcut | None = None
        """Set only while nothing that aiohttp was given is still on its way to the client."""

    def data_received(self, data: bytes) -> None:
        if shortcut := self.shortcut:
            event = data[data.find(b"\n") + 1 : -2]
            if data == b"%x\r\n%b\r\n" % (len(event), event) and shortcut.passes(event):
                if not shortcut.write(data):
                    self.shortcut = None  # The usual way waits for a slow client.
                return
            self.shortcut = None
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._inner.connection_lost(exc)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()


class Shortcut:
    """One stream's reader. `passes` is asked about each event, and notes those that it lets by."""

    def __init__(
        self,
        response: aiohttp.ClientResponse,
        transport: asyncio.Transport,
        passes: Callable[[bytes], bool],
        write: ChunkWriter,
    ) -> None:
        self.passes, self.write, self._content = passes, write, response.content
        protocol = cast(asyncio.Protocol, transport.get_protocol())
        self._tap = protocol if isinstance(protocol, Tap) else Tap(protocol)
        transport.set_protocol(self._tap)

    async def read(self) -> bytes:
        """As aiohttp's `readany`. While it waits, ordinary events go round it."""
        # Once the answer has ended, its connection may be another request's. But then `readany`
        # does not wait, so no data can come while this is set.
        self._tap.shortcut = self
        try:
            return await self._content.readany()
        finally:
            self._tap.shortcut = None
