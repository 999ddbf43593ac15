"""Workers that fail, and clients that leave."""

import asyncio
import random

import openai
import pytest
from aiohttp import web

from tests.mocks import MockWorker, chat, delta, event, gateway, open_stream
from tests.support import eventually

LONG = "A long shared opening. " * 200


async def erring(request, body):
    return web.json_response({"error": {"message": "broken"}}, status=500)


async def resetting(request, body):
    request.transport.abort()
    return web.Response()


async def dying_in_prefill(request, body):
    response = await open_stream(request)
    await response.write(b": keep-alive\n\n")
    request.transport.close()
    return response


async def silent(request, body):
    await asyncio.Event().wait()


def stopping(how):
    async def behaviour(request, body):
        response = await open_stream(request)
        await response.write(delta("a") * 5)
        await asyncio.sleep(0.05)
        if how == "reset":
            request.transport.abort()
        elif how == "silence":
            await silent(request, body)
        elif how == "error":
            await response.write(event({"error": {"message": "out of memory"}}))
        return response

    return behaviour


@pytest.mark.parametrize("failure", [erring, resetting, dying_in_prefill, silent])
async def test_a_failing_holder_is_retried_elsewhere_and_then_skipped(failure):
    settings = {"timeouts": {"first_byte": 0.5}, "policy": "round-robin"}
    async with MockWorker(failure) as a, MockWorker() as b, gateway(a, b, **settings) as front:
        for _ in range(12):
            assert await front.worker_for(chat(LONG, stream=True)) == b.name
        assert len(a.bodies) <= 6
        [node] = front.gateway.tree.root.children.values()
        assert [shelf.name for shelf in node.holders] == [b.name]


async def test_a_rested_worker_is_tried_again():
    health = {"interval": 0.02, "cooldown": 0.2}
    async with MockWorker(erring) as a, MockWorker() as b:
        async with gateway(a, b, policy="round-robin", health=health) as front:
            for _ in range(8):
                await front.post(chat("hi"))
            a.behaviour = None

            async def serves():
                return await front.worker_for(chat("hi")) == a.name

            assert await eventually(serves)


async def test_a_request_that_fails_everywhere_takes_no_worker_out():
    async with MockWorker(erring) as a, MockWorker(erring) as b, gateway(a, b) as front:
        for _ in range(10):
            response = await front.post(chat("poison"))
            assert (response.status_code, response.json()["error"]["message"]) == (500, "broken")
        assert not any(worker.health.problem for worker in front.gateway.fleet.workers.values())


async def test_a_connection_closed_as_it_is_reused_is_retried_on_the_same_worker():
    async def once(request, body):
        worker.behaviour = None
        return await resetting(request, body)

    async with MockWorker() as worker, gateway(worker) as front:
        await front.post(chat("hi"))
        worker.behaviour = once
        assert await front.worker_for(chat("hi")) == worker.name


@pytest.mark.parametrize("how", ["reset", "close", "silence", "error"])
async def test_a_broken_stream_raises_in_the_client_and_is_not_replayed(how):
    async with MockWorker(stopping(how)) as a, MockWorker(stopping(how)) as b:
        async with gateway(a, b, timeouts={"idle": 0.3}) as front:
            chunks = []
            with pytest.raises(openai.APIError, match=r"worker failed|out of memory"):
                async for chunk in await front.openai.chat.completions.create(
                    **chat("hi"), stream=True
                ):
                    chunks.append(chunk)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 5
    assert len(a.bodies) + len(b.bodies) == 1


async def test_a_stream_that_makes_progress_is_not_cut():
    async def slow(request, body):
        response = await open_stream(request)
        for _ in range(15):
            await response.write(delta("a"))
            await asyncio.sleep(0.1)
        await response.write(delta("", "stop"))
        return response

    timeouts = {"idle": 1, "first_byte": 1}
    async with MockWorker(slow) as worker, gateway(worker, timeouts=timeouts) as front:
        assert (await front.post(chat("hi", stream=True))).text.endswith("[DONE]\n\n")


@pytest.mark.parametrize(
    ("behaviour", "stream"), [(silent, True), (silent, False), (stopping("silence"), True)]
)
async def test_a_client_that_leaves_cancels_its_request(behaviour, stream):
    async with MockWorker(behaviour) as worker, gateway(worker) as front:
        for _ in range(4):
            request = asyncio.create_task(front.post(chat("hi", stream=stream)))
            await eventually(lambda: worker.active)
            await asyncio.sleep(0.02)
            request.cancel()
            await eventually(lambda: not worker.active and front.is_idle())
        assert len(worker.bodies) == 4
        assert front.gateway.fleet.ready


async def test_load_returns_to_zero_however_requests_end():
    async def refusing(request, body):
        return web.json_response({}, status=400)

    async def anything(request, body):
        stops = map(stopping, ["reset", "close", "silence", "error"])
        ways = [erring, resetting, dying_in_prefill, silent, refusing, a.answer, *stops]
        return await draw.choice(ways)(request, body)

    async def one(number):
        body = chat(f"{number % 7} {LONG} {number}", stream=number % 3 > 0)
        await asyncio.wait_for(front.post(body), draw.choice([0.05, 0.5, 30]))

    draw = random.Random(1)
    settings = {"timeouts": {"idle": 0.3, "first_byte": 0.6}, "health": {"failures": 10**6}}
    async with MockWorker(anything) as a, MockWorker(anything) as b:
        async with gateway(a, b, **settings) as front:
            for wave in range(0, 200, 50):
                await asyncio.gather(*map(one, range(wave, wave + 50)), return_exceptions=True)
            await eventually(lambda: front.is_idle() and not a.active and not b.active)
    assert len(a.bodies) + len(b.bodies) > 100
