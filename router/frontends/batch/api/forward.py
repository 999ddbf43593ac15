"""Passes a request on to the gateway that owns the data folder."""

from urllib.parse import quote

import aiohttp
from starlette.requests import Request
from starlette.responses import StreamingResponse
from starlette.types import Send

from router.protocol.errors import ApiError

FORWARDED = "x-prefixgate-forwarded"
SENT = ("authorization", "x-api-key", "content-type", "content-length")
RETURNED = ("content-type", "content-length", "retry-after")


async def forward(session: aiohttp.ClientSession, owner: str, request: Request, send: Send) -> None:
    try:
        answer = await session.request(
            request.method,
            owner + quote(request.scope["path"]),
            params=request.query_params.multi_items(),
            headers={n: request.headers[n] for n in SENT if n in request.headers}
            | {FORWARDED: "1"},
            data=request.stream() if request.method == "POST" else None,
            allow_redirects=False,  # The client's key goes to the owner and nowhere else.
        )
    except aiohttp.ClientError, TimeoutError:
        message = "The gateway that keeps files and batches does not answer."
        raise ApiError(503, message, code="owner_unavailable", retry_after=1) from None
    async with answer:
        headers = {name: answer.headers[name] for name in RETURNED if name in answer.headers}
        response = StreamingResponse(answer.content.iter_any(), answer.status, headers)
        await response.stream_response(send)
