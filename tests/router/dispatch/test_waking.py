"""A model whose pool scales to zero."""

import asyncio

from router.settings.workers import WorkerSettings
from tests.mocks import MockWorker, chat, gateway
from tests.support import eventually, metric, samples

MODELS = [{"name": "mock", "scales_to_zero": True}]


async def open_requests(front, **labels):
    return metric(samples((await front.http.get("/metrics")).text), "open_requests", **labels)


async def test_it_stays_listed_and_a_request_waits_for_its_first_worker():
    async with MockWorker() as worker, gateway(models=MODELS) as front:
        for _ in range(2):  # Before any worker has been seen, and after the last has left.
            assert (await front.http.get("/ready")).status_code == 200
            assert [model.id async for model in front.openai.models.list()] == ["mock"]
            assert await open_requests(front, model="mock") == 0
            worker.gate.clear()
            waiting = asyncio.create_task(front.post(chat("Hi")))
            await eventually(lambda: open_requests(front, model="mock", pool=""))
            entry = WorkerSettings(url=worker.url, labels={"pool": "a"})
            front.gateway.roster.set_source("test", [entry])
            await eventually(lambda: worker.active)
            assert [await open_requests(front, pool=pool) for pool in ("", "a")] == [0, 1]
            worker.gate.set()
            assert (await waiting).status_code == 200
            front.gateway.roster.set_source("test", [])
            await eventually(lambda: not front.gateway.fleet.workers)


async def test_the_queues_bounds_apply():
    async with gateway(models=MODELS, queue={"timeout": 1, "max_requests": 1}) as front:
        answers = await asyncio.gather(front.post(chat("Hi")), front.post(chat("Hi")))
        assert {each.json()["error"]["code"] for each in answers} == {"queue_full", "queue_timeout"}
        assert (await front.post(chat("Hi", model="other"))).status_code == 404
