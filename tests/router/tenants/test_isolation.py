"""No tenant learns from the cache what another has sent."""

import json

import pytest
from aiohttp import web

from router.apis.steering import STEERING_FIELDS
from router.tenants.isolation import tenant_salt
from tests.mocks import DONE, MockWorker, chat, delta, event, gateway, open_stream, usage
from tests.router.callers import ADMIN, ADMIN_KEY, LONG, caller, emulated, tenant

TENANTS = [tenant("a"), tenant("b"), tenant("c", cache_group="g"), tenant("d", cache_group="g")]
PROMPT = json.dumps(chat(LONG, max_tokens=1))


async def hit(front, name, extra=""):
    """Whether the gateway predicted a hit, and whether the worker had one."""
    body = f"{PROMPT[:-1]}{extra}}}"
    reply = await front.http.post("/v1/chat/completions", content=body, headers=caller(name))
    predicted = "best=0; chosen=0;" not in reply.headers["x-prefixgate-route"]
    return predicted, reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


MISS, HIT = (False, False), (True, True)


async def test_only_a_tenant_and_its_group_hit_its_prompts():
    async with emulated() as url, gateway(url, tenants=TENANTS) as front:
        assert [await hit(front, name) for name in "aabcd"] == [MISS, HIT, MISS, MISS, HIT]
        salted = [await hit(front, name, ', "cache_salt": "s"') for name in "aab"]
        assert salted == [MISS, HIT, MISS]


SMUGGLED = [
    ', "cache_salt": "SALT"',
    ', "cache_salt": "a"',
    ', "cache_salt": "", "cache_salt": "SALT"',
    ', "cache_salt": "SALT", "cache_salt": null',
    r', "cache_salt": "x", "cache\u005fsalt": "SALT"',
    ', "cache_salt": ["a", ""]',
]


async def test_no_salt_of_a_clients_reaches_another_tenants_cache():
    others = {f"other-{number}": fields for number, fields in enumerate(SMUGGLED)}
    stolen = tenant_salt(b"", "a", "")
    async with emulated() as url, gateway(url, tenants=[*TENANTS, *map(tenant, others)]) as front:
        await hit(front, "a")
        for name, fields in others.items():
            assert await hit(front, name, fields.replace("SALT", stolen)) == MISS, fields
        direct = await front.http.post(
            f"{url}/v1/chat/completions", json=json.loads(PROMPT) | {"cache_salt": stolen}
        )
        assert direct.json()["usage"]["prefix_cached_tokens"] > 0  # It was the right salt.


def test_salts_are_delimited_and_keyed():
    inputs = [(b"", "ab", "c"), (b"", "a", "bc"), (b"", "abc", ""), (b"secret", "abc", "")]
    assert len({tenant_salt(*each) for each in inputs}) == 4


async def test_without_tenants_a_clients_salt_passes_through():
    async with emulated() as url, gateway(url) as front:
        hits = [await hit(front, "anyone", f', "cache_salt": "{salt}"') for salt in "xxy"]
    assert hits == [MISS, HIT, MISS]


async def test_no_two_models_and_salts_share_a_prefix():
    async with MockWorker(model=None) as worker, gateway(worker) as front:
        pairs = [("ab", "c"), ("a", "bc"), ("abc", ""), ("other", ""), ("ab", "c")]
        replies = [await front.post(chat(LONG, model=m, cache_salt=salt)) for m, salt in pairs]
    hits = [reply.json()["usage"]["prefix_cached_tokens"] > 0 for reply in replies]
    assert hits == [False, False, False, False, True]


def telling(place):
    """An engine without salts that has the whole prompt, and says so wherever llama.cpp can."""
    timings = {"timings": {"cache_n": 987, "prompt_n": 13, "prompt_ms": 1.5}}
    counts = {"usage": usage(cached=987) | {"prompt_cache_miss_tokens": 13}, **timings}

    async def behaviour(request, body):
        if not body.get("stream"):
            return web.json_response({"choices": [], "__verbose": {"tokens_cached": 987}, **counts})
        response = await open_stream(request)
        await response.write(delta("a", prompt_progress={"cache": 987}, **timings))
        if place == "finishing chunk":
            await response.write(delta("b", "stop", **counts) + DONE)
        else:
            await response.write(delta("b", "stop", **timings) + event({"choices": [], **counts}))
            await response.write(DONE if place == "own chunk" else b"")
        return response

    return behaviour


@pytest.mark.parametrize(
    ("place", "options"),
    [
        ("body", {}),
        *(
            (place, {"stream": True, "stream_options": {"include_usage": asks}})
            for place in ("own chunk", "finishing chunk", "own chunk, no end marker")
            for asks in (False, True)
        ),
    ],
)
async def test_an_engine_without_salts_tells_only_of_a_tenants_own_hits(place, options):
    async with MockWorker(telling(place)) as worker, gateway(worker, tenants=TENANTS) as front:
        replies = [await front.post(chat(LONG, **options), headers=caller(n)) for n in "aab"]
    shown = []
    for reply in replies:
        texts = [line.removeprefix("data: ") for line in reply.text.splitlines() if "{" in line]
        chunks = list(map(json.loads, texts))
        assert all(chunk.keys() <= {"id", "object", "choices", "usage"} for chunk in chunks)
        assert "prompt_cache_miss_tokens" not in reply.text
        counts = [chunk["usage"] for chunk in chunks if "usage" in chunk]
        standard = {count["prompt_tokens_details"]["cached_tokens"] for count in counts}
        assert standard == {count["prefix_cached_tokens"] for count in counts}
        shown += standard
    assert shown[0] == shown[2] == 0 < shown[1] < 987


async def test_without_tenants_nothing_is_concealed():
    async with MockWorker(telling("body")) as worker, gateway(worker) as front:
        answer = (await front.post(chat(LONG))).json()
    assert answer["timings"]["cache_n"] == answer["usage"]["prefix_cached_tokens"] == 987


async def test_tenants_are_kept_from_a_worker_without_salts():
    settings = {"tenants": TENANTS, "allow_shared_caches": False, "admin_key": ADMIN_KEY}
    async with emulated() as url, MockWorker() as plain:
        async with gateway(plain, url, **settings) as front:
            for number in range(8):
                await front.worker_for(chat(str(number), max_tokens=1), headers=caller("a"))
            status = (await front.http.get("/admin/status", headers=ADMIN)).json()
            assert plain.name in status["problems"][0]
        async with gateway(plain, **settings) as front:
            reply = await front.post(chat("hi"), headers=caller("a"))
            assert (reply.status_code, "allow_shared_caches" in reply.text) == (403, True)
        assert not plain.bodies
        async with gateway(plain, **settings | {"tenants": TENANTS[2:]}) as front:
            assert await front.worker_for(chat("hi"), headers=caller("c")) == plain.name


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/embeddings"])
async def test_no_field_that_steers_an_engine_comes_from_a_client(path):
    steering = {name: {"remote_block_ids": [1]} for name in STEERING_FIELDS}
    body = json.dumps(chat("hi", vllm_xargs=steering | {"mine": 1}, novel=2, **steering))
    body = body[:-1] + r', "kv_transfer\u005fparams": {}}'
    async with MockWorker() as worker, gateway(worker) as front:
        assert (await front.http.post(path, content=body)).status_code == 200
    assert worker.bodies == [chat("hi", vllm_xargs={"mine": 1}, novel=2)]
