"""Answers the Files and Batches APIs here, or forwards them to the data folder's owner."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path
from typing import BinaryIO

import aiohttp
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from router.files import append_privately, try_lock
from router.frontends.batch.api.folder import listening
from router.frontends.batch.api.forward import FORWARDED, forward
from router.frontends.batch.api.routes import Routes
from router.frontends.batch.api.runs import BatchRuns
from router.frontends.batch.api.store import Store
from router.gateway import Gateway
from router.protocol.asgi import respond_error
from router.protocol.errors import ApiError, ClientLeft
from router.protocol.keys import presented_key

log = logging.getLogger(__name__)

BATCH_PATHS = ("/v1/files", "/v1/batches")
SOCKET = "owner.sock"


class BatchApi:
    def __init__(self, gateway: Gateway, resources: AsyncExitStack) -> None:
        self._gateway, self._resources = gateway, resources
        self._settings = gateway.settings.batch
        self._routes: Routes | None = None
        self._to_owner: aiohttp.ClientSession | None = None

    async def start(self) -> None:
        if self._settings.owner_url:
            await self._connect(aiohttp.TCPConnector(force_close=True))
        elif self._settings.folder:
            folder = Path(self._settings.folder).expanduser()
            folder.mkdir(0o700, parents=True, exist_ok=True)
            lock = self._resources.enter_context(append_privately(folder / "owner.lock"))
            if try_lock(lock):
                await self._own(folder)
            else:
                await self._connect(aiohttp.UnixConnector(str(folder / SOCKET), force_close=True))
                self._resources.callback(asyncio.create_task(self._stand_by(folder, lock)).cancel)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._serve(Request(scope, receive), send)
        except ApiError as error:
            await respond_error(send, error)
        except ClientDisconnect, ClientLeft:
            log.debug("A client left in mid-request")

    async def _serve(self, request: Request, send: Send) -> None:
        tenant = self._gateway.tenants.authenticate(presented_key(request.scope))
        owner_url = self._settings.owner_url
        if self._routes:
            response = await self._routes.answer(request, tenant.name)
            await response(request.scope, request.receive, send)
        elif not self._to_owner:
            message = "Files and batches are off: set batch.folder, or batch.owner_url."
            raise ApiError(404, message, code="batches_disabled")
        elif owner_url and FORWARDED in request.headers:
            raise ApiError(508, "batch.owner_url must name the gateway that has batch.folder.")
        else:
            await forward(self._to_owner, owner_url or "http://owner", request, send)

    async def _connect(self, connector: aiohttp.BaseConnector) -> None:
        limits = self._gateway.settings.timeouts
        timeout = aiohttp.ClientTimeout(sock_connect=limits.connect, sock_read=limits.idle)
        session = aiohttp.ClientSession(
            connector=connector,
            timeout=timeout,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept-Encoding"],
        )
        self._to_owner = await self._resources.enter_async_context(session)

    async def _stand_by(self, folder: Path, lock: BinaryIO) -> None:
        while not try_lock(lock):
            await asyncio.sleep(self._gateway.settings.health.interval)
        try:
            await self._own(folder)
        except Exception:
            log.exception("This gateway could not take over %s", folder)

    async def _own(self, folder: Path) -> None:
        store = self._resources.enter_context(closing(Store(folder, self._settings.tenant_bytes)))
        runs = BatchRuns(self._gateway, store)
        self._resources.push_async_callback(runs.close)
        self._routes = Routes(store, runs, self._gateway.settings.timeouts.body)
        await self._resources.enter_async_context(listening(self, folder / SOCKET))


@asynccontextmanager
async def batch_api(gateway: Gateway) -> AsyncIterator[BatchApi]:
    async with AsyncExitStack() as resources:
        api = BatchApi(gateway, resources)
        await api.start()
        yield api
