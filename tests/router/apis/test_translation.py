"""Messages and Responses on workers that have only chat, through the official clients."""

import asyncio
import contextlib
import json

import anthropic
import openai
import pytest
from aiohttp import web
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from router.protocol.sse import event_data, split_events
from tests.mocks import DONE, MockWorker, event, gateway, open_stream, usage
from tests.router.agents import BILLING, SCHEMA, claude_code, codex, text
from tests.router.callers import emulated
from tests.router.dispatch.test_other_apis import ASK, messages, no_route, responses

MESSAGE_EVENT, RESPONSE_EVENT = TypeAdapter(RawMessageStreamEvent), TypeAdapter(ResponseStreamEvent)
QUESTION = {"model": "mock", "input": "Hi"}


def call(index, name=None, arguments=""):
    named = {"id": f"c{index}"} if name else {}
    return {
        "tool_calls": [
            {"index": index, **named, "function": {"name": name, "arguments": arguments}}
        ]
    }


THINKS_AND_CALLS = [
    {"role": "assistant", "content": ""},
    {"reasoning": "Hm"},
    {"reasoning_content": "m."},
    {"content": "On "},
    {"content": "it."},
    call(0, "mcp__f", '{"path"'),
    call(1, "apply_patch", '{"input": '),  # While the first is unfinished.
    call(0, arguments=': "a"}'),
    call(1, arguments='"***"}'),
]
WHOLE = {
    "reasoning": "Hmm.",
    "content": "On it.",
    "tool_calls": [
        {"id": "c0", "function": {"name": "mcp__f", "arguments": '{"path": "a"}'}},
        {"id": "c1", "function": {"name": "apply_patch", "arguments": '{"input": "***"}'}},
    ],
}


def chat_only(deltas=THINKS_AND_CALLS, whole=WHOLE, **ending):
    async def behaviour(request, body):
        if request.path != "/v1/chat/completions":
            return await no_route(request, body)
        last, counts = {"finish_reason": "tool_calls"} | ending, usage(100, 64, 9)
        if not body.get("stream"):
            return web.json_response({"choices": [{"message": whole, **last}], "usage": counts})
        response = await open_stream(request)
        for choice in [*({"delta": each} for each in deltas), {"delta": {}, **last}]:
            await response.write(event({"choices": [choice]}))
        await response.write(event({"choices": [], "usage": counts}) + DONE)
        return response

    return MockWorker(behaviour)


async def events_of(front, path, body, adapter):
    reply = await front.http.post(path, json=body | {"stream": True})
    return [adapter.validate_json(event_data(each)) for each in split_events(reply.content)]


async def test_a_message_is_the_same_streamed_or_not_and_fits_the_sdks_types():
    async with chat_only() as worker, gateway(worker) as front:
        whole = Message.model_validate((await front.http.post("/v1/messages", json=ASK)).json())
        async with messages(front).stream(**ASK) as stream:
            streamed = await stream.get_final_message()
        events = await events_of(front, "/v1/messages", ASK, MESSAGE_EVENT)
    assert [event.index for event in events if event.type == "content_block_start"] == [0, 1, 2, 3]
    for message in (whole, streamed):
        thought, said, first, second = message.content
        assert (thought.thinking, said.text, message.stop_reason) == ("Hmm.", "On it.", "tool_use")
        assert (first.id, first.input, second.input) == ("c0", {"path": "a"}, {"input": "***"})
        counts = message.usage
        assert (counts.input_tokens, counts.cache_read_input_tokens, counts.output_tokens) == (
            36,
            64,
            9,
        )
    assert whole.usage.prefix_cached_tokens == events[-2].usage.prefix_cached_tokens == 64


async def test_a_response_is_the_same_streamed_or_not_and_fits_the_sdks_types():
    async with chat_only() as worker, gateway(worker) as front:
        whole = Response.model_validate(
            (await front.http.post("/v1/responses", json=codex())).json()
        )
        events = await events_of(front, "/v1/responses", codex(), RESPONSE_EVENT)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    for response in (whole, events[-1].response):
        thought, _, function, custom = response.output
        assert (thought.content[0].text, response.output_text) == ("Hmm.", "On it.")
        assert (function.namespace, function.name, function.arguments) == (
            "mcp",
            "f",
            '{"path": "a"}',
        )
        assert (custom.type, custom.call_id, custom.input) == ("custom_tool_call", "c1", "***")
        counts = response.usage
        assert (counts.total_tokens, counts.input_tokens_details.cached_tokens) == (109, 64)
        assert (response.status, counts.prefix_cached_tokens) == ("completed", 64)


