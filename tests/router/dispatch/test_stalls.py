"""One slow client, worker or prompt holds up nobody else."""

import asyncio
import threading

from router.policies.least_load import LeastLoad
from router.tokenizer.encoders import TextEncoder
from tests.mocks import DONE, MockWorker, chat, delta, gateway, open_stream
from tests.router.callers import caller, tenant
from tests.support import MODEL, eventually


async def streams_to_its_end(front, **options):
    return (await front.post(chat("hi", stream=True), **options)).content.endswith(DONE)


async def test_huge_prompts_are_tokenized_while_streams_and_probes_go_on(monkeypatch):
    def held_up(self, piece, *options):
        if threading.current_thread() is not threading.main_thread():
            started.set()
            assert release.wait(30)
        return encode(self, piece, *options)

    started, release, encode = threading.Event(), threading.Event(), TextEncoder.encode
    async with MockWorker() as worker, gateway(worker, tokenizer=MODEL) as front:
        monkeypatch.setattr(TextEncoder, "encode", held_up)
        texts = [f"{n} " + "да нет " * 9000 for n in range(3)]
        huge = asyncio.gather(*(front.post(chat(text)) for text in texts))
        try:
            await eventually(started.is_set)
            assert await streams_to_its_end(front)
            assert (await front.http.get("/health")).status_code == 200
            assert not huge.done()
        finally:
            release.set()
        assert [reply.status_code for reply in await huge] == [200] * 3


def flooding(worker, sent):
    async def behaviour(request, body):
        if not body.get("flood"):
            return await worker.answer(request, body)
        response = await open_stream(request)
        while True:
            await response.write(delta("a" * 2**16))
            sent.append(2**16)

    return behaviour


async def test_a_slow_reader_slows_only_its_own_worker_connection():
    async def flood_has_stalled():
        before = len(sent)
        assert await streams_to_its_end(front)
        return len(sent) == before

    async with MockWorker() as worker, gateway(worker) as front:
        worker.behaviour = flooding(worker, sent := [])
        async with front.stream(chat("hi", flood=True)):
            await eventually(flood_has_stalled)
            assert worker.active == 1
            assert sum(sent) < 64 * 2**20  # Only the sockets' buffers hold it.
        await eventually(lambda: front.is_idle() and not worker.active)


async def test_a_reader_that_stops_loses_its_slot_and_the_worker_is_not_blamed():
    settings = {"tenants": [tenant("a", max_concurrency=1)], "timeouts": {"idle": 0.3}}
    health = {"interval": 0.05, "failures": 1}
    async with MockWorker() as worker, gateway(worker, health=health, **settings) as front:
        worker.behaviour = flooding(worker, [])
        async with front.stream(chat("hi", flood=True), headers=caller("a")):
            await eventually(lambda: front.is_idle() and not worker.active)
            assert await streams_to_its_end(front, headers=caller("a"))


async def test_a_frozen_worker_holds_up_only_its_own_requests():
    async def health(request):
        await a.gate.wait()
        return await b._get(request)

    settings = {"policy": "round-robin", "health": {"interval": 0.02, "timeout": 0.4}}
    async with MockWorker(routes={"/health": health}) as a, MockWorker() as b:
        async with gateway(a, b, **settings) as front:
            a.gate.clear()
            requests = [asyncio.create_task(front.post(chat("hi"))) for _ in range(20)]
            await eventually(lambda: a.active and a.active + sum(r.done() for r in requests) == 20)
            await eventually(lambda: front.gateway.fleet.workers[a.name].problem)
            assert {await front.worker_for(chat("hi")) for _ in range(6)} == {b.name}
            a.gate.set()
            assert {reply.status_code for reply in await asyncio.gather(*requests)} == {200}


async def test_a_client_that_leaves_the_queue_never_reaches_a_worker(monkeypatch):
    settings = {"tenants": [tenant("a", max_concurrency=1)], "policy": "least-load"}
    async with MockWorker() as worker, gateway(worker, **settings) as front:
        with monkeypatch.context() as holding:
            holding.setattr(LeastLoad, "choose", lambda *_: None)
            request = asyncio.create_task(front.post(chat("left"), headers=caller("a")))
            await eventually(lambda: front.gateway.scheduler.queued)
            request.cancel()
            await eventually(lambda: not front.gateway.scheduler.queued)
        await front.worker_for(chat("stayed"), headers=caller("a"))
        assert worker.bodies == [chat("stayed")]
