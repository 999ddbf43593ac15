"""`/admin/*` and `/metrics`."""

from collections.abc import Callable
from typing import Any

import msgspec
from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError

from router.admin.live.page import page
from router.admin.live.requests import Listing
from router.admin.live.view import LiveView
from router.admin.scrape import scrape
from router.admin.siblings import Siblings
from router.admin.status import status
from router.gateway import Gateway
from router.protocol.asgi import read_body
from router.protocol.errors import ApiError
from router.protocol.keys import presented_key
from router.protocol.request import parse_body
from router.settings.workers import WorkerSettings

LARGEST_BODY = 4096
OVERRIDE_FIELDS = ("url", "name", "labels", "hourly_cost")


def admin_routes(gateway: Callable[[], Gateway], siblings: Siblings | None) -> APIRouter:
    async def authorize(request: Request) -> None:
        changes = request.method != "GET"
        gateway().tenants.authorize_admin(presented_key(request.scope), changes)

    routes, unguarded = APIRouter(dependencies=[Depends(authorize)]), APIRouter()
    view = LiveView()

    @unguarded.get("/admin/live")
    async def live(request: Request) -> Response:
        """A browser cannot send the key unasked, so the refusal is the page, which asks for it."""
        html, headers = page()
        try:
            await authorize(request)
        except ApiError as refusal:
            return HTMLResponse(html, refusal.status, headers)
        return HTMLResponse(html, headers=headers)

    @routes.get("/admin/activity")
    async def activity(show: Listing = "recent", id: str = "") -> Response:
        return _json(await view.read(gateway(), show, id.strip()))

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(await scrape(gateway(), siblings), media_type=CONTENT_TYPE_LATEST)

    @routes.get("/admin/status")
    async def show_status() -> Response:
        return _json(status(gateway()))

    @routes.get("/admin/workers")
    async def overrides() -> dict[str, Any]:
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

    unguarded.include_router(routes)
    return unguarded


def _json(content: object) -> Response:
    """FastAPI's own encoding is slower, and every stream waits while it runs."""
    headers = {"Cache-Control": "no-store"}
    return Response(msgspec.json.encode(content), headers=headers, media_type="application/json")


def _worker(fields: dict[str, Any]) -> WorkerSettings:
    if others := fields.keys() - OVERRIDE_FIELDS:
        message = f"The fields are {', '.join(OVERRIDE_FIELDS)}. The key comes from worker_api_key."
        raise ApiError(400, message, param=min(others)[:100])
    try:
        # Twice, to check a name that is made from the URL.
        return WorkerSettings.model_validate(fields | {"name": WorkerSettings(**fields).known_as})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise ApiError(400, f"`{name}`: {problem['msg']}.", param=name) from None
