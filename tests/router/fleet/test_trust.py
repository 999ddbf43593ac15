"""What the gateway does when an engine's counts disagree with its own."""

import contextlib

import pytest
from aiohttp import web

from router.fleet import trust
from router.tokenizer.model import ModelTokenizer
from tests.mocks import chat, gateway, usage
from tests.publisher import Publisher, stored
from tests.router.dispatch.test_other_apis import TEXT, responses
from tests.router.fleet.test_engines import (
    SGLANG_INFO,
    engine,
    predicted,
    publishing_vllm,
    shown,
    target,
)
from tests.router.test_bundled_worker import saved
from tests.router.tokenizer.conftest import TEMPLATE
from tests.support import RedisServer, eventually

PROMPT = "hello there " * 200


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("tokenizer"), TEMPLATE)


@contextlib.asynccontextmanager
async def counting(folder):
    """An engine with events. It adds `extra` tokens to a chat that names a user."""

    async def behaviour(request, body):
        tokens = len(tokenizer.chat_token_ids({"messages": body["messages"][:1]}))
        worker.usage = usage(tokens + worker.extra * ("user" in body), worker.cached)
        return await worker.answer(request, body)

    tokenizer = ModelTokenizer.load(folder)
    async with Publisher() as publisher, publishing_vllm(publisher, folder) as worker:
        publisher.lose(stored([1], range(32)))
        worker.behaviour, worker.extra, worker.cached = behaviour, 0, None
        yield worker


async def ask(front, times, text=PROMPT):
    for _ in range(times):
        await front.worker_for(chat(text, user="u"))


async def test_events_are_dropped_on_real_miscounts_and_taken_up_again(folder, monkeypatch):
    async with counting(folder) as worker, gateway(worker) as front:
        await eventually(lambda: target(front).shelf.exact)
        worker.extra = 3
        await ask(front, 2)
        assert (await shown(front))["events"] == "followed"
        monkeypatch.setattr(trust, "PROBATION", 0)
        await ask(front, 1)
        status = await shown(front)
        assert "where the gateway counts" in status["events"] and "`models`" in status["events"]
        assert status["matching"] == "tokens"
        await eventually(lambda: not target(front).shelf.exact)
        worker.extra = 0
        await ask(front, 1)
        await eventually(lambda: target(front).shelf.exact)


async def test_events_are_dropped_when_their_hits_keep_failing(folder):
    async with counting(folder) as worker, gateway(worker) as front:
        await eventually(lambda: target(front).shelf.exact)
        worker.cached = 0
        await ask(front, 4)
        assert "it lacks much of what they say" in (await shown(front))["events"]


async def test_events_are_dropped_when_prompts_cannot_be_tokenized(folder):
    async with counting(folder) as worker, gateway(worker) as front:
        for _ in range(3):
            await front.worker_for(chat(PROMPT, chat_template="{{ messages }}"))
        assert "cannot tokenize" in (await shown(front))["events"]


async def test_a_template_that_is_far_off_gives_way_to_text_and_refuses_nothing(folder):
    async with counting(folder) as worker:
        worker.pages["/v1/models"]["data"][0]["max_model_len"] = 10_000
        async with gateway(worker) as front:
            assert (await front.post(chat(PROMPT * 40))).status_code == 400
            worker.extra = 2000
            await ask(front, 3)
            assert (await shown(front))["matching"] == "text"
            await ask(front, 1)
            assert await predicted(front, chat(PROMPT)) > 500
            await ask(front, 1, PROMPT * 40)


async def test_the_leader_hears_of_another_gateways_doubt(folder, tmp_path):
    with RedisServer(tmp_path) as server:
        async with (
            counting(folder) as worker,
            gateway(worker, redis={"url": server.url}) as leader,
            gateway(worker, redis={"url": server.url}) as other,
        ):
            await eventually(lambda: target(other).shelf.exact)
            worker.extra = 3
            await ask(other, 3)
            await eventually(lambda: not target(other).shelf.exact)
            assert "where the gateway counts" in (await shown(leader))["events"]


@pytest.mark.parametrize(
    ("owner", "info", "believed"),
    [
        ("lmdeploy", {}, False),
        ("sglang", SGLANG_INFO, False),
        ("sglang", SGLANG_INFO | {"enable_cache_report": True}, True),
    ],
)
async def test_a_count_that_is_always_zero_is_not_believed(owner, info, believed):
    async def behaviour(request, body):
        counts = {"input_tokens": 1150, "input_tokens_details": {"cached_tokens": 0}}
        return web.json_response({"id": "r", "output": [], "usage": counts})

    worker = engine(owner, {"/server_info": info})
    worker.behaviour = behaviour
    async with worker, gateway(worker) as front:
        for number in [*range(5), *range(5)]:
            last = await responses(front).create(model="mock", input=f"{number} {TEXT}")
    assert (last.usage.prefix_cached_tokens == 0) == believed
    assert last.usage.input_tokens_details.cached_tokens == 0


async def test_sglang_has_a_rank_for_each_attention_group_and_blocks_as_in_its_events():
    events = {"endpoint_port_base": 1, "block_size": 128}
    info = SGLANG_INFO | {"dp_size": 1, "attn_dp_size": 8, "kv_events": events}
    loads = {"loads": [{"dp_rank": rank, "num_running_reqs": rank} for rank in range(8)]}
    async with engine("sglang", {"/server_info": info, "/v1/loads": loads}) as worker:
        async with gateway(worker) as front:
            ranks = list(front.gateway.scheduler.targets.values())
            assert front.gateway.fleet.ready
    assert [(each.gauges.running, each.block_size) for each in ranks] == [
        (rank, 128) for rank in range(8)
    ]
