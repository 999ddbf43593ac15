"""Torch workers on a tiny model, and a link between two that a test can damage."""

import asyncio
import contextlib
from dataclasses import dataclass
from unittest.mock import patch

import httpx

from tests.router.callers import bearer, smollm
from tests.support import MODEL, eventually, serving
from tests.worker.support import KERNEL_DEVICE, audit, save_tiny_model
from worker.api.reader import RequestReader
from worker.api.server import build_app
from worker.engine.loop import Engine
from worker.runners.torch.runner import TorchRunner
from worker.settings import WorkerOptions

KEY = "planted-worker-key"


def tiny_chat_model(folder, **changes):
    save_tiny_model(folder, "llama", len(smollm().hf), **changes)
    return folder


@dataclass
class Peer:
    url: str
    engine: Engine
    http: httpx.AsyncClient

    @property
    def name(self):
        return self.url.removeprefix("http://")

    async def complete(self, tokens, **fields):
        body = {"prompt": tokens, "max_tokens": 6, "temperature": 0, **fields}
        answer = (await self.http.post("/v1/completions", json=body)).raise_for_status().json()
        return answer["choices"][0]["text"], answer["usage"]

    async def settles(self):
        """No page stays locked, and none is lost."""
        scheduler = self.engine.scheduler
        await eventually(lambda: scheduler.idle and not scheduler.transfers.open)
        audit(scheduler)
        assert all(cache.available == cache.capacity for cache in scheduler.tiers.caches.values())


@contextlib.asynccontextmanager
async def peer(folder, **options):
    usual = {"served_name": "mock", "cache_tokens": 2048, "threads": 1, "api_key": KEY}
    usual |= {"device": KERNEL_DEVICE, "dtype": "float32", "host_cache_tokens": 0}
    options = WorkerOptions(model=MODEL, **usual | options)
    runner = TorchRunner(options.model_copy(update={"model": str(folder)}), None)
    engine = Engine(runner, options, asyncio.get_running_loop().time)
    with patch("worker.api.server.Engine", lambda *_: engine):
        app = build_app(options, runner, RequestReader(options, smollm()))
    async with serving(app) as url, httpx.AsyncClient(base_url=url, headers=bearer(KEY)) as http:
        yield Peer(url, engine, http)


@contextlib.asynccontextmanager
async def damaged_link(url, damage, after):
    """Yields another URL for `url`. `after` bytes of an answer, it does "cut", "flip" or "hang"."""

    async def pump(reader, writer, good):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(512):
                if 0 <= good < len(data):
                    if damage == "cut":
                        return
                    if damage == "hang":
                        await asyncio.Event().wait()
                    data = data[:good] + bytes([data[good] ^ 1]) + data[good + 1 :]
                good -= len(data)
                writer.write(data)

    async def connect(near_reader, near_writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", httpx.URL(url).port)
        answers = asyncio.create_task(pump(far_reader, near_writer, after))
        await pump(near_reader, far_writer, -1)
        answers.cancel()

    server = await asyncio.start_server(connect, "127.0.0.1", 0)
    with contextlib.closing(server):
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
