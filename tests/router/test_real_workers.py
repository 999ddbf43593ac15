"""The whole product: the official client, gateways, Redis and two torch workers."""

import contextlib

import httpx

from tests.mocks import gateway
from tests.support import MODEL, RedisServer, eventually, serving
from worker.api.server import create_app
from worker.settings import WorkerOptions

COMPUTED = "prefixgate_worker_prefilled_tokens_total"
GENERATED = "prefixgate_worker_generated_tokens_total"
TOPICS = ["tides", "bread", "chess", "bees", "glass", "trains"]


async def total(urls, metric):
    async with httpx.AsyncClient() as http:
        texts = [(await http.get(f"{url}/metrics")).text for url in urls]
    lines = [line for text in texts for line in text.splitlines()]
    return sum(float(line.split()[-1]) for line in lines if line.startswith(metric))


@contextlib.asynccontextmanager
async def settled_gateway(urls, redis):
    """A gateway tries each worker with a one-token request, which would spoil the counts."""
    before = await total(urls, GENERATED)

    async def tried():
        return await total(urls, GENERATED) == before + len(urls)

    async with gateway(*urls, redis=redis) as front:
        await eventually(tried, 60)
        yield front


async def take_turn(front, messages, urls, stream):
    before = await total(urls, COMPUTED)
    worker, usage = await front.take_turn(messages, stream, MODEL, temperature=0)
    computed = await total(urls, COMPUTED) - before
    assert usage.prefix_cached_tokens == usage.prompt_tokens - computed
    return worker, usage


async def test_later_turns_return_to_their_worker_through_any_gateway(tmp_path):
    chats = [[{"role": "user", "content": f"Tell me about {t}, please. " * 20}] for t in TOPICS]
    options = WorkerOptions(model=MODEL, cache_tokens=8192)
    async with contextlib.AsyncExitStack() as stack:
        redis = {"url": stack.enter_context(RedisServer(tmp_path)).url}
        urls = [await stack.enter_async_context(serving(create_app(options))) for _ in range(2)]
        async with settled_gateway(urls, redis) as front:
            turns = [[await take_turn(front, c, urls, s) for c in chats] for s in (False, True)]
            status = (await front.http.get("/admin/status")).json()
            assert [worker["ranks"][0]["view"] for worker in status["workers"]] == ["exact"] * 2
            assert "prefixgate_routing_doubts_total{" not in (await front.http.get("/metrics")).text
        async with settled_gateway(urls, redis) as front:
            turns.append([await take_turn(front, c, urls, False) for c in chats])
    for (first, cold), (second, warm), (third, warmer) in zip(*turns, strict=True):
        assert first == second == third
        assert warm.prefix_cached_tokens > cold.prompt_tokens - 16
        assert warmer.prefix_cached_tokens > warm.prompt_tokens - 16
