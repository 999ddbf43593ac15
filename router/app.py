"""The gateway's HTTP routes."""

from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from router.admin.routes import admin_routes
from router.admin.scrape import own_metrics
from router.admin.siblings import Siblings
from router.apis import CODECS
from router.fleet.engines.base import Card
from router.frontends.batch.api.service import BATCH_PATHS, batch_api
from router.frontends.http import CARRIER, serve_http
from router.gateway import Gateway, running
from router.protocol.asgi import respond_error
from router.protocol.errors import ApiError, UnknownModel
from router.protocol.keys import presented_key
from router.settings.gateway import Settings

ADMIN_PATHS = ("/admin", "/metrics")
PROBE_PATHS = ("/health", "/ready")
Frontend = Callable[[ASGIApp, Gateway], AbstractAsyncContextManager[None]]


class App:
    """The gateway as an ASGI application. Inference and batches go round FastAPI."""

    gateway: Gateway

    def __init__(
        self,
        settings: Settings,
        reloads: AsyncIterable[Settings] | None,
        siblings: Siblings | None,
        frontend: Frontend | None,
    ) -> None:
        self._frontend = frontend
        self._settings, self._reloads, self._siblings = settings, reloads, siblings
        self._api = api = FastAPI(lifespan=self._lifespan, openapi_url=None)
        for path in ("/", "/v1"):
            api.get(path)(self._directions)
        api.get("/health")(self._health)
        api.get("/ready")(self._ready)
        api.include_router(admin_routes(lambda: self.gateway, siblings))
        api.get("/v1/models")(self._models)
        api.get("/v1/models/{name:path}")(self._model)
        api.exception_handler(ApiError)(_render_error)
        api.exception_handler(RequestValidationError)(_render_bad_parameter)
        api.exception_handler(HTTPException)(_render_no_route)
        self._cross_origin = CORSMiddleware(
            self._route,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["*"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        if scope["type"] == "http" and not self._is_on_its_port(scope, path):
            await respond_error(send, ApiError(404, f"This port has no route for {path[:200]}."))
        elif self._settings.cors_origins and not path.startswith(ADMIN_PATHS):
            await self._cross_origin(scope, receive, send)
        else:
            await self._route(scope, receive, send)

    def _is_on_its_port(self, scope: Scope, path: str) -> bool:
        """A picker's own HTTP port is its admin port, and the proxy's requests are its API."""
        if CARRIER in scope:
            return not path.startswith(ADMIN_PATHS + BATCH_PATHS)
        if not (self._frontend or self._settings.admin_port) or path in PROBE_PATHS:
            return True
        is_admin_port = bool(self._frontend) or scope["server"][1] == self._settings.admin_port
        return is_admin_port == path.startswith(ADMIN_PATHS)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") in CODECS and scope.get("method") == "POST":
            await serve_http(self.gateway, scope, receive, send)
        elif scope.get("path", "").startswith(BATCH_PATHS):
            await self._batches(scope, receive, send)
        else:
            await self._api(scope, receive, send)

    @asynccontextmanager
    async def _lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        siblings = self._siblings
        async with (
            running(self._settings, self._reloads) as self.gateway,
            batch_api(self.gateway) as self._batches,
            siblings.answering(partial(own_metrics, self.gateway)) if siblings else nullcontext(),
            self._frontend(self, self.gateway) if self._frontend else nullcontext(),
        ):
            yield

    async def _directions(self) -> None:
        """For someone who has opened the base URL."""
        port = self._settings.admin_port
        page = f"/admin/live on port {port}" if port else "/admin/live"
        message = (
            "This is prefixgate. Give an OpenAI client this address, ending in /v1, as its base "
            f"URL. /v1/models lists the models, and {page} shows the fleet."
        )
        raise ApiError(404, message)

    async def _health(self) -> dict[str, str]:
        if self.gateway.background.done():
            raise ApiError(500, "The gateway's background work has stopped: restart it.")
        return {"status": "ok"}

    async def _ready(self) -> dict[str, str]:
        if not self.gateway.fleet.ready:
            raise ApiError(503, "No worker is available.", code="no_worker")
        return {"status": "ok"}

    async def _models(self, request: Request) -> dict[str, Any]:
        return {"object": "list", "data": list(self._cards(request).values())}

    async def _model(self, name: str, request: Request) -> dict[str, Any]:
        if name not in (cards := self._cards(request)):
            raise UnknownModel(name, list(cards))
        return cards[name]

    def _cards(self, request: Request) -> dict[str, Card]:
        tenant = self.gateway.tenants.authenticate(presented_key(request.scope))
        return self.gateway.fleet.catalog.cards(tenant.settings.models)


async def _render_error(_: Request, error: ApiError) -> Response:
    return JSONResponse(error.payload(), error.status)


async def _render_bad_parameter(request: Request, error: RequestValidationError) -> Response:
    problem = error.errors()[0]
    name = problem["loc"][-1]
    return await _render_error(request, ApiError(400, f"`{name}`: {problem['msg']}.", param=name))


async def _render_no_route(request: Request, error: HTTPException) -> Response:
    status = 405 if request.url.path in CODECS else error.status_code
    message = f"There is no route for {request.method} {request.url.path[:200]}."
    return await _render_error(request, ApiError(status, message))


def create_app(
    settings: Settings,
    reloads: AsyncIterable[Settings] | None = None,
    siblings: Siblings | None = None,
    frontend: Frontend | None = None,
) -> App:
    """`reloads` yields the settings whenever they change. A `frontend` serves the API instead."""
    return App(settings, reloads, siblings, frontend)
