"""Responses, Messages and the calls routed by load, through the official clients."""

import json

import anthropic
import openai
import pytest
from aiohttp import web

from router.apis import CODECS
from router.tokenizer.dialect import Habits
from tests.mocks import MockWorker, gateway, open_stream

TEXT = "A long shared context. " * 200
ASK = {"model": "mock", "max_tokens": 4, "messages": [{"role": "user", "content": TEXT}]}
TENANTS = {"tenants": [{"name": n, "keys": [n * 24]} for n in "ab"], "secret": "s" * 32}


def response_events():
    usage = {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 900}}
    response = {"id": "resp_1", "output": [], "usage": usage | {"output_tokens": 2}}
    return response, [
        {"type": "response.created", "response": response | {"usage": None}},
        {"type": "response.output_text.delta", "delta": "a"},
        {"type": "response.completed", "response": response},
    ]


def message_events():
    usage = {"input_tokens": 100, "cache_read_input_tokens": 900, "output_tokens": 0}
    message = {"id": "m", "type": "message", "role": "assistant", "content": [], "usage": usage}
    return message, [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "a"}},
        {"type": "message_delta", "delta": {}, "usage": {"output_tokens": 2}},
        {"type": "message_stop"},
    ]


def agent_worker(cut=None):
    async def behaviour(request, body):
        whole, events = message_events() if "messages" in body else response_events()
        if not body.get("stream"):
            return web.json_response(whole)
        stream = await open_stream(request)
        for event in events[:cut]:
            await stream.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())
        return stream

    return MockWorker(behaviour)


async def no_route(request, body):
    return web.json_response({"detail": "Not Found"}, status=404)


def messages(front, key="a" * 24):
    return anthropic.AsyncAnthropic(base_url=front.url, api_key=key, max_retries=0).messages


def responses(front, key="a" * 24):
    return front.openai.with_options(api_key=key).responses


async def collect(stream):
    return [event async for event in await stream]


async def test_both_apis_share_a_prefix_and_report_cached_tokens():
    async with agent_worker() as one, agent_worker() as two, gateway(one, two) as front:
        message = await messages(front).create(**ASK)
        response = await responses(front).create(model="mock", input=TEXT)
        delta = (await collect(messages(front).create(**ASK, stream=True)))[-2]
        last = (await collect(responses(front).create(model="mock", input=TEXT, stream=True)))[-1]
        assert sorted([len(one.bodies), len(two.bodies)]) == [0, 4]
    for usage in (message.usage, delta.usage):
        assert usage.cache_read_input_tokens == usage.prefix_cached_tokens == 900
    for usage in (response.usage, last.response.usage):
        assert usage.input_tokens_details.cached_tokens == usage.prefix_cached_tokens == 900
    assert last.response.id == response.id


async def test_an_engine_without_salts_shows_no_hit_of_another_tenant():
    async with agent_worker() as worker, gateway(worker, **TENANTS) as front:
        start, *_, delta, _ = await collect(messages(front).create(**ASK, stream=True))
        response = await responses(front, "b" * 24).create(model="mock", input=TEXT)
    assert not any("cache_salt" in body for body in worker.bodies)
    for usage in (start.message.usage, delta.usage):
        assert (usage.input_tokens, usage.cache_read_input_tokens or 0) == (1000, 0)
    assert response.usage.input_tokens_details.cached_tokens == 0
    assert response.usage.prefix_cached_tokens == 0


@pytest.mark.parametrize("name", ["vllm", "sglang"])
async def test_engines_with_salts_keep_tenants_apart_on_both_apis(name):
    async def models(request):
        return web.json_response({"data": [{"id": "mock", "root": "/absent", "owned_by": name}]})

    async def server_info(request):
        return web.json_response({"model_path": "/absent"})

    worker = agent_worker()
    worker.routes = {"/v1/models": models, "/server_info": server_info}
    async with worker, gateway(worker, allow_shared_caches=False, **TENANTS) as front:
        usage = (await messages(front).create(**ASK)).usage
        await responses(front).create(model="mock", input=TEXT)
        await responses(front, "b" * 24).create(model="mock", input=TEXT)
    one, same, other = (body["cache_salt"] for body in worker.bodies if "cache_salt" in body)
    assert one == same != other
    assert (usage.input_tokens, usage.prefix_cached_tokens) == (100, 900)


async def test_a_response_continues_on_its_worker_through_any_replica_for_its_tenant():
    async with (
        agent_worker() as one,
        agent_worker() as two,
        gateway(one, two, **TENANTS) as front,
        gateway(two, one, **TENANTS) as replica,
    ):
        first = await responses(front).create(model="mock", input=TEXT)
        follow_up = {"model": "mock", "input": "More", "previous_response_id": first.id}
        for _ in range(3):
            await responses(replica).create(**follow_up)
        with pytest.raises(openai.NotFoundError, match="previous response is unknown"):
            await responses(replica, "b" * 24).create(**follow_up)
    sent = [body.get("previous_response_id") for body in one.bodies or two.bodies]
    assert sent == [None, "resp_1", "resp_1", "resp_1"]


async def test_a_broken_stream_makes_each_client_raise():
    async with agent_worker(cut=-1) as worker, gateway(worker) as front:
        with pytest.raises(anthropic.APIStatusError, match="ended early"):
            await collect(messages(front).create(**ASK, stream=True))
        with pytest.raises(openai.APIError, match="ended early"):
            await collect(responses(front).create(model="mock", input="Hi", stream=True))


async def test_a_worker_that_lacks_an_api_is_skipped_and_then_named_as_the_cause():
    async with MockWorker(no_route) as plain, MockWorker() as able:
        async with gateway(plain, able, policy="round-robin", limits={"attempts": 1}) as front:
            for _ in range(4):
                assert (await front.http.post("/v1/rerank", json={})).status_code == 200
            assert (len(plain.bodies), len(able.bodies)) == (1, 4)
        async with gateway(plain) as front:
            with pytest.raises(openai.NotFoundError, match="not serve /v1/embeddings"):
                await front.openai.embeddings.create(model="mock", input="a")


async def test_embeddings_leave_no_prefix_behind():
    async def embed(request, body):
        return web.json_response({"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 9}})

    async with MockWorker(embed) as worker, gateway(worker) as front:
        answer = await front.openai.embeddings.create(model="mock", input=TEXT)
        assert not any(shelf.size for shelf in front.gateway.tree.shelves.values())
    assert (answer.data[0].embedding, answer.usage.prompt_tokens) == ([0.5], 9)


def test_a_tool_call_reads_the_same_in_both_apis():
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"x":1}'}
    output = {"type": "function_call_output", "call_id": "c", "output": "2"}
    use = {"type": "tool_use", "id": "c", "name": "f", "input": {"x": 1}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": "2"}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    chat = CODECS["/v1/messages"].prompt_fields({"system": "S", "messages": turns}, Habits())
    assert [message["role"] for message in chat["messages"]] == ["system", "assistant", "tool"]
    assert chat == CODECS["/v1/responses"].prompt_fields(
        {"instructions": "S", "input": [call, output]}, Habits()
    )
