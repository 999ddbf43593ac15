"""The gateway in front of workers that describe themselves as each engine does."""

import logging

import pytest
import redis
from aiohttp import web

from router.scheduling.target import Gauges
from tests.mocks import MockWorker, chat, gateway, usage
from tests.publisher import Publisher, removed, stored
from tests.support import MODEL, RedisServer, eventually

TEXT = "A prompt that fills many blocks. " * 100
TOKENS = list(range(100, 228))
VLLM_METRICS = """\
vllm:cache_config_info{block_size="32",cache_hit_alignment_tokens="None",num_gpu_blocks="100"} 1.0
vllm:num_requests_running{engine="0",model_name="mock"} 3.0
vllm:num_requests_waiting{engine="0",model_name="mock"} 2.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 9.0
vllm:kv_cache_usage_perc{engine="0",model_name="mock"} 0.5
"""
SGLANG_INFO = {"page_size": 64, "max_total_num_tokens": 6400, "model_path": "/models/absent"}
SGLANG_LOAD = {"num_running_reqs": 3, "num_waiting_reqs": 2, "num_used_tokens": 3200}


def card(name="mock", root="/models/absent", **more):
    return {"id": name, "root": root, **more}


def engine(owner, pages, cards=None):
    """A worker whose pages a test may change. It reports no usage, so a trial finds nothing."""

    async def page(request):
        body = pages[request.path]
        return web.Response(text=body) if isinstance(body, str) else web.json_response(body)

    pages["/v1/models"] = {"data": [one | {"owned_by": owner} for one in cards or [card()]]}
    worker = MockWorker(routes=dict.fromkeys(pages, page))
    worker.usage, worker.pages = None, pages
    return worker


def publishing_vllm(publisher, root=MODEL):
    source = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": publisher.endpoint}
    sources = {"0": source | {"replay_endpoint": publisher.replay_endpoint}}
    pages = {"/metrics": VLLM_METRICS, "/kv_event_sources": sources}
    return engine("vllm", pages, [card(root=root)])


async def shown(front):
    return (await front.http.get("/admin/status")).json()["workers"][0]


def target(front):
    return next(iter(front.gateway.scheduler.targets.values()))


def held(front):
    return target(front).shelf.size * 16


async def predicted(front, body, path="/v1/chat/completions"):
    reply = await front.http.post(path, json=body)
    route = dict(part.split("=") for part in reply.headers["x-prefixgate-route"].split("; ")[1:])
    return int(route["chosen"])


ENGINES = {
    "vllm": ({"/metrics": VLLM_METRICS}, 32, 3200, Gauges(3, 2, 0.5)),
    "sglang": (
        {
            "/server_info": SGLANG_INFO,
            "/v1/loads": {"loads": [SGLANG_LOAD | {"max_total_num_tokens": 6400}]},
        },
        *(64, 6400, Gauges(3, 2, 0.5)),
    ),
    "lmdeploy": (
        {"/metrics": 'lmdeploy:num_requests_running{engine="0"} 3\n'},
        *(64, 1_000_000, Gauges(3, 0, 0)),
    ),
    "llamacpp": ({"/metrics": "llamacpp:requests_deferred 2\n"}, 1, 1_000_000, Gauges(0, 2)),
    "openai": ({}, None, 1_000_000, Gauges()),
}


@pytest.mark.parametrize("name", ENGINES)
async def test_each_engine_is_recognised_without_settings(name):
    pages, *expected = ENGINES[name]
    async with engine(name.replace("openai", "acme"), pages) as worker, gateway(worker) as front:
        status, rank = await shown(front), target(front)
        assert status["engine"] == name
        assert [rank.block_size, status["ranks"][0]["cache_tokens"], rank.gauges] == expected
        assert await front.worker_for(chat("Hello")) == worker.name


async def test_a_sleeping_lmdeploy_leaves_service():
    async with engine("lmdeploy", {"/health": {}}) as worker, gateway(worker) as front:
        worker.pages["/health"] = {"status": "sleeping"}
        await eventually(lambda: not front.gateway.fleet.ready)
        assert (await shown(front))["problem"] == "it is asleep"


@pytest.mark.parametrize(
    ("owner", "pages"),
    [
        ("vllm", {"/metrics": VLLM_METRICS + 'vllm:num_requests_running{engine="1"} 0\n'}),
        ("sglang", {"/server_info": SGLANG_INFO | {"dp_size": 2}}),
    ],
)
async def test_each_data_parallel_rank_is_a_target(owner, pages):
    async with engine(owner, pages) as worker, gateway(worker, policy="round-robin") as front:
        names = [await front.worker_for(chat(TEXT, user="me")) for _ in range(2)]
    sent = zip(worker.headers, worker.bodies, strict=True)
    ranks = [headers["X-Data-Parallel-Rank"] for headers, body in sent if "user" in body]
    assert sorted(ranks) == ["0", "1"]
    assert names == [f"{worker.name}#{rank}" for rank in ranks]


async def test_aliases_share_a_cache_and_adapters_and_other_models_do_not():
    cards = [card(), card("alias"), card("tuned", "/adapters/tuned", parent="mock")]
    first, second = engine("vllm", {}, cards), engine("vllm", {}, [card("other", "/models/other")])
    async with first, second, gateway(first, second) as front:
        names = ["mock", "alias", "tuned", "other"]
        assert {model.id async for model in front.openai.models.list()} == set(names)
        hits = [await predicted(front, chat(TEXT, model=name)) for name in names]
        assert [hit > 0 for hit in hits] == [False, True, False, False]
        homes = [await front.worker_for(chat(TEXT, model=name)) for name in names]
        assert homes == [first.name] * 3 + [second.name]
        assert (await front.post(chat(TEXT, model="unknown"))).status_code == 404


