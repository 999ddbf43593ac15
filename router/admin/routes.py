"""`/admin/*` and `/metrics`."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError

from router.admin.status import status
from router.fleet.settings import WorkerSettings
from router.gateway import Gateway
from router.protocol.asgi import read_body
from router.protocol.errors import ApiError
from router.protocol.keys import presented_key
from router.protocol.request import parse_body

LARGEST_BODY = 4096
ORDER_FIELDS = ("url", "name", "labels", "hourly_cost")


def admin_routes(gateway: Callable[[], Gateway]) -> APIRouter:
    async def authorize(request: Request) -> None:
        changes = request.method != "GET"
        gateway().tenants.authorize_admin(presented_key(request.scope), changes)

    routes = APIRouter(dependencies=[Depends(authorize)])

    @routes.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(gateway().metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @routes.get("/admin/status")
    async def show() -> dict[str, Any]:
        return status(gateway())

    @routes.get("/admin/workers")
    async def orders() -> dict[str, Any]:
        return {"added": gateway().roster.added, "drained": sorted(gateway().roster.drained)}

    @routes.post("/admin/workers", status_code=202)
    async def add(request: Request) -> dict[str, str]:
        entry = _worker(parse_body(await read_body(request.scope, request.receive, LARGEST_BODY)))
        gateway().roster.add(entry)
        return {"name": entry.known_as}

    @routes.delete("/admin/workers/{name:path}", status_code=202)
    async def drain(name: str) -> dict[str, str]:
        gateway().roster.drain(name)
        return {"name": name}

    return routes


def _worker(fields: dict[str, Any]) -> WorkerSettings:
    if others := fields.keys() - ORDER_FIELDS:
        message = f"The fields are {', '.join(ORDER_FIELDS)}. The key comes from worker_api_key."
        raise ApiError(400, message, param=min(others)[:100])
    try:
        # Twice, to check a name that is made from the URL.
        return WorkerSettings.model_validate(fields | {"name": WorkerSettings(**fields).known_as})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise ApiError(400, f"`{name}`: {problem['msg']}.", param=name) from None
