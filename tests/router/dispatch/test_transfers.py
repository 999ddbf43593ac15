"""Pulls, remote prefills and hand-overs through the gateway, on torch workers."""

import asyncio
import contextlib

import pytest

from router.protocol.transfer import PULL_FIELD
from tests.mocks import chat, gateway
from tests.records import logged
from tests.router.callers import emulated
from tests.support import eventually
from tests.worker.peers import KEY, peer, tiny_chat_model
from worker.runners.emulated.timing import Profile

STORY = "Once there was a lighthouse keeper who counted the ships. " * 40
GREEDY = {"temperature": 0, "max_tokens": 8}
SLOW_PREFILL = Profile(step=1e-3, prefill_token=2e-5).with_link(100)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_chat_model(tmp_path_factory.mktemp("model"))


def said(response):
    answer = response.raise_for_status().json()
    return answer["choices"][0]["message"]["content"], answer["usage"]


def route(response):
    reason, *parts = response.headers["x-prefixgate-route"].split("; ")
    return {"reason": reason} | dict(part.split("=") for part in parts)


def with_roles(*urls):
    return [{"url": url, "role": "decode" if at else "prefill"} for at, url in enumerate(urls)]


async def followed(front):
    targets = front.gateway.scheduler.targets.values()
    await eventually(lambda: all(target.shelf.exact and target.shelf.size for target in targets))


async def test_a_pulled_prefix_counts_as_cached_and_is_recorded(model, tmp_path):
    settings = {"policy": "shared-cache", "worker_api_key": KEY, "usage": {"folder": str(tmp_path)}}
    async with peer(model) as one, peer(model) as two, gateway(one, two, **settings) as front:
        await followed(front)
        text, cold = said(first := await front.post(chat(STORY, **GREEDY)))
        holder = first.headers["x-prefixgate-worker"]
        while (again := await front.post(chat(STORY, **GREEDY))).headers[
            "x-prefixgate-worker"
        ] == holder:
            pass
        assert said(again)[0] == text
        assert said(again)[1]["prefix_cached_tokens"] >= cold["prompt_tokens"] - 16
        assert route(again)["from"] == holder and int(route(again)["pulled"]) > 400
        assert front.is_idle()
    record = logged(tmp_path)[-1]
    assert record["pulled_from"] == holder and record["pulled_tokens"] > 400


@pytest.mark.parametrize("stream", [False, True])
async def test_a_remote_prefill_gives_the_local_text_and_is_no_cache_hit(model, stream):
    async with peer(model) as prefiller, peer(model) as decoder, peer(model) as alone:
        expected = said(await alone.http.post("/v1/chat/completions", json=chat(STORY, **GREEDY)))
        workers = with_roles(prefiller.url, decoder.url)
        async with gateway(*workers, policy="least-load", worker_api_key=KEY) as front:
            await followed(front)
            before = decoder.engine.scheduler.prefilled_tokens
            answer = await front.openai.chat.completions.create(
                **chat(STORY, stream=stream, **GREEDY)
            )
            if stream:
                chunks = [chunk async for chunk in answer]
                text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
                usage = chunks[-1].usage
            else:
                text, usage = answer.choices[0].message.content, answer.usage
            assert text == expected[0]
            assert usage.prefix_cached_tokens == usage.prompt_tokens_details.cached_tokens <= 32
            assert decoder.engine.scheduler.prefilled_tokens - before <= 16
            await eventually(front.is_idle)


async def test_by_default_long_prompts_are_split_and_short_appends_stay():
    async with (
        emulated(profile=SLOW_PREFILL) as prefiller,
        emulated(profile=SLOW_PREFILL) as decoder,
    ):
        async with gateway(*with_roles(prefiller, decoder)) as front:
            first = await front.post(chat(STORY * 30, **GREEDY))
            second = await front.post(chat(STORY * 30, said(first)[0], "Go on.", **GREEDY))
            assert (route(first)["reason"], route(second)["reason"]) == ("split", "match")
            assert {each.headers["x-prefixgate-worker"] for each in (first, second)} == {
                decoder[7:]
            }
            assert said(second)[1]["prefix_cached_tokens"] >= said(first)[1]["prompt_tokens"] - 16
        async with gateway(*with_roles(prefiller, decoder)) as front:
            fields = chat(STORY[5:] * 30, max_tokens=4)
            translated = await front.http.post("/v1/messages", json=fields)
            assert route(translated)["reason"] == "split"
            assert translated.json()["usage"]["cache_read_input_tokens"] <= 32


@pytest.mark.parametrize("lost", [0, 1])
async def test_with_either_role_gone_the_other_serves_alone(lost):
    async with contextlib.AsyncExitStack() as one, contextlib.AsyncExitStack() as two:
        stacks = one, two
        urls = [await each.enter_async_context(emulated(profile=SLOW_PREFILL)) for each in stacks]
        async with gateway(*with_roles(*urls), health={"interval": 60}) as front:
            await stacks[lost].aclose()
            for number in range(2):
                body = chat(f"{number} {STORY * 30}", **GREEDY)
                assert await front.worker_for(body) == urls[1 - lost][7:]
            assert front.is_idle()


@pytest.mark.parametrize("events", [None, False])
async def test_a_drained_workers_chats_stay_cached(model, events):
    async with peer(model, cache_events=events) as one, peer(model, cache_events=events) as two:
        async with gateway(one, two, worker_api_key=KEY) as front:
            if events is None:
                await followed(front)
            text, cold = said(first := await front.post(chat(STORY, **GREEDY)))
            front.gateway.roster.drain(holder := first.headers["x-prefixgate-worker"])
            await eventually(lambda: holder not in front.gateway.fleet.workers)
            again = await front.post(chat(STORY, **GREEDY))
            assert route(again)["reason"] == "match" and said(again)[0] == text
            assert said(again)[1]["prefix_cached_tokens"] > 0.9 * cold["prompt_tokens"]
        await asyncio.gather(one.settles(), two.settles())


async def test_a_new_worker_is_warmed_with_what_many_prompts_share(model):
    async with peer(model) as old, peer(model, cache_tokens=4096) as new:
        async with gateway(old, worker_api_key=KEY) as front:
            for number in range(4):
                said(await front.post(chat(STORY + f"Question {number}? " * 9, **GREEDY)))
            front.gateway.roster.add(front.gateway.settings.workers[0].at(new.url))
            await eventually(lambda: new.engine.scheduler.transfers.received_pages > 25)
        asked = await new.http.post("/v1/chat/completions", json=chat(STORY + "Why?", **GREEDY))
        assert said(asked)[1]["prefix_cached_tokens"] > 400


async def test_no_client_can_order_a_pull():
    async with emulated(profile=SLOW_PREFILL) as url, gateway(url) as front:
        response = await front.post(chat("Hi", max_tokens=1) | {PULL_FIELD: "not even valid"})
        assert response.status_code == 200
