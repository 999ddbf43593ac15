"""A long new prompt leaves for its worker before all of it has been hashed."""

import asyncio

import pytest
from aiohttp import web

from router.tokenizer import remainder
from router.tokenizer.model import ModelTokenizer
from tests.mocks import MockWorker, chat, gateway
from tests.router.callers import caller, emulated, smollm, tenant
from tests.router.dispatch.test_other_apis import collect, messages, responses
from tests.router.fleet.test_engines import predicted
from tests.router.index.test_tree import audit
from tests.support import MODEL, RedisServer, eventually

DOCUMENT = "A long document that nobody has seen. " * 200 + "1234567890 " * 2000
"""Its end has far more tokens a byte than its start."""


@pytest.fixture(autouse=True)
def one_tokenizer(monkeypatch):
    tokenizer = smollm()
    monkeypatch.setattr(ModelTokenizer, "load", lambda *_: tokenizer)


@pytest.fixture
def hashing_waits_for_the_answer(monkeypatch):
    monkeypatch.setattr(remainder, "HEAD_START", 60)


def length(body):
    return len(smollm().chat_token_ids(body))


def worker(behaviour=None):
    mock = MockWorker(behaviour, root=MODEL)
    mock.usage = None
    return mock


def locked(front):
    return sum(shelf.claimed for shelf in front.gateway.tree.shelves.values()) * 16


@pytest.mark.usefixtures("hashing_waits_for_the_answer")
async def test_it_leaves_early_and_is_then_counted_and_matched_in_full():
    body, headers = chat(DOCUMENT), caller("a")
    async with worker() as one, gateway(one, tenants=[tenant("a")]) as front:
        one.gate.clear()
        request = asyncio.create_task(front.post(body, headers=headers))
        await eventually(lambda: one.bodies)
        assert one.bodies == [body] and 0 < locked(front) < 1000
        one.gate.set()
        counts = (await request).json()["usage"]
        assert counts["prompt_tokens"] == length(body)
        assert front.gateway.tenants.tenants["a"].spending.tokens == counts["total_tokens"]
        reply = await front.post(chat(DOCUMENT, "Yes.", "More."), headers=headers)
        assert f"chosen={length(body) // 16 * 16};" in reply.headers["x-prefixgate-route"]
        assert front.is_idle()
        audit(front.gateway.tree)


@pytest.mark.usefixtures("hashing_waits_for_the_answer")
async def test_a_stream_knows_the_whole_length_from_its_first_event():
    async with emulated() as url, gateway(url) as front:
        body = chat(DOCUMENT, max_tokens=3)
        stream = await front.openai.chat.completions.create(**body, stream=True)
        assert [chunk async for chunk in stream][-1].usage.prompt_tokens == length(body)
        body = chat("Another. " + DOCUMENT, max_tokens=3)
        first, *_, last = await collect(messages(front).create(**body, stream=True))
        assert (first.message.usage.input_tokens, last.type) == (length(body), "message_stop")


async def test_every_gateway_has_it_whole_while_it_runs(tmp_path):
    body = chat(DOCUMENT)
    with RedisServer(tmp_path) as server:
        async with (
            worker() as one,
            gateway(one, redis={"url": server.url}) as front,
            gateway(one, redis={"url": server.url}) as other,
        ):
            one.gate.clear()
            request = asyncio.create_task(front.post(body))
            await eventually(lambda: locked(front) == locked(other) == length(body) // 16 * 16)
            [target] = front.gateway.scheduler.targets.values()
            assert target.load.prefill == target.backlog.sent.tokens == length(body)
            one.gate.set()
            await request
            await eventually(other.is_idle)
            audit(other.gateway.tree)


async def test_questions_that_come_together_about_one_new_document_all_match_it():
    async with worker() as one, gateway(one) as front:
        asked = (predicted(front, chat(f"{DOCUMENT} {number}?")) for number in range(4))
        first, *others = sorted(await asyncio.gather(*asked))
    assert first == 0 and min(others) > length(chat(DOCUMENT)) - 32


@pytest.mark.usefixtures("hashing_waits_for_the_answer")
async def test_a_retry_has_the_whole_prompt_and_a_client_that_leaves_holds_nothing():
    async def fail_once(request, body):
        if len(one.bodies + two.bodies) == 1:
            request.transport.abort()
            return web.Response()
        return await one.answer(request, body)

    async with worker(fail_once) as one, worker(fail_once) as two, gateway(one, two) as front:
        await front.worker_for(chat(DOCUMENT))
        assert await predicted(front, chat(DOCUMENT)) > length(chat(DOCUMENT)) - 32
        one.gate.clear()
        request = asyncio.create_task(front.post(chat("Another. " + DOCUMENT)))
        await eventually(lambda: one.active or two.active)
        request.cancel()
        await eventually(front.is_idle)
        audit(front.gateway.tree)


async def test_one_that_has_to_wait_is_whole_when_it_starts():
    async with worker() as one, gateway({"url": one.url, "cache_tokens": 30_000}) as front:
        one.gate.clear()
        first = asyncio.create_task(front.post(chat("x " * 29_000)))
        await eventually(lambda: locked(front) > 29_000)
        second = asyncio.create_task(front.post(chat(DOCUMENT)))
        [pool] = [pool for pool in front.gateway.scheduler.pools.values() if pool.targets]
        await eventually(lambda: pool.queue and pool.queue.oldest.job.prompt.exact)
        one.gate.set()
        await asyncio.gather(first, second)
        assert await predicted(front, chat(DOCUMENT)) > length(chat(DOCUMENT)) - 32
        assert front.is_idle()


@pytest.mark.usefixtures("hashing_waits_for_the_answer")
async def test_other_policies_get_the_whole_prompt():
    async with worker() as one, gateway(one, policy="round-robin") as front:
        one.gate.clear()
        request = asyncio.create_task(front.post(chat(DOCUMENT)))
        await eventually(lambda: one.bodies)
        assert locked(front) == length(chat(DOCUMENT)) // 16 * 16
        one.gate.set()
        await request


async def test_a_chain_of_stored_responses_is_predicted_to_hit_while_it_starts_alike():
    async def store(request, body):
        counts = {"input_tokens": 2000 + 520 * len(one.bodies), "output_tokens": 20}
        return web.json_response({"id": f"r{len(one.bodies)}", "output": [], "usage": counts})

    async def ask(text, previous=None, instructions="Be brief. " * 100):
        fields = {"input": text, "previous_response_id": previous, "instructions": instructions}
        reply = await responses(front).with_raw_response.create(model="mock", **fields)
        reason, _, chosen, _ = reply.headers["x-prefixgate-route"].split("; ")
        routes.append((reason, int(chosen.removeprefix("chosen="))))
        return reply.parse().id

    routes, previous = [], None
    async with worker(store) as one, gateway(one) as front:
        for text in ("word " * 2200, "more " * 500, "again " * 500):
            previous = await ask(text, previous)
        await ask("Last.", previous, "Be different.")
    assert [reason for reason, _ in routes] == ["cold", "match", "match", "cold"]
    assert [chosen for _, chosen in routes] == pytest.approx([0, 2520, 3040, 0], abs=48)