@pytest.mark.parametrize(
    ("ending", "stop", "status"),
    [
        ({"finish_reason": "stop"}, ("end_turn", None), "completed"),
        ({"finish_reason": "stop", "stop_reason": "END"}, ("stop_sequence", "END"), "completed"),
        ({"finish_reason": "length"}, ("max_tokens", None), "incomplete"),
    ],
)
async def test_stop_reasons(ending, stop, status):
    async with chat_only([], {"content": ""}, **ending) as worker, gateway(worker) as front:
        message = await messages(front).create(**ASK)
        events = await events_of(front, "/v1/responses", QUESTION, RESPONSE_EVENT)
    assert (message.stop_reason, message.stop_sequence) == stop
    assert (events[-1].type, events[-1].response.status) == (f"response.{status}", status)


async def test_what_the_worker_is_sent():
    async with chat_only() as worker, gateway(worker) as front:
        source = {"type": "base64", "media_type": "image/png", "data": "QUJD"}
        body = claude_code() | {"tool_choice": {"type": "any"}, "stop_sequences": ["END"]}
        body["messages"][2]["content"][0]["content"].append({"type": "image", "source": source})
        await front.http.post("/v1/messages", json=body)
        claude = worker.bodies[-1]
        await front.http.post("/v1/responses", json=codex())
        agent = worker.bodies[-1]
    roles = "system user assistant tool user user system user"
    assert [each["role"] for each in claude["messages"]] == roles.split()
    assert claude["messages"][0]["content"].startswith("You code.Be brief.")
    assert claude["messages"][4]["content"][0]["image_url"] == {"url": "data:image/png;base64,QUJD"}
    assert claude["tools"][1]["function"] == {
        "name": "Late", "parameters": SCHEMA, "strict": True, "defer_loading": True
    }  # fmt: skip
    assert [claude[name] for name in ("tool_choice", "stop", "reasoning_effort")] == [
        "required", ["END"], "none"
    ]  # fmt: skip
    assert [tool["function"]["name"] for tool in agent["tools"]] == [
        "shell",
        "apply_patch",
        "mcp__f",
    ]
    turn = agent["messages"][3]
    assert (turn["reasoning"], turn["content"]) == ("I should look.", "Looking.")
    assert json.loads(agent["messages"][5]["tool_calls"][0]["function"]["arguments"]) == {
        "input": "*** é\n"
    }
    assert (agent["max_tokens"], agent["reasoning_effort"]) == (16, "high")


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "web_search_2025"),
        (
            "messages",
            {"messages": [{"role": "user", "content": [{"type": "document"}]}]},
            "document",
        ),
        ("responses", {"tools": [{"type": "file_search"}]}, "file_search"),
        ("responses", {"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        ("responses", {"input": [{"content": [{"type": "input_file"}]}]}, "input_file"),
        ("responses", {"conversation": "c"}, "conversation"),
    ],
)
async def test_what_a_chat_cannot_say_is_refused_by_name_or_goes_to_a_native_route(
    path, fields, named
):
    async with chat_only() as plain, MockWorker() as native:
        async with gateway(plain) as front:
            reply = await front.http.post(f"/v1/{path}", json=ASK | fields)
            assert reply.status_code == 400 and named in reply.json()["error"]["message"]
        async with gateway(plain, native, policy="round-robin") as front:
            for _ in range(3):
                assert (await front.http.post(f"/v1/{path}", json=ASK | fields)).status_code == 200
    assert native.bodies == [ASK | fields] * 3


async def test_a_workers_error_takes_the_clients_shape_and_nothing_is_stored():
    async with emulated() as url, gateway(url) as front:
        with pytest.raises(anthropic.BadRequestError, match="context length") as refusal:
            await messages(front).create(**ASK | {"max_tokens": 10**6}, timeout=9)
        assert refusal.value.body["type"] == "error"
        first = await responses(front).create(**QUESTION, max_output_tokens=2)
        with pytest.raises(openai.BadRequestError, match="`previous_response_id` needs an engine"):
            await responses(front).create(**QUESTION, previous_response_id=first.id)


async def test_a_tool_round_trip_hits_the_cache_whatever_the_billing_line_says():
    async with emulated() as url, gateway(url) as front:
        body = claude_code() | {"tool_choice": {"type": "tool", "name": "Read"}, "max_tokens": 99}
        async with messages(front).stream(**body) as stream:
            [use] = (await stream.get_final_message()).content
        assert (use.name, list(use.input)) == ("Read", ["path"])
        body = claude_code("changed")
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "done"}
        body["messages"] += [
            {"role": "assistant", "content": [use.to_dict()]},
            {"role": "user", "content": [result]},
        ]
        counts = (await messages(front).create(**body)).usage
        del body["max_tokens"], body["metadata"]
        counted = (await messages(front).count_tokens(**body)).input_tokens
    assert counts.cache_read_input_tokens > 4 * counts.input_tokens
    assert counted == counts.input_tokens + counts.cache_read_input_tokens


