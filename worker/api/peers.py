"""KV cache between workers: serving pages to a peer, and pulling them from one.

A pull that fails, is late or is corrupt keeps the pieces that came whole. The rest is computed.
"""

import asyncio
import contextlib
import hmac
import logging
from collections import deque
from collections.abc import Iterator

import aiohttp
import msgspec
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send
from yarl import URL

from router.protocol import transfer as wire
from router.protocol.asgi import JSON, read_body, respond, respond_error, while_connected
from router.protocol.errors import ApiError, ClientLeft
from router.protocol.keys import is_loopback
from router.tokenizer.blocks import TOKEN_BYTES, count_blocks
from worker.api.frames import PIECE_BYTES, Frames
from worker.engine.loop import Engine, Imported
from worker.kv.copies import Piece
from worker.kv.transfers import Transfer
from worker.kv.window import WindowTables
from worker.settings import WorkerOptions

logger = logging.getLogger(__name__)

PIECES_IN_FLIGHT = 8
MSGPACK = (b"content-type", b"application/msgpack")
PULL_ERRORS = (aiohttp.ClientError, OSError, EOFError, ValueError)


class _Pieces:
    """A transfer's pieces that are with the engine, oldest first."""

    def __init__(self, engine: Engine, transfer: Transfer) -> None:
        self._engine, self._transfer = engine, transfer
        self.pending: deque[asyncio.Future[Piece | None]] = deque()

    def submit(self, start: int, end: int, data: bytes = b"") -> None:
        self.pending.append(done := asyncio.get_running_loop().create_future())

        def on_done(piece: Piece, copied: bool) -> None:
            if not done.cancelled():
                done.set_result(piece if copied else None)

        self._engine.scheduler.transfers.submit(self._transfer, Piece(start, end, on_done, data))
        self._engine.wake()

    async def next(self) -> Piece:
        if not (piece := await self.pending.popleft()):
            raise OSError("the cache had no room for a piece, or could not copy it")
        return piece


