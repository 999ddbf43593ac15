"""A worker that does as a test says, and a gateway in front of it."""

import asyncio
import contextlib
import json
from dataclasses import dataclass

import httpx
import openai
from aiohttp import web

from router.app import create_app
from router.settings.gateway import Settings
from tests.support import serving


def event(payload):
    return f"data: {json.dumps(payload, ensure_ascii=False)}\n\n".encode()


def delta(text, finish=None, **extra):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish}
    return event({"id": "c", "object": "chat.completion.chunk", "choices": [choice], **extra})


def usage(prompt=1000, cached=0, output=2):
    counts = {"prompt_tokens": prompt, "completion_tokens": output}
    details = {} if cached is None else {"prompt_tokens_details": {"cached_tokens": cached}}
    return {**counts, "total_tokens": prompt + output, **details}


DONE = b"data: [DONE]\n\n"


def chat(*texts, **fields):
    roles = ("user", "assistant")
    messages = [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]
    return {"model": "mock", "messages": messages, **fields}


async def open_stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    return response


class MockWorker:
    """Answers at once, unless `behaviour` is set or `gate` is cleared."""

    def __init__(self, behaviour=None, model="mock", routes=None, **card):
        self.card = {"root": "/models/absent", "max_model_len": 200_000, **card}
        self.behaviour, self.model, self.routes = behaviour, model, routes or {}
        self.bodies, self.headers, self.active, self.port = [], [], 0, 0
        self.usage = usage(cached=None)
        self.gate = asyncio.Event()
        self.gate.set()

    @property
    def url(self):
        return f"http://{self.name}"

    @property
    def name(self):
        return f"127.0.0.1:{self.port}"

    async def __aenter__(self):
        app = web.Application(client_max_size=2**27)
        app.router.add_post("/{path:(v[12]/.*|tokenize|score|classify|pooling)}", self._generate)
        app.router.add_get("/{path:.*}", self._get)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=1024).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _get(self, request):
        if request.path in self.routes:
            return await self.routes[request.path](request)
        if request.path == "/v1/models" and self.model:
            return web.json_response({"data": [{"id": self.model, **self.card}]})
        return web.Response(status=200 if request.path == "/health" else 404)

    async def _generate(self, request):
        is_form = request.content_type == "multipart/form-data"
        body = await (request.post() if is_form else request.json())
        self.bodies.append(body)
        self.headers.append(request.headers)
        self.active += 1
        try:
            return await (self.behaviour or self.answer)(request, body)
        finally:
            self.active -= 1

    async def answer(self, request, body):
        if not body.get("stream"):
            await self.gate.wait()
            message = {"role": "assistant", "content": "ab"}
            choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
            return web.json_response({"choices": choices, "usage": self.usage, "novel": [1.50]})
        response = await open_stream(request)
        await response.write(delta("a"))
        await self.gate.wait()
        await response.write(delta("b", "stop"))
        await response.write(event({"id": "c", "choices": [], "usage": self.usage}) + DONE)
        return response


@dataclass
class Front:
    url: str
    gateway: object
    http: httpx.AsyncClient

    @property
    def openai(self):
        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    async def post(self, body, **options):
        return await self.http.post("/v1/chat/completions", json=body, **options)

    def stream(self, body, **options):
        body = body | {"stream": True}
        return self.http.stream("POST", "/v1/chat/completions", json=body, **options)

    async def worker_for(self, body, **options):
        response = await self.post(body, **options)
        assert response.status_code == 200, response.text
        return response.headers["x-prefixgate-worker"]

    async def take_turn(self, messages, stream, model="mock", **fields):
        create = self.openai.chat.completions.with_raw_response.create
        response = await create(
            model=model, messages=messages, max_tokens=8, stream=stream, **fields
        )
        answer = response.parse()
        if stream:
            chunks = [chunk async for chunk in answer]
            text, usage = (
                "".join(c.choices[0].delta.content or "" for c in chunks),
                chunks[-1].usage,
            )
        else:
            text, usage = answer.choices[0].message.content, answer.usage
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "Go on."}]
        return response.headers["x-prefixgate-worker"], usage

    def load(self):
        return sum(t.load.requests for t in self.gateway.scheduler.targets.values())

    def is_idle(self):
        targets = self.gateway.scheduler.targets.values()
        return not any(
            t.load.requests or t.load.prefill or t.load.context or t.shelf.claimed for t in targets
        )


@contextlib.asynccontextmanager
async def gateway(*workers, **settings):
    # A mock takes no cache salts.
    settings = {"health": {"interval": 0.05}, "allow_shared_caches": True, **settings}
    entries = [getattr(worker, "url", worker) for worker in workers]
    app = create_app(Settings(workers=entries, **settings))
    limits = httpx.Limits(max_connections=None)
    async with (
        serving(app) as url,
        httpx.AsyncClient(base_url=url, timeout=60, limits=limits) as http,
    ):
        yield Front(url, app.gateway, http)
