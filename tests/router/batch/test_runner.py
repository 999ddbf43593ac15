import asyncio

import pytest
from aiohttp import web

from router.frontends.batch.lines import scan
from router.frontends.batch.runner import run_batch
from router.frontends.batch.sender import Sender
from router.settings.gateway import Settings
from tests.batches import grouped, request, write
from tests.mocks import MockWorker, chat, gateway, usage


async def run(front, tmp_path, requests, key=b"", **options):
    path, results = write(tmp_path / "in", requests), {}

    async def keep(line, result):
        assert line.custom_id == result["custom_id"] not in results
        results[line.custom_id] = result["response"]

    tenant = front.gateway.tenants.authenticate(key)
    async with asyncio.timeout(15):
        totals = await run_batch(front.gateway, path, scan(path).lines, tenant, keep, **options)
    return totals, results


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.01)


def group_of(body):
    return body["user"].split("-")[0]


@pytest.mark.parametrize("policy", ["prefix", "round-robin"])
async def test_each_prefix_is_computed_once_in_the_fleet(tmp_path, policy):
    def caching():
        cached = set()

        async def answer(_, body):
            counts = usage(cached=900 * (group_of(body) in cached))
            await asyncio.sleep(0.02)
            cached.add(group_of(body))
            return web.json_response({"usage": counts})

        return MockWorker(answer)

    async with caching() as a, caching() as b, gateway(a, b, policy=policy) as front:
        totals, results = await run(front, tmp_path, grouped(6, 4))
        told = [each["body"]["usage"]["prefix_cached_tokens"] for each in results.values()]
        assert sorted(told) == [0] * 6 + [900] * 18  # What was computed for a line is no hit.
        assert (totals.completed, totals.cached_tokens) == (24, 6 * 3 * 900)
        assert a.bodies and b.bodies and front.is_idle()


async def test_unsorted_keeps_file_order_and_never_streams(tmp_path, monkeypatch):
    monkeypatch.setattr("router.frontends.batch.runner.MOST_OPEN", 1)
    requests = [request(str(n), stream=True) for n in range(5)]
    async with MockWorker() as worker, gateway(worker) as front:
        _, results = await run(front, tmp_path, requests, sort=False)
    assert [body["user"] for body in worker.bodies] == list("01234")
    assert all(result["body"]["choices"] for result in results.values())


async def test_a_busy_worker_is_asked_again_and_a_refusal_is_a_result(tmp_path):
    async def busy_once(request, body):
        busy = len(worker.bodies) == 1
        return web.Response(status=429) if busy else await worker.answer(request, body)

    async with MockWorker(busy_once) as worker, gateway(worker) as front:
        _, results = await run(front, tmp_path, [request("a"), request("b", model="absent")])
    assert {name: one["status_code"] for name, one in results.items()} == {"a": 200, "b": 404}


async def test_a_tenants_limit_is_waited_for(tmp_path):
    tenants = [{"name": "t", "keys": [key := "k" * 32], "max_concurrency": 2}]
    async with MockWorker() as worker, gateway(worker, tenants=tenants, secret="s" * 32) as front:
        totals, _ = await run(front, tmp_path, map(request, "abcdef"), key.encode())
    assert (totals.completed, totals.failed) == (6, 0)


async def test_groups_move_when_their_worker_leaves(tmp_path):
    async with MockWorker() as a, MockWorker() as b, gateway(a, b) as front:
        a.gate.clear()
        batch = asyncio.create_task(run(front, tmp_path, grouped(4, 4)))
        await until(lambda: a.active)
        await a.__aexit__()
        totals, _ = await batch
    assert (totals.completed, totals.failed) == (16, 0)


async def test_a_batch_goes_on_when_its_models_last_worker_is_replaced(tmp_path):
    async with MockWorker() as old, MockWorker() as new, MockWorker(model="other") as other:
        async with gateway(old, other) as front:
            old.gate.clear()
            batch = asyncio.create_task(run(front, tmp_path, grouped(150, 2)))
            await until(lambda: old.active)
            front.gateway.reload(Settings(workers=[other.url]))
            old.gate.set()
            await until(lambda: old.name not in front.gateway.fleet.workers)
            front.gateway.reload(Settings(workers=[other.url, new.url]))
            totals, _ = await batch
    assert (totals.completed, totals.failed) == (300, 0) and new.bodies


async def test_interactive_requests_pass_a_batch_and_cancelling_ends_it(tmp_path):
    async def stall_batch(request, body):
        await asyncio.sleep(60 if "user" in body else 0)
        return await worker.answer(request, body)

    async with MockWorker(stall_batch) as worker, gateway(worker) as front:
        batch = asyncio.create_task(run(front, tmp_path, grouped(2, 4)))
        await until(lambda: worker.active)
        assert (await front.post(chat("hello"))).status_code == 200
        batch.cancel()
        await until(lambda: batch.done() and not worker.active)
        assert front.is_idle()


@pytest.mark.parametrize("repeats", [0, 20])
async def test_work_begins_before_all_are_hashed_if_none_share(tmp_path, monkeypatch, repeats):
    monkeypatch.setattr("router.frontends.batch.survey.SAMPLE", 2)
    async with MockWorker() as worker, gateway(worker) as front:
        preview, sent_by_then = Sender.preview, []

        async def watched(sender, line):
            sent_by_then.append(len(worker.bodies))
            await asyncio.sleep(0.01)
            return await preview(sender, line)

        monkeypatch.setattr(Sender, "preview", watched)
        rows = grouped(200, 1)
        rows += [row | {"custom_id": f"again {row['custom_id']}"} for row in rows[:repeats]]
        totals, results = await run(front, tmp_path, rows)
    assert totals.completed == len(results) == 200 + repeats
    assert repeats or sent_by_then[-1] > 0
