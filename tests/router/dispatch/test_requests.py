"""What clients send and get back, with workers that behave."""

import asyncio

import pytest
from aiohttp import web

from tests.mocks import DONE, MockWorker, chat, delta, gateway, open_stream, usage
from tests.support import eventually, free_port

LONG = "A long shared opening. " * 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("reported", "expected"),
    [
        (usage(cached=512), 512),
        (usage(cached=0), 0),
        (usage(cached=5000), 1000),
        (usage(cached=None) | {"prompt_tokens_details": None}, None),
        (usage(cached=None), None),
    ],
)
async def test_the_cached_count_is_the_workers_or_a_marked_estimate(stream, reported, expected):
    async with MockWorker() as worker, gateway(worker) as front:
        await front.post(chat(LONG))
        worker.usage = reported
        answer = await front.openai.chat.completions.create(**chat(LONG), stream=stream)
        got = ([chunk async for chunk in answer][-1] if stream else answer).usage
    if expected is None:
        assert 900 < got.prefix_cached_tokens <= 1000
        assert got.prefix_cached_tokens_estimated is True
        assert got.prompt_tokens_details is None
    else:
        assert got.prefix_cached_tokens == expected
        assert "prefix_cached_tokens_estimated" not in got.model_extra


async def test_a_worker_without_usage_gets_a_marked_estimate():
    async def bare(request, body):
        response = await open_stream(request)
        await response.write(delta("a") + delta("b", "stop") + DONE)
        return response

    async with MockWorker(bare) as worker, gateway(worker) as front:
        answer = await front.openai.chat.completions.create(**chat(LONG), stream=True)
        got = [chunk async for chunk in answer][-1].usage
    assert (got.completion_tokens, got.prefix_cached_tokens, got.usage_estimated) == (2, 0, True)


async def test_unknown_fields_pass_both_ways():
    body = chat("hi", novel={"big": 2**70, "x": 1.0})
    body["messages"][0]["novel"] = 1
    streamed = body | {"stream": True, "stream_options": {"novel": 2}}
    async with MockWorker() as worker, gateway(worker) as front:
        response = await front.post(body, headers={"x-request-id": "r-1", "authorization": "k"})
        await front.post(streamed)
    asked = {"stream_options": {"novel": 2, "include_usage": True}}
    assert worker.bodies == [body, streamed | asked]
    assert response.json()["novel"] == [1.5]
    assert response.headers["x-request-id"] == worker.headers[0]["x-request-id"] == "r-1"
    assert response.headers["x-prefixgate-worker"] == worker.name
    assert "authorization" not in worker.headers[0]


@pytest.mark.parametrize(
    ("path", "content", "status", "words"),
    [
        ("/v1/completions", b'{"model": ', 400, "not a JSON object"),
        ("/v1/completions", b"[]", 400, "not a JSON object"),
        ("/v1/completions", b'{"a":"\xff"}', 400, "not a JSON object"),
        ("/v1/completions", b'{"a":' + b"[" * 500_000, 400, "nested too deeply"),
        ("/v1/completions", b'{"model": 3}', 400, "must be a string"),
        ("/v1/completions", b'{"model": "other"}', 404, "Served: mock"),
        ("/v1/completions", b'{"prompt": [' + b"1," * 300_000 + b"1]}", 400, "200000 tokens"),
        ("/v1/completions", b" " * 1_000_001, 413, "1000000 bytes"),
        ("/v2/nothing", b"{}", 404, "no route"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_bad_input_gets_an_error_that_names_the_cause(path, content, status, words):
    async with MockWorker() as worker, gateway(worker, limits={"body_bytes": 10**6}) as front:
        response = await front.http.post(path, content=content)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]
    assert not worker.bodies


async def test_a_workers_refusal_is_passed_on_and_its_prompt_is_not_kept():
    async def refuse(request, body):
        return web.Response(status=400, body=b'{"why": 1}', content_type="application/json")

    async with MockWorker(refuse) as worker, gateway(worker) as front:
        response = await front.post(chat(LONG, stream=True))
        assert not front.gateway.tree.root.children
    assert (response.status_code, response.content) == (400, b'{"why": 1}')
    assert response.headers["content-type"] == "application/json"


async def test_it_starts_without_its_worker_and_adopts_it_later():
    worker = MockWorker()
    worker.port = free_port()
    async with gateway(worker) as front:
        assert (await front.http.get("/health")).status_code == 200
        assert (await front.http.get("/ready")).status_code == 503
        refused = await front.post(chat("hi"))
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        async with worker:
            await eventually(lambda: front.gateway.fleet.ready)
            assert await front.worker_for(chat("hi")) == worker.name
            assert [model.id async for model in front.openai.models.list()] == ["mock"]


async def test_a_worker_that_tells_nothing_gets_traffic():
    async with MockWorker(model=None) as worker, gateway(worker) as front:
        assert await front.worker_for(chat("hi", model="anything")) == worker.name
        assert "anything" not in (await front.http.get("/metrics")).text


async def test_without_a_tokenizer_chats_still_return_to_their_worker(caplog):
    async with MockWorker() as a, MockWorker() as b, gateway(a, b) as front:
        openings = [f"Chat {number}. {LONG}" for number in range(16)]
        first = [await front.worker_for(chat(text)) for text in openings]
        later = [await front.worker_for(chat(text, "ab", "Go on.")) for text in openings]
        metrics = (await front.http.get("/metrics")).text
    assert later == first
    assert set(first) == {a.name, b.name}
    assert "routing hashes text" in caplog.text
    assert f'why="text_hashes",worker="{a.name}"}} {len(a.bodies)}.0' in metrics


async def test_no_hidden_limit_holds_streams_back():
    async with MockWorker() as worker, gateway(worker, policy="least-load") as front:
        worker.gate.clear()
        streams = asyncio.gather(*(front.post(chat("hi", stream=True)) for _ in range(500)))
        await eventually(lambda: worker.active == 500, 60)
        worker.gate.set()
        assert all(response.content.endswith(DONE) for response in await streams)
