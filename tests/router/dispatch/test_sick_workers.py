"""Workers that pass their health checks and cannot serve, under the default policy."""

import asyncio
from itertools import count

import pytest
from aiohttp import web

from tests.mocks import DONE, MockWorker, chat, delta, event, gateway, open_stream
from tests.support import eventually

QUICK = {"health": {"interval": 0.02, "stall": 0.6}}
ROLE = event({"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]})


def status(code, message="broken"):
    async def behaviour(request, body):
        return web.json_response({"error": {"message": message, "code": code}}, status=code)

    return behaviour


def streaming(*events):
    async def behaviour(request, body):
        response = await open_stream(request)
        for each in events:
            await response.write(each)
            await asyncio.sleep(0.002)
        return response

    return behaviour


def whole(answer):
    async def behaviour(request, body):
        return web.json_response(answer)

    return behaviour


def error_event(code):
    return event({"error": {"message": "broken", "code": code}})


async def hanging(request, body):
    await asyncio.Event().wait()


def vllm(behaviour=None, metrics=lambda: ""):
    async def page(request):
        return web.Response(text=metrics())

    async def past_the_warm_up(request, body):
        probe = body.get("max_tokens") == 1 and "gateway" in str(body)
        return await (worker.answer if probe or not behaviour else behaviour)(request, body)

    worker = MockWorker(past_the_warm_up, routes={"/metrics": page}, owned_by="vllm")
    return worker


def problem(front, worker):
    return front.gateway.fleet.workers[worker.name].problem


FAILURES = {
    "full queue, as an event": (True, streaming(error_event(503), DONE)),
    "error event": (True, streaming(error_event(500), DONE)),
    "error after the role": (True, streaming(ROLE, error_event(500))),
    "death after the role": (True, streaming(ROLE)),
    "nothing but the end": (True, streaming(DONE)),
    "abort": (True, streaming(delta("", "abort"), DONE)),
    "error in a 200": (False, whole({"error": {"message": "broken"}})),
    "abort in a 200": (False, whole({"choices": [{"finish_reason": "abort"}]})),
    "lost model": (False, status(404, "The model `mock` does not exist.")),
    "changed key": (False, status(401)),
    "busy": (False, status(429)),
    "500": (True, status(500)),
}


@pytest.mark.parametrize("name", FAILURES)
async def test_a_worker_that_fails_fast_loses_no_request_and_attracts_none(name):
    async def slowly(request, body):
        await asyncio.sleep(0.03)
        return await good.answer(request, body)

    async def user(number):
        return [await front.post(chat(f"{number} {n}", stream=stream)) for n in range(10)]

    stream, failure = FAILURES[name]
    async with MockWorker(failure) as bad, MockWorker(slowly) as good:
        async with gateway(bad, good) as front:
            replies = [r for each in await asyncio.gather(*map(user, range(4))) for r in each]
    assert {(r.status_code, r.headers["x-prefixgate-worker"]) for r in replies} == {
        (200, good.name)
    }
    assert not any(
        "broken" in reply.text or "assistant" in reply.text * stream for reply in replies
    )
    assert 0 < len(bad.bodies) <= 10


async def test_more_failing_workers_than_attempts_soon_stop_mattering():
    async with MockWorker(status(500)) as bad, MockWorker() as good:
        alike = [{"url": bad.url, "name": f"bad-{n}"} for n in range(5)]
        async with gateway(*alike, good) as front:
            statuses = [(await front.post(chat(str(n)))).status_code for n in range(20)]
    assert statuses.count(500) <= 5


async def test_a_requests_own_error_in_a_stream_gets_its_status_and_no_retry():
    async with MockWorker(streaming(error_event(400))) as a, MockWorker(a.behaviour) as b:
        async with gateway(a, b) as front:
            reply = await front.post(chat("hi", stream=True))
    assert (reply.status_code, reply.json()["error"]["message"]) == (400, "broken")
    assert len(a.bodies + b.bodies) == 1


async def caught(front, worker, stream):
    """Requests, of which some are on a worker that will not answer them."""
    requests = []
    while not worker.active:
        requests.append(asyncio.create_task(front.post(chat(str(len(requests)), stream=stream))))
        await asyncio.sleep(0.01)
    return asyncio.gather(*requests)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_deadlocked_workers_requests_move_and_it_returns_when_it_recovers(stream):
    async with MockWorker(hanging) as a, MockWorker() as b, gateway(a, b, **QUICK) as front:
        replies = await (await caught(front, a, stream))
        assert {reply.headers["x-prefixgate-worker"] for reply in replies} == {b.name}
        assert "stuck" in problem(front, a)
        a.behaviour = None
        await eventually(lambda: not problem(front, a) and front.is_idle())


async def test_requests_move_once_a_frozen_worker_has_missed_its_probes():
    health = {"interval": 0.02, "timeout": 0.1}
    async with MockWorker(hanging) as a, MockWorker() as b, gateway(a, b, health=health) as front:
        replies = await caught(front, a, False)
        a.routes["/health"] = lambda request: hanging(request, None)
        async with asyncio.timeout(5):
            assert {reply.status_code for reply in await replies} == {200}


async def test_a_worker_that_shuts_down_gracefully_finishes_its_requests():
    async with MockWorker() as a, MockWorker() as b, gateway(a, b, **QUICK) as front:
        a.gate.clear()
        replies = await caught(front, a, False)
        a.routes["/health"] = lambda request: close(request)
        await next(iter(a._runner.sites)).stop()
        await eventually(lambda: problem(front, a))
        await asyncio.sleep(1)
        a.gate.set()
        assert a.name in {reply.headers["x-prefixgate-worker"] for reply in await replies}


async def close(request):
    request.transport.close()
    return web.Response()


@pytest.mark.parametrize("how", ["answers a canary", "counts tokens", "is like the rest"])
async def test_a_slow_worker_is_left_alone(how):
    async def slowly(request, body):
        await asyncio.sleep(0 if how == "answers a canary" and "max_tokens" in body else 1.5)
        return await a.answer(request, body)

    tokens = count(step=how == "counts tokens")
    a = vllm(slowly, lambda: f"vllm:generation_tokens_total {next(tokens)}")
    b = vllm(slowly if how == "is like the rest" else None)
    async with a, b, gateway(a, b, **QUICK) as front:
        await asyncio.sleep(0.1)
        replies = await (await caught(front, a, False))
        assert a.name in {reply.headers["x-prefixgate-worker"] for reply in replies}
        assert not problem(front, a)


async def test_servers_that_do_one_thing_at_a_time_lose_no_request():
    def serial():
        async def in_turn(request, body):
            async with turn:
                await asyncio.sleep(0 if "max_tokens" in body else 1)
                return await worker.answer(request, body)

        turn, worker = asyncio.Lock(), MockWorker(in_turn)
        return worker

    async with serial() as a, serial() as b, serial() as c, gateway(a, b, c, **QUICK) as front:
        assert (await front.post(chat("hi"))).status_code == 200


@pytest.mark.parametrize("computes", [True, False])
async def test_a_silent_stream_lasts_while_its_engine_computes(computes):
    async def buffering(request, body):
        response = await open_stream(request)
        await response.write(delta("a"))
        await asyncio.sleep(1)
        await response.write(delta("b", "stop") + DONE)
        return response

    tokens = count(step=computes)
    page = "vllm:num_requests_running 1\nvllm:generation_tokens_total {}"
    async with vllm(buffering, lambda: page.format(next(tokens))) as worker:
        async with gateway(worker, timeouts={"idle": 0.3}) as front:
            reply = await front.post(chat("hi", stream=True))
    assert (reply.content.endswith(DONE), "went silent" in reply.text) == (computes, not computes)


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-1", "1e300"])
async def test_a_senseless_gauge_ends_neither_probing_nor_service(value):
    names = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
    page = "\n".join(f"vllm:{name} {value}" for name in names)
    async with vllm(metrics=lambda: page) as worker, gateway(worker) as front:
        assert await front.worker_for(chat("hi")) == worker.name
        page = 'vllm:engine_sleep_state{engine="0",sleep_state="weights_offloaded"} 1.0'
        await eventually(lambda: problem(front, worker) == "it is asleep")


@pytest.mark.parametrize("order", [1, -1])
async def test_each_worker_gets_only_what_fits_its_context(order):
    def completion(tokens, output):
        return {"model": "mock", "prompt": [next(firsts)] * tokens, "max_tokens": output}

    async def workers_for(*size):
        posts = [front.http.post("/v1/completions", json=completion(*size)) for _ in range(20)]
        return {reply.headers["x-prefixgate-worker"] for reply in await asyncio.gather(*posts)}

    firsts = count()
    async with MockWorker(max_model_len=32_768) as large, MockWorker(max_model_len=4096) as small:
        async with gateway(*[large, small][::order]) as front:
            assert await workers_for(6000, 1) == await workers_for(100, 5000) == {large.name}
            while small.name not in await workers_for(100, 1):
                pass  # One burst may well go to whichever worker has seemed faster.
            assert (await front.openai.models.retrieve("mock")).max_model_len == 32_768
            await large.__aexit__()
            await eventually(lambda: problem(front, large))
            reply = await front.http.post("/v1/completions", json=completion(6000, 1))
            assert (reply.status_code, reply.json()["error"]["code"]) == (503, "no_worker")


async def test_a_prompt_that_proves_too_long_goes_to_a_longer_context():
    async with MockWorker(status(400, "too long"), max_model_len=4096) as small:
        async with MockWorker() as large, gateway(small, large) as front:
            assert {await front.worker_for(chat(str(n))) for n in range(20)} == {large.name}
            assert small.bodies and not problem(front, small)


async def test_an_unsupported_image_does_not_make_workers_lack_the_api():
    async def no_svg(request, body):
        if "svg" in str(body):
            return await status(501, "Only base64 data URLs are supported.")(request, body)
        return web.json_response({"id": "r", "output": []})

    async with MockWorker(no_svg) as a, MockWorker(no_svg) as b, gateway(a, b) as front:
        for _ in range(4):
            reply = await front.http.post("/v1/responses", json={"model": "mock", "input": "svg"})
            assert (reply.status_code, "base64" in reply.text) == (501, True)
        workers = front.gateway.fleet.workers.values()
        assert all(worker.serves("/v1/responses") and not worker.problem for worker in workers)