@pytest.mark.parametrize(
    ("owner", "cached", "flags"),
    [
        ("vllm", None, ["--kv-events-config", "--enable-prompt-tokens-details"]),
        ("sglang", None, ["--kv-events-config", "--enable-cache-report"]),
        ("lmdeploy", 0, ["--enable-prefix-caching"]),
        ("llamacpp", 0, ["--metrics"]),
    ],
)
async def test_missing_flags_are_named_at_start_up_and_in_the_status(owner, cached, flags, caplog):
    caplog.set_level(logging.INFO)
    worker = engine(owner, {})
    worker.usage = usage(cached=cached)
    async with worker, gateway(worker) as front:
        await eventually(lambda: all(flag in caplog.text for flag in flags))
        status = await shown(front)
    assert all(flag in str(status["lacks"] + status["notes"]) for flag in flags)


async def test_a_token_mismatch_is_named_and_its_events_are_not_trusted(caplog):
    async with Publisher() as publisher, publishing_vllm(publisher) as worker:
        worker.usage = usage(prompt=7, cached=1)
        async with gateway(worker) as front:
            await eventually(lambda: "it counts 7 tokens" in caplog.text)
            status = await shown(front)
    assert "it counts 7 tokens" in status["notes"][0]
    assert status["events"] == f"not followed, as {status['notes'][0]}"


@pytest.mark.parametrize(("page", "cause"), [(1, "multiple of tree.block_size"), (64, "tokenizer")])
async def test_the_reason_for_not_following_events_is_given(page, cause, caplog):
    caplog.set_level(logging.INFO)
    async with Publisher() as publisher:
        events = {"endpoint_port_base": int(publisher.endpoint.rpartition(":")[2])}
        info = SGLANG_INFO | {"page_size": page, "kv_events": events}
        async with engine("sglang", {"/server_info": info}) as worker, gateway(worker) as front:
            status = await shown(front)
    assert cause in status["events"] and status["events"] in caplog.text
    assert status["lacks"] == ["replay_endpoint in --kv-events-config"]


async def test_events_set_the_prediction_and_a_new_process_starts_afresh():
    async with Publisher() as publisher, publishing_vllm(publisher) as worker:
        worker.pages["/metrics"] = VLLM_METRICS + "process_start_time_seconds 1\n"
        publisher.lose(stored([1, 2, 3, 4], TOKENS), removed(4))
        async with gateway(worker) as front:
            await eventually(lambda: held(front))
            assert (await shown(front))["ranks"][0]["view"] == "exact"
            assert await predicted(front, {"prompt": [*TOKENS, 5]}, "/v1/completions") == 96
            publisher.history.clear()
            publisher.lose(stored([9], [7] * 32))
            worker.pages["/metrics"] = VLLM_METRICS + "process_start_time_seconds 2\n"
            await eventually(lambda: held(front) == 32)
            worker.pages["/kv_event_sources"] = {}
            await eventually(lambda: not target(front).shelf.exact)


async def test_events_reach_redis_once_and_every_gateway(tmp_path):
    with RedisServer(tmp_path) as server, redis.Redis(port=server.port) as client:
        async with (
            Publisher() as publisher,
            publishing_vllm(publisher) as worker,
            gateway(worker, redis={"url": server.url}) as leader,
            gateway(worker, redis={"url": server.url}) as other,
        ):
            await publisher.subscribed()
            await publisher.send(stored([1, 2, 3, 4], TOKENS))
            await eventually(lambda: held(leader) == held(other) == 128)
            await publisher.send(removed(4), removed(3))
            await eventually(lambda: held(leader) == held(other) == 64)
            assert (await shown(other))["ranks"][0]["view"] == "exact"
            feed = str(client.xrange(next(client.scan_iter("*:feed"))))
    assert (feed.count("Confirmed"), feed.count("Evicted"), publisher.replays) == (1, 1, 1)


@pytest.mark.parametrize("root", ["/models/absent", MODEL], ids=["text", "tokens"])
@pytest.mark.parametrize("kind", ["image_url", "video_url", "audio_url"])
async def test_media_enter_the_prefix_by_identity_and_are_never_fetched(root, kind):
    fetched = []

    async def serve(request):
        fetched.append(request.path)
        return web.Response()

    def about(name):
        return chat(
            [{"type": kind, kind: {"url": host.url + name}}, {"type": "text", "text": TEXT}]
        )

    host = MockWorker(routes={"/cat": serve, "/dog": serve})
    async with host, engine("acme", {}, [card(root=root)]) as worker, gateway(worker) as front:
        _, same, other = [await predicted(front, about(name)) for name in ("/cat", "/cat", "/dog")]
    assert same > 600 and other < 100
    assert worker.bodies[-1] == about("/dog") and not fetched


async def test_only_whole_blocks_of_the_engines_are_kept_and_no_more_than_fit_are_shown():
    async with Publisher() as publisher, publishing_vllm(publisher) as worker:
        publisher.lose()
        async with gateway(worker, queue={"max_wait": 0}) as front:
            await eventually(lambda: target(front).shelf.exact)
            await predicted(front, {"prompt": TOKENS[:60]}, "/v1/completions")
            assert held(front) == 32
            for token in range(3):
                await predicted(front, {"prompt": [token] * 1600}, "/v1/completions")
            [rank] = (await shown(front))["ranks"]
            assert held(front) > rank["held_tokens"] == rank["cache_tokens"]
