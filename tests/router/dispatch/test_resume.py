"""Streams whose worker dies in mid-answer."""

import asyncio
import contextlib
import json

import httpx
import openai
import pytest
from aiohttp import web

from tests.mocks import DONE, MockWorker, chat, delta, event, gateway, open_stream, usage
from tests.router.callers import smollm
from tests.support import MODEL, serving
from worker.api.server import create_app
from worker.settings import WorkerOptions

WHOLE = {"stream": True, "stream_options": {"include_usage": True}}
ERROR = event({"error": {"message": "out of memory"}})


@contextlib.asynccontextmanager
async def scripted(*scripts, owner="vllm", **settings):
    """Workers that together give these streams, one an attempt. Yields the bodies that they got."""

    async def behaviour(request, body):
        if not body.get("stream"):
            return web.json_response({})
        bodies.append(body)
        response = await open_stream(request)
        for each in scripts[len(bodies) - 1]:
            await response.write(each)
            await asyncio.sleep(0.005)
        return response

    bodies = []
    async with MockWorker(behaviour, owned_by=owner) as worker:
        named = [{"url": worker.url, "name": name} for name in "abc"]
        async with gateway(*named, **settings) as front:
            yield front, bodies


def ending(text, prompt, output):
    counts = event({"choices": [], "usage": usage(prompt, prompt - 1, output)})
    return [delta(text, "stop", id="other"), counts, DONE]


async def read(front, **fields):
    stream = await front.openai.chat.completions.create(**chat("hi") | WHOLE | fields)
    chunks = [chunk async for chunk in stream]
    return "".join(c.choices[0].delta.content or "" for c in chunks if c.choices), chunks


@pytest.mark.parametrize("end", [[], [ERROR], [DONE], [delta("lost", "abort"), DONE], [b"data: {"]])
async def test_a_stream_goes_on_as_one_answer_with_one_usage(end):
    first = [delta("One"), delta(" two"), delta(' "é"\\') + delta(" x"), *end]
    async with scripted(first, [delta(" more", id="other")], ending(".", 105, 2)) as (front, sent):
        text, chunks = await read(front, max_tokens=10, extra_body={"min_tokens": 3})
        assert front.is_idle()
    assert text == 'One two "é"\\ x more.' and {chunk.id for chunk in chunks} == {"c"}
    assert sent[2]["messages"][-1] == {"role": "assistant", "content": text[:-1]}
    assert (sent[2]["max_tokens"], sent[2]["min_tokens"]) == (5, 0)
    assert (sent[2]["continue_final_message"], sent[2]["add_generation_prompt"]) == (True, False)
    counts = chunks[-1].usage
    assert (counts.prompt_tokens, counts.completion_tokens, counts.total_tokens) == (100, 7, 107)
    assert counts.prefix_cached_tokens == counts.prompt_tokens_details.cached_tokens == 100


async def test_without_token_ids_white_space_at_the_cut_is_neither_lost_nor_repeated():
    scripts = [delta("if x:"), delta("\n  ")], [delta("\n"), delta("    y"), *ending("", 30, 2)]
    async with scripted(*scripts) as (front, sent):
        assert (await read(front))[0] == "if x:\n    y"
    assert sent[1]["messages"][-1]["content"] == "if x:"


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
async def test_each_engine_is_given_the_tokens_as_they_were_generated(owner):
    scripts = map(delta, [":", "\n", "\n"]), ending("\n", 34, 1)
    async with scripted(*scripts, owner=owner, tokenizer=MODEL) as (front, sent):
        assert (await read(front, max_tokens=9))[0] == ":\n\n\n"
    given = sent[1].get("input_ids") or sent[1]["kv_transfer_params"]["prompt_token_ids"]
    output = smollm().hf.convert_tokens_to_ids([":", "Ċ", "Ċ"])
    assert given == [*smollm().chat_token_ids(chat("hi")), *output]
    assert ("input_ids" in sent[1], sent[1]["max_tokens"]) == (owner == "sglang", 6)


