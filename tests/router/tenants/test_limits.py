"""What a tenant may spend."""

import asyncio

import pytest
from aiohttp import web

from router.protocol.errors import ApiError
from router.settings.gateway import Settings
from router.tenants.directory import Directory
from router.tenants.tenant import Spending
from tests.mocks import MockWorker, chat, gateway, usage
from tests.router.callers import caller, key, tenant
from tests.support import eventually


def directory(**limits):
    tenants = Directory(Settings(tenants=[tenant("a", **limits)]), lambda: 0.0)
    return tenants, tenants.tenants["a"]


def wait_asked(account, now):
    with pytest.raises(ApiError) as refusal:
        account.admit(now)
    assert refusal.value.status == 429
    return refusal.value.retry_after


def test_requests_refill_evenly_and_idle_time_saves_only_a_minutes_worth():
    _, account = directory(requests_per_minute=6)
    for now in (0, 1000):
        for _ in range(6):
            account.admit(now)
        assert wait_asked(account, now) == 10
        account.admit(now + 10)
        assert wait_asked(account, now + 15) == 5


def test_a_long_answer_is_charged_when_it_ends():
    _, account = directory(tokens_per_minute=600)
    account.admit(0)
    account.spend(1199, 500)
    assert wait_asked(account, 500) == 60
    account.admit(560)


def test_other_gateways_count_until_they_fall_silent():
    tenants, account = directory(max_concurrency=2, requests_per_minute=6)
    tenants.hear({"other": {"a": Spending(2, 1000)}})
    assert wait_asked(account, 0) == 1
    tenants.hear({})
    account.admit(0)
    tenants.hear({"other": {}})
    tenants.hear({"other": {"a": Spending(0, 5)}})
    assert wait_asked(account, 0) == 10


def test_totals_that_start_again_elsewhere_refund_nothing():
    tenants, account = directory(requests_per_minute=6)
    for requests in (0, 5, 1):
        tenants.hear({"other": {"a": Spending(0, requests)}})
    assert wait_asked(account, 0) == 10


def test_a_reload_keeps_what_was_spent():
    tenants, account = directory(requests_per_minute=1)
    account.admit(0)
    tenants.configure(Settings(tenants=[tenant("a", requests_per_minute=1), tenant("b")]))
    assert wait_asked(tenants.authenticate(key("a").encode()), 0) == 60


@pytest.mark.parametrize("limit", [{"requests_per_minute": 1}, {"tokens_per_minute": 100}])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_limit_refuses_only_its_own_tenant(limit, stream):
    tenants = [tenant("a", **limit), tenant("b", **limit)]
    async with MockWorker() as worker, gateway(worker, tenants=tenants) as front:
        worker.usage = usage(output=500)
        body = chat("hi", stream=stream)
        first, second, other = [await front.post(body, headers=caller(name)) for name in "aab"]
    assert [reply.status_code for reply in (first, second, other)] == [200, 429, 200]
    assert second.json()["error"]["code"] == "rate_limit_exceeded"
    assert int(second.headers["retry-after"]) > 0
    assert len(worker.bodies) == 2


async def test_a_slot_is_freed_however_its_request_ends():
    tenants = [tenant("a", max_concurrency=1)]
    async with MockWorker() as worker, gateway(worker, tenants=tenants) as front:
        front.http.headers.update(caller("a"))
        assert (await front.http.post("/v1/completions", content=b"{")).status_code == 400
        worker.gate.clear()
        async with front.stream(chat("hi")) as stream:
            assert stream.status_code == 200
            assert (await front.post(chat("hi"))).status_code == 429
        await eventually(front.is_idle)
        worker.gate.set()
        assert [(await front.post(chat("hi"))).status_code for _ in range(2)] == [200, 200]


async def test_a_trickled_body_loses_its_slot_and_its_connection():
    async def trickle():
        while True:
            writer.write(b" ")
            await asyncio.sleep(0.02)

    settings = {"tenants": [tenant("a", max_concurrency=1)], "timeouts": {"body": 0.3}}
    async with MockWorker() as worker, gateway(worker, **settings) as front:
        reader, writer = await asyncio.open_connection("127.0.0.1", front.http.base_url.port)
        head = f"host: gateway\r\nx-api-key: {key('a')}\r\ncontent-length: 100000"
        writer.write(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n".encode())
        trickling = asyncio.create_task(trickle())
        reply = await reader.readuntil(b"request_timeout")
        trickling.cancel()
        writer.close()
        assert reply.startswith(b"HTTP/1.1 408") and b"connection: close" in reply
        assert await front.worker_for(chat("hi"), headers=caller("a")) == worker.name


async def test_priority_is_capped_and_kept_from_the_engine(monkeypatch):
    tenants = [tenant("a", max_priority=3)]
    async with MockWorker() as worker, gateway(worker, tenants=tenants) as front:
        pool, seen = front.gateway.scheduler.pools["mock"], []
        submit = pool.submit
        monkeypatch.setattr(pool, "submit", lambda j, f: seen.append(j.priority) or submit(j, f))
        for asked in ("99", "2", "-5", "high"):
            headers = caller("a") | {"x-prefixgate-priority": asked}
            reply = await front.post(chat("hi", priority=-100), headers=headers)
    assert (seen, reply.status_code) == ([3, 2, -5], 400)
    assert worker.bodies == [chat("hi")] * 3


@pytest.mark.parametrize(
    ("path", "body", "told", "charged"),
    [
        ("/v1/completions", {"prompt": ["a", *["long " * 8000] * 10]}, usage(100_000), 100_002),
        ("/v1/completions", {"prompt": "long " * 8000}, usage(10), 12),
        ("/v1/responses", {"input": "a"}, {"input_tokens": 8000, "output_tokens": 562}, 8562),
        ("/v1/rerank", {"query": "a"}, {"total_tokens": 700}, 700),
        ("/v1/messages/count_tokens", chat("long " * 8000), None, 0),
        ("/tokenize", chat("long " * 8000), usage(8000), 0),
    ],
)
async def test_a_tenant_is_charged_what_the_worker_reports(path, body, told, charged):
    tenants = [tenant("a", tokens_per_minute=1000)]
    async with MockWorker() as worker, gateway(worker, tenants=tenants) as front:
        worker.usage = told
        assert (await front.http.post(path, json=body, headers=caller("a"))).status_code == 200
        assert front.gateway.tenants.tenants["a"].spending.tokens == charged
        later = await front.post(chat("hi"), headers=caller("a"))
        assert later.status_code == (429 if charged > 1000 else 200)
        assert (await front.http.post("/tokenize", json={}, headers=caller("a"))).status_code == 200


async def test_a_burst_overdraws_by_one_request_and_a_failure_costs_nothing():
    body, tenants = {"prompt": ["a", "long " * 8000]}, [tenant("a", tokens_per_minute=1000)]
    async with MockWorker() as worker, gateway(worker, tenants=tenants) as front:
        worker.behaviour = failing_slowly
        posts = [front.http.post("/v1/completions", json=body, headers=caller("a")) for _ in "1234"]
        assert sorted(r.status_code for r in await asyncio.gather(*posts)) == [429, 429, 429, 500]
        assert front.gateway.tenants.tenants["a"].spending.tokens == 0


async def failing_slowly(request, body):
    await asyncio.sleep(0.5)
    return web.Response(status=500)
