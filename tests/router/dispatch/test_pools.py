"""Which pool a request waits in, and what it waits for, through a live gateway."""

import asyncio

import pytest
from aiohttp import web

from router.settings.gateway import Settings
from tests.mocks import MockWorker, chat, gateway
from tests.support import eventually

IMAGE = "data:image/png;base64," + "iVBO" * 500_000


async def respond(request, body):
    return web.json_response({"id": "resp_1", "usage": {"input_tokens": 9, "output_tokens": 1}})


class Blocked(MockWorker):
    """Its chats wait at the gate. Everything else is answered at once."""

    async def answer(self, request, body):
        if "chat" in request.path:
            return await super().answer(request, body)
        return await respond(request, body)


async def fill(front, worker, words):
    """Start a stream that keeps this much of the worker's cache until its gate opens."""
    worker.gate.clear()
    running = asyncio.create_task(front.post(chat("four" * words, stream=True)))
    await eventually(lambda: worker.active and not worker_load(front, worker).prefill)
    return running


def worker_load(front, worker):
    return front.gateway.scheduler.targets[worker.name].load


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages/count_tokens", chat("word " * 20_000)),
        ("/tokenize", {"model": "mock", "prompt": "word " * 20_000}),
        ("/v1/embeddings", {"model": "mock", "input": ["word " * 100] * 20}),
        ("/v1/embeddings", chat([{"type": "image_url", "image_url": {"url": IMAGE}}])),
    ],
)
async def test_what_keeps_no_kv_cache_does_not_wait_for_room(path, body):
    async with Blocked() as worker:
        async with gateway({"url": worker.url, "cache_tokens": 10_000}) as front:
            running = await fill(front, worker, 9000)
            assert (await front.http.post(path, json=body, timeout=10)).status_code == 200
            assert not running.done()
            worker.gate.set()
            await running


async def test_an_image_after_a_stored_response_is_not_sized_by_its_bytes():
    async with Blocked() as worker:
        async with gateway({"url": worker.url, "cache_tokens": 10_000}) as front:
            first = await front.http.post("/v1/responses", json={"input": "Hello."})
            running = await fill(front, worker, 5000)
            content = [{"type": "input_image", "image_url": IMAGE}]
            body = {"previous_response_id": first.json()["id"], "input": [{"content": content}]}
            assert (await front.http.post("/v1/responses", json=body, timeout=10)).is_success
            worker.gate.set()
            await running


async def test_a_waiting_continuation_is_not_sent_to_its_worker_once_that_is_drained():
    async with Blocked() as home, Blocked() as other:
        async with gateway({"url": home.url, "cache_tokens": 10_000}) as front:
            first = await front.http.post("/v1/responses", json={"input": "Hello."})
            running = await fill(front, home, 9000)
            body = {"previous_response_id": first.json()["id"], "input": "word " * 4000}
            waiting = asyncio.create_task(front.http.post("/v1/responses", json=body))
            await eventually(lambda: front.gateway.scheduler.queued)
            front.gateway.reload(Settings(workers=[other.url]))
            assert (await waiting).json()["error"]["code"] == "no_worker"
            home.gate.set()
            await running
    assert len(home.bodies) == 2 and not other.bodies


async def test_one_models_full_queue_refuses_nothing_of_another():
    async with Blocked() as busy, MockWorker(model="other") as other:
        entries = {"url": busy.url, "cache_tokens": 10_000}, other
        async with gateway(*entries, queue={"max_requests": 0}) as front:
            running = await fill(front, busy, 9000)
            assert (await front.post(chat("word " * 4000))).status_code == 429
            assert await front.worker_for(chat("word " * 4000, model="other")) == other.name
            busy.gate.set()
            await running


async def test_a_model_whose_workers_have_left_is_unavailable_and_only_later_unknown():
    async with MockWorker() as a, MockWorker(model="other") as b, gateway(a, b) as front:
        pool = front.gateway.scheduler.pools["mock"]
        front.gateway.reload(Settings(workers=[b.url]))
        await eventually(lambda: a.name not in front.gateway.fleet.workers)
        assert (await front.post(chat("hi"))).status_code == 503
        assert await front.worker_for(chat("hi", model=None)) == b.name
        assert front.gateway.fleet.catalog.find("mock").pool is pool
        front.gateway.fleet.catalog.forget_deserted(0)
        assert (await front.post(chat("hi"))).status_code == 404
        assert "mock" not in front.gateway.scheduler.pools


async def test_aliases_and_adapters_share_their_models_pool():
    def listing(*cards):
        async def route(_):
            return web.json_response({"data": [{"root": "/models/absent"} | c for c in cards]})

        return MockWorker(routes={"/v1/models": route})

    adapter = {"id": "tuned", "root": "/adapters/tuned", "parent": "mock"}
    async with listing({"id": "mock"}, {"id": "alias"}, adapter) as a, MockWorker() as b:
        async with gateway(a, b) as front:
            catalog = front.gateway.fleet.catalog
            assert len({catalog.find(name).pool for name in ("mock", "alias", "tuned")}) == 1
            asked = [chat(f"{number} " * 200, model="tuned") for number in range(10)]
            assert {await front.worker_for(body) for body in asked} == {a.name}