class Peers:
    """One worker's end of its transfers. Call `close` when it stops."""

    def __init__(self, engine: Engine, options: WorkerOptions) -> None:
        self._engine, self._most_bytes = engine, options.max_body_bytes
        self._key = options.api_key.get_secret_value() if options.api_key else ""
        self._size, self._spec = options.block_size, engine.runner.spec
        self._session: aiohttp.ClientSession | None = None
        self._link = asyncio.Lock()
        self.kv_format: str | None = None
        """The same on workers that can swap pages. None if this one cannot."""
        whole_prefixes = not isinstance(engine.scheduler.tables, WindowTables)
        if self._spec.weights and whole_prefixes and (self._key or is_loopback(options.host)):
            self.kv_format = wire.sign_source(self._key, f"1 {self._spec.weights} {self._size}")
            if self._key:  # The list of prefixes is prompts, which not every local user may read.
                engine.remember_prompts()

    def routes(self) -> list[Route]:
        routes = [(wire.PAGES_PATH, self._serve_pages), (wire.PULL_PATH, self._pull_for_later)]
        routes += [(wire.PREFIXES_PATH, self._list_prefixes)] if self._engine.prompts else []
        found = [Route(path, _Endpoint(serve), methods=["POST"]) for path, serve in routes]
        return found if self.kv_format else []

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def pull(
        self, order: wire.PullOrder, prefix: wire.Prefix, for_later: bool = False
    ) -> wire.Pulled:
        """Bring what the source has of a prefix into the cache. A failure is only logged."""
        engine, began = self._engine, self._engine.clock()
        if not (self.kv_format and self._may_follow(order)):
            logger.warning("An order to pull from %r was not followed", order.source[:200])
            return wire.Pulled()
        hashes = engine.hasher.of_prompt(prefix.tokens, prefix.salt)
        had, writer = engine.tiers.peek(hashes), Imported(prefix, engine.hasher)
        if had < count_blocks(hashes):
            transfer = engine.scheduler.transfers.begin_receiving(hashes, writer, for_later)
            try:
                with self._ending(transfer):
                    async with asyncio.timeout(order.timeout):
                        await self._receive(order, prefix, transfer)
            except PULL_ERRORS as error:
                logger.warning("A pull from %s stopped: %s", order.source, str(error) or "too late")
        if engine.prompts:
            engine.prompts.remember(hashes, prefix.tokens, prefix.salt)
        held = engine.tiers.peek(hashes)
        return wire.Pulled(
            max(held - had, 0) * self._size, held * self._size, engine.clock() - began
        )

    def _may_follow(self, order: wire.PullOrder) -> bool:
        expected = wire.sign_source(self._key, order.source)
        if not hmac.compare_digest(order.signature.encode(), expected.encode()):
            return False
        with contextlib.suppress(ValueError):
            return bool(self._key) or is_loopback(URL(order.source).host or "")
        return False

    async def _receive(self, order: wire.PullOrder, prefix: wire.Prefix, into: Transfer) -> None:
        assert self.kv_format
        body = msgspec.msgpack.encode(wire.PagesWanted(self.kv_format, prefix, into.end, order))
        frames, pieces = (
            Frames(body, self._spec.page_bytes, self._size),
            _Pieces(self._engine, into),
        )
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._session = self._session or aiohttp.ClientSession(read_bufsize=PIECE_BYTES)
        async with self._session.post(
            order.source + wire.PAGES_PATH, data=body, headers=headers, allow_redirects=False
        ) as response:
            if response.status != 200:
                raise ValueError(f"it answered {response.status}")
            start, last = into.end, count_blocks(into.hashes)
            while frame := await frames.read(response.content, start, last):
                await self._emulate_link(frame[0] - start)
                pieces.submit(start, *frame)
                start = frame[0]
                if len(pieces.pending) >= PIECES_IN_FLIGHT:
                    await pieces.next()
        while pieces.pending:
            await pieces.next()

    async def _emulate_link(self, blocks: int) -> None:
        if self._spec.link_token:
            async with self._link:
                await asyncio.sleep(blocks * self._size * self._spec.link_token)

    async def _serve_pages(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await read_body(scope, receive, self._most_bytes)
        wanted = _decode(body, wire.PagesWanted)
        if wanted.kv_format != self.kv_format:
            message = "This worker has other weights, another dtype or another page size."
            raise ApiError(409, message, code="kv_format_mismatch")
        hashes = self._engine.hasher.of_prompt(_checked(wanted.prefix).tokens, wanted.prefix.salt)
        frames = Frames(body, self._spec.page_bytes, self._size)
        await send({"type": "http.response.start", "status": 200, "headers": []})
        transfer = self._engine.scheduler.transfers.begin_sending(hashes)
        with self._ending(transfer), contextlib.suppress(OSError):
            async with asyncio.timeout(wanted.order.timeout):
                await while_connected(receive, self._send(transfer, wanted, frames, send))
        await send({"type": "http.response.body"})

    async def _send(
        self, transfer: Transfer, wanted: wire.PagesWanted, frames: Frames, send: Send
    ) -> None:
        pieces = _Pieces(self._engine, transfer)
        starts = deque(range(wanted.first_block, transfer.end, frames.most_blocks))
        while starts or pieces.pending:
            while starts and len(pieces.pending) < PIECES_IN_FLIGHT:
                start = starts.popleft()
                pieces.submit(start, min(start + frames.most_blocks, transfer.end))
            frame = frames.encode(await pieces.next())
            await send({"type": "http.response.body", "body": frame, "more_body": True})
        self._engine.scheduler.transfers.end(transfer, evict_first=wanted.order.moves)

    async def _pull_for_later(self, scope: Scope, receive: Receive, send: Send) -> None:
        asked = _decode(await read_body(scope, receive, self._most_bytes), wire.PullForLater)
        pulled = await self.pull(asked.order, _checked(asked.prefix), for_later=True)
        await respond(send, 200, msgspec.json.encode(pulled), [JSON])

    async def _list_prefixes(self, scope: Scope, receive: Receive, send: Send) -> None:
        assert self._engine.prompts
        listing = msgspec.msgpack.encode(self._engine.prompts.newest_first())
        await respond(send, 200, listing, [MSGPACK])

    @contextlib.contextmanager
    def _ending(self, transfer: Transfer) -> Iterator[None]:
        try:
            yield
        finally:
            self._engine.scheduler.transfers.end(transfer)
            self._engine.wake()  # A request may wait for the pages that were locked.


class _Endpoint:
    """Starlette takes an object for a plain ASGI application, and a method for a handler."""

    def __init__(self, serve: ASGIApp) -> None:
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._serve(scope, receive, send)
        except ApiError as error:
            await respond_error(send, error)
        except ClientLeft:
            pass


def _decode[Body](body: bytes, kind: type[Body]) -> Body:
    try:
        return msgspec.msgpack.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid: {error}.") from error


def _checked(prefix: wire.Prefix) -> wire.Prefix:
    if len(prefix.tokens) % TOKEN_BYTES:
        raise ApiError(400, f"The body is not valid: a token has {TOKEN_BYTES} bytes.")
    return prefix