async def test_a_native_engine_gets_the_apis_headers_and_no_billing_line():
    headers = {"anthropic-beta": "b", "x-team": "t", "x-secret": "s", "cookie": "c"}
    async with MockWorker() as worker, gateway(worker, pass_headers=["X-Team"]) as front:
        await front.http.post("/v1/messages", json=claude_code(), headers=headers)
        first = {"role": "system", "content": claude_code()["system"][:2]}
        await front.post({"messages": [first]})
    assert worker.bodies[0] == claude_code() | {"system": claude_code()["system"][1:]}
    assert worker.bodies[1]["messages"][0]["content"] == first["content"][1:]
    passed = {name: worker.headers[0].get(name) for name in [*headers, "anthropic-version"]}
    assert list(passed.values()) == ["b", "t", None, None, "2023-06-01"]


async def test_text_that_shares_a_block_with_the_billing_line_is_kept():
    billed = BILLING.format(1) + "\nYou code."
    async with MockWorker() as worker, gateway(worker) as front:
        for system in (billed, [text(billed)]):
            await front.http.post("/v1/messages", json=ASK | {"system": system})
    assert [body["system"] for body in worker.bodies] == ["You code.", [text("You code.")]]


def native_start(path):
    if path == "/v1/messages":
        message = {"id": "first", "type": "message", "role": "assistant", "model": "mock"}
        start = message | {"content": [], "usage": {"input_tokens": 9, "output_tokens": 0}}
        return [
            {"type": "message_start", "message": start},
            {"type": "content_block_start", "index": 0, "content_block": text("")},
            {"type": "content_block_delta", "index": 0, "delta": text('One "', "text_delta")},
        ]
    response = {"id": "first", "object": "response", "created_at": 1, "model": "mock", "output": []}
    response |= {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    item = {
        "id": "m",
        "type": "message",
        "role": "assistant",
        "status": "in_progress",
        "content": [],
    }
    at = {"item_id": "m", "output_index": 0, "content_index": 0}
    events = [
        {"type": "response.created", "response": response},
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        {
            "type": "response.content_part.added",
            **at,
            "part": text("", "output_text", annotations=[]),
        },
        {"type": "response.output_text.delta", **at, "delta": 'One "', "logprobs": []},
    ]
    return [each | {"sequence_number": number} for number, each in enumerate(events)]


@contextlib.asynccontextmanager
async def dying(native, deaths):
    """Workers that each send one more word, and die. The last finishes."""

    async def behaviour(request, body):
        is_chat = request.path == "/v1/chat/completions"
        if not body.get("stream") or not (native or is_chat):
            return await no_route(request, body)
        response = await open_stream(request)
        sent.append(body)
        for each in [] if is_chat else native_start(request.path):
            await response.write(f"event: {each['type']}\n".encode() + event(each))
        if is_chat:
            word = 'One "' if len(sent) == 1 else f"{len(sent)}"
            await response.write(event({"choices": [{"delta": {"content": word}}]}))
        await asyncio.sleep(0.02)
        if len(sent) > deaths:
            ending = {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage(11, 0, 1)}
            await response.write(event(ending) + DONE)
        return response

    sent = []
    async with MockWorker(behaviour, owned_by="vllm") as worker:
        async with gateway(*({"url": worker.url, "name": name} for name in "abc")) as front:
            yield front, sent


@pytest.mark.parametrize("native", [True, False])
async def test_a_message_goes_on_when_its_workers_die(native):
    async with dying(native, 2) as (front, sent), messages(front).stream(**ASK) as stream:
        message = await stream.get_final_message()
    assert [block.text for block in message.content] == ['One "23']
    assert (message.usage.input_tokens, message.usage.output_tokens) == (9, 3)
    assert sent[-1]["messages"][-1] == {"role": "assistant", "content": 'One "2'}


@pytest.mark.parametrize("native", [True, False])
async def test_a_response_goes_on_when_its_workers_die(native):
    async with dying(native, 2) as (front, _):
        events = await events_of(front, "/v1/responses", QUESTION, RESPONSE_EVENT)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert (response.id, response.output_text) == (events[0].response.id, 'One "23')
    assert {event.item_id for event in events if hasattr(event, "item_id")} == {
        response.output[0].id
    }


@pytest.mark.parametrize("native", [True, False])
async def test_an_error_event_has_its_place_in_the_sequence(native):
    async with dying(native, 3) as (front, _):
        events = await events_of(front, "/v1/responses", QUESTION, RESPONSE_EVENT)
    assert (events[-1].type, events[-1].sequence_number) == ("error", len(events) - 1)
