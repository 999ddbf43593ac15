"""What holds across gateways besides the tree: limits, admin overrides and bounded memory."""

import asyncio
import contextlib
import gc
import sys
from types import FunctionType, ModuleType

import pytest
import redis

from tests.mocks import MockWorker, chat, gateway
from tests.support import RedisServer, eventually

KEY, ADMIN = "tenant-key", "admin-key"
AS_TENANT, AS_ADMIN = ({"headers": {"x-api-key": key}} for key in (KEY, ADMIN))
PREFIX = "prefixgate:v1:{default}:"


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@contextlib.asynccontextmanager
async def replicas(server, *workers, **settings):
    settings |= {"redis": {"url": server.url}, "admin_key": ADMIN}
    async with gateway(*workers, **settings) as first, gateway(*workers, **settings) as second:
        await eventually(lambda: all(f.gateway.scheduler.queued_elsewhere for f in (first, second)))
        yield first, second


def limited(**limits):
    return [{"name": "team", "keys": [KEY], **limits}]


async def status_of(front):
    return (await front.post(chat("Hello"), **AS_TENANT)).status_code


async def test_gateways_split_a_limit_while_redis_is_away(server):
    async with (
        MockWorker(model=None) as worker,
        replicas(server, worker, tenants=limited(requests_per_minute=10)) as fronts,
    ):
        server.stop()
        await eventually(lambda: not any(front.gateway.sync.connected for front in fronts))
        assert [await status_of(front) for front in fronts * 10].count(200) == 10
        server.start()
        await eventually(lambda: all(f.gateway.tenants.tenants["team"].split == 1 for f in fronts))


async def test_a_rate_limit_holds_across_gateways(server):
    async with (
        MockWorker(model=None) as worker,
        replicas(server, worker, tenants=limited(requests_per_minute=3)) as (first, second),
    ):
        assert [await status_of(first) for _ in range(2)] == [200, 200]
        worker.gate.clear()
        third = asyncio.create_task(status_of(first))
        await eventually(second.load)
        worker.gate.set()
        assert [await third, await status_of(second)] == [200, 429]


async def test_a_concurrency_limit_holds_across_gateways(server):
    async with (
        MockWorker(model=None) as worker,
        replicas(server, worker, tenants=limited(max_concurrency=2)) as (first, second),
    ):
        worker.gate.clear()
        running = asyncio.gather(status_of(first), status_of(first))
        await eventually(lambda: second.load() == 2)
        assert await status_of(second) == 429
        worker.gate.set()
        assert await running == [200, 200]
        await eventually(second.is_idle)
        assert await status_of(second) == 200


async def test_admin_orders_reach_running_and_later_gateways(server):
    async with (
        MockWorker(model=None) as old,
        MockWorker(model=None) as new,
        replicas(server, old) as (first, second),
    ):
        await first.http.post("/admin/workers", json={"url": new.url}, **AS_ADMIN)
        await second.http.delete(f"/admin/workers/{old.name}", **AS_ADMIN)
        async with gateway(old, redis={"url": server.url}) as later:
            for front in (first, second, later):
                fleet = front.gateway.fleet
                await eventually(lambda f=fleet: list(f.workers) == [new.name] and f.ready)
                assert await front.worker_for(chat("Hello")) == new.name


def weight(*roots):
    """The bytes of every object that the roots keep alive."""
    seen, pending = {}, list(roots)
    while pending:
        item = pending.pop()
        if id(item) not in seen and not isinstance(item, type | ModuleType | FunctionType):
            seen[id(item)] = item
            pending += gc.get_referents(item)
    return sum(map(sys.getsizeof, seen.values()))


async def test_memory_levels_off_while_prompts_and_workers_change(server, monkeypatch):
    # The policy's history and the feed have bounds of their own, scaled down with the cache.
    monkeypatch.setattr("router.scheduling.reuse.REMEMBERED", 100)
    monkeypatch.setattr("router.scheduling.reuse.REFRESH", 10)
    monkeypatch.setattr("router.replication.sync.SAVE_INTERVAL", 0.01)
    monkeypatch.setattr("router.accounting.activity.INTERVAL", 3600)  # See test_activity.
    client, samples = redis.Redis("127.0.0.1", server.port), []
    settings = {"tree": {"default_cache_tokens": 8000}, "limits": {"tokenizer_cache_bytes": 2**16}}
    async with MockWorker(model=None) as worker, replicas(server, **settings) as fronts:
        for turn in range(10):
            name = f"worker-{turn}"
            order = {"url": worker.url, "name": name}
            await fronts[0].http.post("/admin/workers", json=order, **AS_ADMIN)
            await eventually(lambda: all(front.gateway.fleet.ready for front in fronts))
            for number in range(40):  # 1,000 tokens each: five times the cache in each turn.
                await fronts[number % 2].worker_for(chat(f"{turn}.{number:02} a b c d" * 350))
            # The feed is counted, not weighed: timing decides how much its last entry holds.
            await eventually(lambda: client.xlen(PREFIX + "feed") <= 1)
            keys = [key for key in client.keys("*") if not key.endswith(b"feed")]
            for front in fronts:  # As each does every ten seconds.
                front.gateway.scheduler.forget_idle(3600)
            stored = sum(client.memory_usage(key, samples=0) for key in keys)
            held = weight(*(front.gateway.scheduler for front in fronts))
            samples.append((client.dbsize(), stored, held))
            await fronts[0].http.delete(f"/admin/workers/{name}", **AS_ADMIN)
            await eventually(lambda: not any(front.gateway.fleet.workers for front in fronts))
        await eventually(lambda: client.hgetall(PREFIX + "tree") == {b"workers": b"\x80"})
    for measure in zip(*samples, strict=True):
        assert max(measure[5:]) < 1.25 * max(measure[:5]), samples
