"""The gateway's HTTP routes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from router.gateway import Gateway, running
from router.protocol.errors import ApiError, unknown_model
from router.proxy.pipeline import PATHS
from router.settings import Settings


class App:
    """Inference goes straight to the pipeline: a framework would cost more than all the rest."""

    gateway: Gateway

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._api = api = FastAPI(lifespan=self._lifespan, openapi_url=None)
        api.get("/health")(self._health)
        api.get("/ready")(self._ready)
        api.get("/metrics")(self._metrics)
        api.get("/v1/models")(self._models)
        api.get("/v1/models/{name:path}")(self._model)
        api.exception_handler(ApiError)(_render_error)
        api.exception_handler(HTTPException)(_render_no_route)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") in PATHS and scope.get("method") == "POST":
            await self.gateway.pipeline(scope, receive, send)
        else:
            await self._api(scope, receive, send)

    @asynccontextmanager
    async def _lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        async with running(self._settings) as self.gateway:
            yield

    async def _health(self) -> dict[str, str]:
        return {"status": "ok"}

    async def _ready(self) -> dict[str, str]:
        if not self.gateway.fleet.ready:
            raise ApiError(503, "No worker is available.", code="no_worker")
        return {"status": "ok"}

    async def _metrics(self) -> Response:
        text = generate_latest(self.gateway.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def _models(self) -> dict[str, Any]:
        pools = self.gateway.fleet.pools.values()
        return {"object": "list", "data": [pool.model.card for pool in pools if pool.model]}

    async def _model(self, name: str) -> dict[str, Any]:
        pools = self.gateway.fleet.pools
        if name in pools and (model := pools[name].model):
            return model.card
        raise unknown_model(name, list(pools))


async def _render_error(_: Request, error: ApiError) -> Response:
    return JSONResponse(error.payload(), error.status)


async def _render_no_route(request: Request, error: HTTPException) -> Response:
    status = 405 if request.url.path in PATHS else error.status_code
    message = f"There is no route for {request.method} {request.url.path[:200]}."
    return await _render_error(request, ApiError(status, message))


def create_app(settings: Settings) -> App:
    return App(settings)
