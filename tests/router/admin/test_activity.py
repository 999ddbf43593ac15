"""The figures behind the live page."""

import asyncio
import math

import pytest
import redis
from hypothesis import given, settings
from hypothesis import strategies as st

from router.accounting import activity
from router.accounting.activity import TTFT_STEP, Period
from router.admin.live.branches import largest_branches
from router.index.tree import PrefixTree
from router.tokenizer.blocks import BlockHasher, pack_tokens
from tests.mocks import MockWorker, chat, gateway, usage
from tests.router.callers import LONG
from tests.support import RedisServer, eventually


@pytest.fixture(autouse=True)
def quick_pulses(monkeypatch):
    monkeypatch.setattr(activity, "INTERVAL", 0.02)


async def seen_by(front, requests):
    async def view():
        answer = (await front.http.get("/admin/activity")).json()
        return answer["totals"]["requests"] == requests and answer

    return await eventually(view)


async def test_any_gateway_shows_all_traffic_once_and_its_own_without_redis(tmp_path):
    with RedisServer(tmp_path) as server:
        shared = {"redis": {"url": server.url}, "usage": {"block_hashes": True}}
        async with MockWorker() as worker, gateway(worker, **shared) as first:
            worker.usage = usage(1000, 250)
            for _ in range(3):
                await first.post(chat(LONG, stream=True))
            async with gateway(worker, **shared) as later:
                await later.post(chat(LONG, model="absent"))
                for front in (first, later, first):
                    view = await seen_by(front, 4)
                    totals = view["totals"]
                    assert (totals["failed"], totals["prompt"], totals["cached"]) == (1, 3000, 750)
                    assert view["by_worker"][worker.name]["requests"] == 3
                    reasons = [decision["reason"] for decision in view["decisions"]]
                    assert reasons == [None, "match", "match", "cold"]
                    assert totals["ttft_p50"] > 0 and "blocks" not in view["decisions"][1]
            server.stop()
            await first.post(chat(LONG))
            await seen_by(first, 5)


async def test_pulses_leave_redis_as_they_age(tmp_path, monkeypatch):
    monkeypatch.setattr(activity, "WINDOW", 1)
    key = "prefixgate:v1:{default}:pulses"
    with RedisServer(tmp_path) as server:
        client = redis.Redis("127.0.0.1", server.port)
        async with MockWorker() as worker, gateway(worker, redis={"url": server.url}) as front:
            await front.post(chat("hi"))
            [(oldest, _)] = await eventually(lambda: client.xrange(key))
            while client.xrange(key, oldest, oldest):
                await front.post(chat("hi"))
                await asyncio.sleep(0.05)
            await eventually(lambda: client.exists(key))
            await eventually(lambda: not client.exists(key))


def test_percentiles_are_within_a_bucket():
    times = [n / 100 for n in range(1, 1001)]
    period = Period()
    for seconds in times:
        period.add(Period(ttfts={round(math.log(seconds, TTFT_STEP)): 1}))
    assert [period.ttft(0.5), period.ttft(0.99)] == pytest.approx([5, 9.9], rel=0.03)
    assert Period().ttft(0.5) is None


@settings(max_examples=60)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple), max_size=15))
def test_branches_count_the_prompts_through_them(prompts):
    def hashes(tokens):
        return hasher.chain(hasher.root(), pack_tokens(tokens))

    hasher, tree = BlockHasher(1), PrefixTree(1000)
    for number, prompt in enumerate(prompts):
        tree.store(tree.shelf(f"w{number % 2}"), hashes(prompt), 0, number)
    ends = {p for p in prompts if not any(q != p and q[: len(p)] == p for q in prompts)}
    branches = asyncio.run(largest_branches(tree.root, 1, 1000))
    for branch in branches:
        through = [p for p in ends if hashes(p[: branch.end])[-8:].hex().startswith(branch.name)]
        assert branch.prompts == len(through) > 1
    distinct = {prompt[:end] for prompt in ends for end in range(1, len(prompt) + 1)}
    spared = sum((branch.end - branch.start) * (branch.prompts - 1) for branch in branches)
    assert spared == sum(map(len, ends)) - len(distinct)
