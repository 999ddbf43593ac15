"""What an operator is told of single requests, and of workers that are in trouble."""

import asyncio

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from router.accounting import activity
from router.admin.live.requests import find_requests, stages
from router.fleet import worker as fleet_worker
from tests.mocks import MockWorker, chat, gateway, usage
from tests.records import record
from tests.router.callers import LONG
from tests.router.fleet_model import Rig, prompt, unique
from tests.support import RedisServer, eventually

DOCUMENT = prompt(system=500, doc=8000)


def miss_of(rig, text, only=""):
    return tuple(rig.submit(text, only).reservation.miss)


@pytest.mark.parametrize("policy", ["prefix", "round-robin"])
def test_each_kind_of_miss_is_named(policy):
    def warmed():
        rig = Rig(policy, cache_tokens=20_000)
        rig.serve(DOCUMENT, only="A")
        return rig

    assert miss_of(warmed(), unique(3000)) == ("new", None)
    assert miss_of(warmed(), prompt(system=500, doc=8000, turn=900), "A") == ("new", None)
    assert miss_of(warmed(), prompt(system=500, time=100, doc=8000), "A") == ("diverged", 500)
    assert miss_of(warmed(), DOCUMENT, "B") == ("holder_busy", None)
    (rig := warmed()).keep_in_service("BC")
    assert miss_of(rig, DOCUMENT) == ("holder_down", None)
    (rig := warmed()).serve(unique(19_000), only="A")
    assert miss_of(rig, DOCUMENT) == ("evicted", None)


def test_a_trifling_hit_is_no_match():
    rig = Rig("prefix")
    rig.serve(prompt(template=100, one=900))
    assert rig.submit(prompt(template=100, other=35_000)).reservation.reason == "cold"


seconds = st.floats(0, 100)


@settings(max_examples=100)
@given(
    st.lists(seconds, min_size=4, max_size=4),
    st.lists(st.none() | seconds, min_size=3, max_size=3),
    st.booleans(),
)
def test_stages_add_up_to_the_duration(moments, told, streamed):
    held, sent, first, end = sorted(moments)
    times = dict(zip(("pull_time", "queue_time", "prefill_time"), told, strict=True))
    found = stages(
        record(held=held, sent=sent, ttft=first if streamed else None, duration=end, **times)
    )
    assert sum(time for _, time in found) == pytest.approx(end)
    assert min(time for _, time in found) >= 0


def test_slow_requests_misses_and_failures_are_listed():
    usual = {"prompt_tokens": 100, "cached_tokens": 90, "ttft": 0.1}
    odd = {"slow": {"ttft": 9}, "misses": {"cached_tokens": 10}, "failed": {"outcome": "error"}}
    records = [record(id=name, **usual | fields) for name, fields in odd.items()]
    records += [record(at, **usual) for at in range(100)]
    for listing in odd:
        assert find_requests([records], listing, "")[0]["id"] == listing


async def test_a_retried_request_is_told_alike_by_its_header_and_its_record():
    async def fail_slowly(request, body):
        first.behaviour = second.behaviour = None
        await asyncio.sleep(0.3)
        return web.Response(status=500)

    async with (
        MockWorker(fail_slowly) as first,
        MockWorker(fail_slowly) as second,
        gateway(first, second) as front,
    ):
        first.usage = second.usage = usage(1000, 0)
        answer = await front.post(chat(LONG, stream=True))
        query = {"id": answer.headers["x-request-id"]}
        (found,) = (await front.http.get("/admin/activity", params=query)).json()["decisions"]
    route = answer.headers["x-prefixgate-route"]
    assert route.startswith(found["reason"]) and route.endswith(f"held={found['held']:.3f}")
    assert found["attempts"] == 2 and dict(found["stages"])["Earlier attempts"] >= 0.3
    assert "new text" in found["explanation"]


async def test_any_gateway_finds_any_request_of_a_bounded_history(tmp_path, monkeypatch):
    monkeypatch.setattr(activity, "INTERVAL", 0.02)
    monkeypatch.setattr(activity, "HISTORY", 50)

    async def finds(front, name):
        return (await front.http.get("/admin/activity", params={"id": name})).json()["decisions"]

    with RedisServer(tmp_path) as server:
        shared = {"redis": {"url": server.url}}
        async with (
            MockWorker() as worker,
            gateway(worker, **shared) as first,
            gateway(worker, **shared) as other,
        ):
            for number in range(70):
                await first.post(chat("hi"), headers={"x-request-id": f"r{number}."})
            await eventually(lambda: finds(other, "r69."))
            for front in (first, other):
                assert await finds(front, "r30.") and not await finds(front, "r5.")


async def test_requests_that_wait_at_a_worker_are_counted_and_make_it_full(monkeypatch):
    monkeypatch.setattr(fleet_worker, "FULL_AFTER", 0.1)

    async def queued(request, body):
        await worker.gate.wait()
        return await worker.answer(request, body)

    async def status_once(state, waiting):
        status = (await front.http.get("/admin/status")).json()
        return (status["workers"][0]["state"], status["waiting"]) == (state, waiting) and status

    async with MockWorker(queued) as worker, gateway(worker) as front:
        up = await eventually(lambda: status_once("up", 0))
        worker.gate.clear()
        calls = asyncio.gather(*(front.post(chat(f"hi {n}", stream=True)) for n in range(5)))
        full = await eventually(lambda: status_once("full", 4))
        assert full["workers"][0]["since"] > up["workers"][0]["since"]
        worker.gate.set()
        await calls
        await eventually(lambda: status_once("up", 0))


async def test_the_base_urls_say_what_to_do_next():
    async with MockWorker() as worker, gateway(worker) as front:
        for path in ("/", "/v1"):
            assert "/admin/live" in (await front.http.get(path)).json()["error"]["message"]
        wrong = await front.http.get("/admin/activity?show=odd")
        assert wrong.status_code == 400 and "'slow'" in wrong.json()["error"]["message"]