def other(**fields):
    return event({"choices": [{"index": 0, "delta": fields}]})


@pytest.mark.parametrize(
    ("fields", "events", "owner"),
    [
        ({"seed": 0}, [], "vllm"),
        ({"n": 2}, [], "vllm"),
        ({"response_format": {"type": "json_object"}}, [], "vllm"),
        ({"tool_choice": "required"}, [], "vllm"),
        ({"extra_body": {"regex": "a+"}}, [], "sglang"),
        ({"frequency_penalty": 0.5}, [], "vllm"),
        ({}, [other(tool_calls=[{"index": 0, "function": {"name": "f"}}])], "vllm"),
        ({}, [other(content="", reasoning=""), other(content="", reasoning="Hm")], "vllm"),
        ({}, [], "someone else"),
    ],
)
async def test_what_cannot_be_continued_ends_in_an_error(fields, events, owner):
    async with scripted([delta("a"), *events], ending("b", 9, 1), owner=owner) as (front, sent):
        with pytest.raises(openai.APIError, match="ended early"):
            await read(front, **fields)
    assert len(sent) == 1


async def test_a_finished_answer_is_not_continued_for_its_usage():
    async with scripted([delta("a"), delta("b", "stop")]) as (front, _):
        text, chunks = await read(front)
    assert text == "ab" and chunks[-1].usage.usage_estimated


async def test_one_of_several_prompts_unfinished_is_an_error():
    finished = event({"choices": [{"index": 0, "text": "a", "finish_reason": "stop"}]})
    async with scripted([finished.replace(b'"stop"', b"null"), finished, DONE]) as (front, _):
        body = {"model": "mock", "prompt": ["a", "b"], "stream": True}
        reply = await front.http.post("/v1/completions", json=body)
    assert "ended early" in reply.text and "[DONE]" not in reply.text


@pytest.mark.filterwarnings("ignore:deprecated")
async def test_a_greedy_stream_on_the_real_model_is_the_same_wherever_it_is_cut():
    async def cutting(request, body):
        """Passes a request to the torch worker, and drops the first stream after some events."""
        if not body.get("stream"):
            return web.json_response({})
        most = cuts.pop() if cuts else None
        response = await open_stream(request)
        async with http.stream("POST", url + request.path, json=body) as reply:
            async for line in reply.aiter_lines():
                if line and most == 0:
                    request.transport.abort()
                    break
                await response.write(line.encode() + b"\n")
                most = most and most - (not line)
        return response

    async def answer(api, fields, cut):
        cuts[:] = [cut] if cut else []
        stream = await api.create(model=MODEL, temperature=0, **WHOLE, **fields)
        *chunks, last = [chunk.to_dict() async for chunk in stream]
        choices = [chunk["choices"][0] for chunk in chunks]
        text = "".join(
            each.get("text") or each.get("delta", {}).get("content", "") for each in choices
        )
        counts = last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]
        assert len({chunk["id"] for chunk in chunks}) == 1 and not cuts
        assert json.dumps(chunks).count('"role"') <= 1
        return text, choices[-1]["finish_reason"], counts

    cuts, messages = [], [{"role": "user", "content": "List three fruits, numbered."}]
    card = {"model": MODEL, "root": MODEL, "owned_by": "vllm"}
    async with (
        serving(create_app(WorkerOptions(model=MODEL, cache_tokens=4096))) as url,
        httpx.AsyncClient(timeout=60) as http,
        MockWorker(cutting, **card) as worker,
        # On a slow machine every cut may fall on one of them, which must stay in service.
        gateway(*({"url": worker.url, "name": n} for n in "ab"), health={"failures": 99}) as front,
    ):
        for api, fields in (
            (front.openai.chat.completions, {"messages": messages, "max_tokens": 20}),
            (front.openai.completions, {"prompt": "def add(a, b):"}),
        ):
            expected = await answer(api, fields, None)
            assert [await answer(api, fields, cut) for cut in (1, 7, 13)] == [expected] * 3
