"""The gateway in front of our own worker's server, with an emulated runner."""

import asyncio
import contextlib

import pytest

from router.tokenizer.model import ModelTokenizer
from tests.mocks import chat, gateway
from tests.router.callers import ADMIN, ADMIN_KEY, LONG, bearer, caller, emulated, smollm, tenant
from tests.router.tokenizer.conftest import TEMPLATE, llama
from tests.support import MODEL, eventually, free_port
from worker.runners.emulated.timing import Profile

KEY = "the-workers-key"


def saved(folder, template):
    """A tokenizer that adds BOS."""
    hf = llama()
    hf.chat_template = template
    hf.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("restart", [False, True])
async def test_a_restart_or_a_flush_voids_a_workers_prefixes(restart):
    async def predictions():
        replies = [await front.post(chat(f"{n} {LONG}", max_tokens=1)) for n in range(10)]
        return [
            int(r.headers["x-prefixgate-route"].split("chosen=")[1].split(";")[0]) for r in replies
        ]

    port = free_port()
    async with contextlib.AsyncExitStack() as running:
        url = await running.enter_async_context(emulated(port))
        # It is never taken out of service, as when a restart falls between two probes.
        async with gateway(url, health={"interval": 0.05, "failures": 10**6}) as front:
            await predictions()
            assert min(await predictions()) > 400
            [target] = front.gateway.scheduler.targets.values()
            generation = target.shelf.generation
            if restart:
                await running.aclose()
                await running.enter_async_context(emulated(port))
            else:
                await front.http.post(f"{url}/reset_prefix_cache")
            await eventually(lambda: target.shelf.generation != generation)
            assert max(await predictions()) < 50


async def test_gateway_and_worker_count_one_bos_on_every_path(tmp_path):
    folder = saved(tmp_path, TEMPLATE)
    tokenizer = ModelTokenizer.load(folder)
    bos = tokenizer.hf.bos_token_id
    async with emulated(tokenizer=tokenizer, model=folder) as url, gateway(url) as front:
        for path, body, bos_count in [
            ("/v1/chat/completions", chat("hello there"), 1),
            ("/v1/completions", {"prompt": "hello there"}, 1),
            ("/v1/completions", {"prompt": [5, 6, 7]}, 0),
        ]:
            tokens = (await front.http.post(f"{url}/tokenize", json=body)).json()["tokens"]
            reply = await front.http.post(path, json=body | {"max_tokens": 1})
            assert reply.json()["usage"]["prompt_tokens"] == len(tokens)
            assert tokens.count(bos) == bos_count
        assert "routing_doubts_total{" not in (await front.http.get("/metrics")).text


@pytest.mark.parametrize(
    ("template", "why"),
    [(TEMPLATE, "token_mismatch"), ("{{ raise_exception('no') }}", "text_hashes")],
)
async def test_a_wrong_template_fails_nothing_and_is_named_once(tmp_path, caplog, template, why):
    async with emulated() as url, gateway(url, tokenizer=saved(tmp_path, template)) as front:
        for _ in range(3):
            name = await front.worker_for(chat(LONG, max_tokens=1))
        assert f'why="{why}",worker="{name}"}} 3.0' in (await front.http.get("/metrics")).text
        if why == "token_mismatch":
            await eventually(lambda: "chat templates differ" in caplog.text)
    assert caplog.text.count("may match less well") == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prefill_token", [1e-6, 1e-3], ids=["decoding", "prefill"])
async def test_a_client_that_leaves_stops_the_worker_with_keys_on(stream, prefill_token):
    async def used():
        return (await front.http.get(f"{url}/info", headers=bearer(KEY))).json()["used_tokens"]

    async def holds_the_prompt():
        return await used() > 1000

    async def is_free():
        return not await used()

    settings = {"tenants": [tenant("a")], "admin_key": ADMIN_KEY, "worker_api_key": KEY}
    profile = Profile(prefill_token=prefill_token, step_tokens=256)
    body = chat(LONG * 100, stream=stream, max_tokens=50_000, ignore_eos=True)
    async with emulated(api_key=KEY, profile=profile) as url, gateway(url, **settings) as front:
        request = asyncio.create_task(front.post(body, headers=caller("a")))
        await eventually(holds_the_prompt)
        assert (await front.http.get("/ready")).status_code == 200
        request.cancel()
        await eventually(is_free)
        await eventually(front.is_idle)
        metrics = (await front.http.get("/metrics", headers=ADMIN)).text
        assert 'outcome="cancelled"' in metrics and "prefixgate_retries_total 0.0" in metrics


async def test_a_tokenizer_loads_once_and_never_by_a_clients_name(monkeypatch):
    tokenizer, loaded = smollm(), []
    monkeypatch.setattr(ModelTokenizer, "load", lambda name, _: loaded.append(name) or tokenizer)
    async with emulated() as url, gateway(url) as front:
        for model, status in [("mock", 200), ("someone/else", 404), ("mock", 200)]:
            assert (await front.post(chat("hi", model=model, max_tokens=1))).status_code == status
    assert loaded == [MODEL]


async def test_a_gateway_that_has_never_reached_redis_follows_cache_events():
    absent = {"url": f"redis://127.0.0.1:{free_port()}"}
    async with emulated(cache_events=True) as url, gateway(url, redis=absent) as front:
        [target] = front.gateway.scheduler.targets.values()
        await eventually(lambda: target.shelf.exact)
        assert front.gateway.sync.connected is False
