"""Remote prefill on vLLM and SGLang, against workers that speak each one's fields."""

import asyncio
import contextlib

import pytest
from aiohttp import web

from router.dispatch import handoff
from tests.mocks import chat, gateway, usage
from tests.router.fleet.test_engines import SGLANG_INFO, VLLM_METRICS, card, engine
from tests.support import MODEL, eventually

LONG = "A prompt that fills many blocks. " * 100
NIXL_METRICS = VLLM_METRICS + 'vllm:nixl_xfer_time_seconds_count{engine="0"} 0.0\n'
EXPORTED = {"do_remote_prefill": True, "remote_block_ids": [[1, 2]], "remote_num_tokens": 3}


def asked(worker):
    """Without the gateway's warm-up probe."""
    return [body for body in worker.bodies if "gateway and its worker" not in str(body)]


@contextlib.asynccontextmanager
async def vllm_pair(exported=EXPORTED):
    async def export(request, body):
        choices = [{"index": 0, "text": "a", "prompt_token_ids": [7, 8, 9]}]
        return web.json_response({"choices": choices, "kv_transfer_params": exported})

    prefiller, decoder = (
        engine("vllm", {"/metrics": NIXL_METRICS}, [card(root=MODEL)]) for _ in "pd"
    )
    prefiller.behaviour = export
    async with prefiller, decoder:
        workers = {"url": prefiller.url, "role": "prefill"}, {"url": decoder.url, "role": "decode"}
        async with gateway(*workers, policy="least-load") as front:
            yield front, prefiller, decoder


async def test_vllms_decoder_gets_the_blocks_and_the_very_tokens_that_were_exported():
    async with vllm_pair() as (front, prefiller, decoder):
        async with front.stream(chat(LONG, max_tokens=9)) as response:
            assert b"[DONE]" in await response.aread()
        await front.http.post("/v1/completions", json={"model": "mock", "prompt": LONG})
        export = asked(prefiller)[0]
        assert export["kv_transfer_params"]["do_remote_decode"] and not export["stream"]
        assert export["max_tokens"] == 1 and "stream_options" not in export
        from_chat, from_text = asked(decoder)
        assert from_chat["kv_transfer_params"] == EXPORTED | {"prompt_token_ids": [7, 8, 9]}
        assert (from_text["kv_transfer_params"], from_text["prompt"]) == (EXPORTED, [7, 8, 9])


@pytest.mark.parametrize("hazard", ["stale", "shorter", "pushed", "several choices"])
async def test_vllm_computes_alone_where_a_pull_could_harm_it(monkeypatch, hazard):
    changes = {"shorter": {"remote_num_tokens": 2}, "pushed": {"transfer_mode": "push"}}
    monkeypatch.setattr(handoff, "FRESH_SECONDS", -1 if hazard == "stale" else 5)
    async with vllm_pair(EXPORTED | changes.get(hazard, {})) as (front, _, decoder):
        await front.worker_for(chat(LONG, n=2 if hazard == "several choices" else 1))
        assert "kv_transfer_params" not in asked(decoder)[0]


async def test_a_transfer_that_fails_at_vllm_is_computed_there_instead():
    async with vllm_pair() as (front, _, decoder):

        async def fail_pulls(request, body):
            failed = "kv_transfer_params" in body
            return web.Response(status=500) if failed else await decoder.answer(request, body)

        decoder.behaviour = fail_pulls
        assert await front.worker_for(chat(LONG)) == decoder.name


async def test_a_drained_vllm_passes_on_a_conversation_that_comes_back(monkeypatch):
    monkeypatch.setattr("router.scheduling.handover.MOST_SECONDS", 2)
    old, new = (engine("vllm", {"/metrics": NIXL_METRICS}, [card(root=MODEL)]) for _ in range(2))
    for each in (old, new):
        each.pages["/metrics"] = NIXL_METRICS.replace('blocks="100"', 'blocks="10000"')
    async with old, new, gateway(old) as front:
        await front.worker_for(chat(LONG * 20))
        front.gateway.roster.add(front.gateway.settings.workers[0].at(new.url))
        await eventually(lambda: len(front.gateway.fleet.catalog.targets("mock")) == 2)
        front.gateway.roster.drain(old.name)
        assert await front.worker_for(chat(LONG * 20, "Yes.", "Go on.")) == new.name
        assert asked(old)[-1]["kv_transfer_params"]["do_remote_decode"]
        await eventually(lambda: old.name not in front.gateway.fleet.workers)


def sglang(role, rooms):
    """It answers only once its partner has come to the same room."""
    info = SGLANG_INFO | {"disaggregation_mode": role, "disaggregation_bootstrap_port": 8998}
    worker = engine("sglang", {"/server_info": info})

    async def meet(request, body):
        if body.get("bootstrap_room") is None:
            return web.Response(status=400)
        await rooms.setdefault(body["bootstrap_room"], asyncio.Barrier(2)).wait()
        return await worker.answer(request, body)

    worker.behaviour, worker.usage = meet, usage(cached=64)
    return worker


async def test_sglangs_two_roles_get_each_request_at_once():
    rooms = {}
    async with sglang("prefill", rooms) as prefiller, sglang("decode", rooms) as decoder:
        async with gateway(prefiller, decoder) as front:
            answers = await asyncio.gather(*(front.post(chat(text)) for text in ("Hi", LONG)))
            assert [each.json()["usage"]["prefix_cached_tokens"] for each in answers] == [64, 64]
            assert len(rooms) == 2
            for body in asked(prefiller) + asked(decoder):
                assert (body["bootstrap_host"], body["bootstrap_port"]) == ("127.0.0.1", 8998)
            await eventually(front.is_idle)


async def test_a_failed_sglang_prefill_moves_to_another_and_none_means_no_service():
    async def fail(request, body):
        return web.Response(status=500)

    rooms = {}
    async with sglang("decode", rooms) as decoder, contextlib.AsyncExitStack() as stack:
        bad, good = [await stack.enter_async_context(sglang("prefill", rooms)) for _ in range(2)]
        bad.behaviour = fail
        async with gateway(bad, good, decoder) as front:
            while not asked(bad):
                await front.worker_for(chat(f"Question {len(rooms)}"))
            await stack.aclose()
            await eventually(lambda: not front.gateway.fleet.catalog.targets("mock"))
            assert (await front.post(chat("Hi"))).json()["error"]["code"] == "no_worker"
