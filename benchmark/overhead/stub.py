"""A worker that costs almost nothing, so that the router in front of it is what is measured."""

import asyncio
import re
import time

import msgspec
from aiohttp import web

from router.protocol.sse import DONE, encode_event

TOKEN_INTERVAL = 0.003
"""Long enough that each token reaches the router in a read of its own, as from a real engine."""

_is_streamed = re.compile(rb'"stream":\s*true').search


def stub_worker(model: str, output_tokens: int, arrivals: list[float]) -> web.Application:
    """`arrivals` gets the time at which each request's last byte came."""
    head = {"id": "chatcmpl-0123456789abcdef", "created": 1_800_000_000, "model": model}
    usage = {"prompt_tokens": 0, "completion_tokens": output_tokens, "total_tokens": output_tokens}

    def chunk(finish: str | None) -> bytes:
        choice = {"index": 0, "delta": {"content": " word"}, "logprobs": None}
        choices = [choice | {"finish_reason": finish}]
        return encode_event(head | {"object": "chat.completion.chunk", "choices": choices})

    token, ending = (
        chunk(None),
        chunk("length") + encode_event(head | {"choices": [], "usage": usage}),
    )
    message = {"role": "assistant", "content": " word" * output_tokens}
    choices = [{"index": 0, "message": message, "finish_reason": "length"}]
    whole = msgspec.json.encode(head | {"choices": choices, "usage": usage})

    async def complete(request: web.Request) -> web.StreamResponse:
        body = await request.read()
        arrivals.append(time.perf_counter())
        if not _is_streamed(body):
            return web.Response(body=whole, content_type="application/json")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for _ in range(output_tokens - 1):
            await asyncio.sleep(TOKEN_INTERVAL)
            await response.write(token)
        await response.write_eof(ending + DONE)
        return response

    async def models(_: web.Request) -> web.Response:
        card = {"id": model, "object": "model", "root": model, "max_model_len": 1_000_000}
        return web.json_response({"object": "list", "data": [card]})

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    app = web.Application(client_max_size=2**26)
    app.router.add_post("/{path:.*}", complete)
    app.router.add_get("/v1/models", models)
    app.router.add_get("/health", health)
    return app
