"""`/v1/files` and `/v1/batches`, as the folder's owner answers them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import FileResponse, Response

from router.frontends.batch.api.objects import Batch, BatchRequest, File
from router.frontends.batch.api.runs import BatchRuns
from router.frontends.batch.api.store import STORAGE_ERRORS, Store
from router.frontends.batch.api.upload import upload
from router.protocol.asgi import read_body
from router.protocol.errors import ApiError
from router.protocol.request import parse_body

LARGEST_REQUEST = 2**17


class Query(msgspec.Struct):
    after: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=10_000)] | None = None
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None


class Routes:
    def __init__(self, store: Store, runs: BatchRuns, timeout: float) -> None:
        self._store, self._runs, self._timeout = store, runs, timeout

    async def answer(self, request: Request, tenant: str) -> Response:
        try:
            answer = await self._dispatch(request, tenant)
        except msgspec.ValidationError as error:
            raise ApiError(400, f"The request is not valid: {str(error)[:300]}") from None
        except STORAGE_ERRORS as error:
            message = f"The gateway cannot store this: {getattr(error, 'strerror', error)}."
            raise ApiError(507, message, code="storage_unavailable") from None
        if isinstance(answer, Response):
            return answer
        return Response(msgspec.json.encode(answer), media_type="application/json")

    async def _dispatch(self, request: Request, tenant: str) -> object:
        store, path = self._store, request.scope["path"]
        match request.method, *path.split("/")[2:]:
            case "POST", "files":
                return await upload(request, store, tenant, self._timeout)
            case "GET", "files":
                return _listing(*self._page(File, tenant, request, default_limit=10_000))
            case "GET", "files", id:
                return store.get(File, tenant, id)
            case "GET", "files", id, "content":
                return FileResponse(store.path(store.get(File, tenant, id).id))
            case "DELETE", "files", id:
                return self._delete(store.get(File, tenant, id))
            case "POST", "batches":
                body = await read_body(request.scope, request.receive, LARGEST_REQUEST)
                return self._create(tenant, msgspec.convert(parse_body(body), BatchRequest))
            case "GET", "batches":
                batches, more = self._page(Batch, tenant, request, default_limit=20)
                return _listing([self._runs.current(batch) for batch in batches], more)
            case "GET", "batches", id:
                return self._runs.current(store.get(Batch, tenant, id))
            case "POST", "batches", id, "cancel":
                return self._cancel(store.get(Batch, tenant, id))
        raise ApiError(404, f"There is no route for {request.method} {path[:200]}.")

    def _page[Record: (File, Batch)](
        self, kind: type[Record], tenant: str, request: Request, default_limit: int
    ) -> tuple[list[Record], bool]:
        query = msgspec.convert(dict(request.query_params), Query, strict=False)
        limit, ascending = query.limit or default_limit, query.order == "asc"
        records = self._store.page(kind, tenant, query.after, limit + 1, ascending, query.purpose)
        return records[:limit], len(records) > limit

    def _delete(self, file: File) -> dict[str, Any]:
        if self._runs.need(file):
            message = "A batch is reading this file: cancel it, or wait for its end."
            raise ApiError(400, message, code="file_in_use")
        self._store.delete(file)
        return {"id": file.id, "object": "file", "deleted": True}

    def _create(self, tenant: str, asked: BatchRequest) -> Batch:
        if self._store.get(File, tenant, asked.input_file_id).purpose != "batch":
            raise ApiError(400, "The file's purpose must be 'batch'.", param="input_file_id")
        self._store.check_room(tenant)
        batch = Batch(**msgspec.structs.asdict(asked))
        self._store.save(tenant, batch)
        self._runs.start(tenant, batch)
        return batch

    def _cancel(self, batch: Batch) -> Batch:
        self._runs.cancel(batch)
        batch = self._runs.current(batch)
        if not batch.cancelling_at:
            raise ApiError(400, f"It is too late to cancel: the batch's status is {batch.status}.")
        return batch


def _listing(records: Sequence[File | Batch], more: bool) -> dict[str, Any]:
    first, last = (records[0].id, records[-1].id) if records else (None, None)
    return {"object": "list", "data": records, "first_id": first, "last_id": last, "has_more": more}
