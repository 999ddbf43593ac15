"""One worker pulls a prefix from another. Whatever goes wrong, the text is the local run's."""

import asyncio

import msgspec
import pytest

from router.protocol import transfer as wire
from tests.mocks import MockWorker
from tests.support import eventually
from tests.worker.peers import KEY, damaged_link, peer, tiny_chat_model
from tests.worker.rig import prompt
from worker.api import frames

TEXT = prompt(500)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(frames, "PIECE_TOKENS", 32)


def pulling(url, key=KEY, timeout=10, moves=False):
    return {wire.PULL_FIELD: msgspec.to_builtins(wire.pull_order(key, url, timeout, moves))}


@pytest.mark.parametrize("tier", [None, "host_cache_tokens", "disk_cache_tokens"])
async def test_a_prefix_is_pulled_from_any_tier(model, tmp_path, tier):
    sizes = {"cache_tokens": 640, "disk_cache_folder": tmp_path} | ({tier: 4096} if tier else {})
    async with peer(model, **sizes) as source, peer(model) as target:
        text, _ = await source.complete(TEXT)
        if tier:
            await source.complete(prompt(600, 1))
        await target.complete(TEXT[:100])
        pulled_text, usage = await target.complete(TEXT, **pulling(source.url))
        assert (pulled_text, usage["prefix_cached_tokens"]) == (text, 496)
        assert usage["pulled_tokens"] == 400
        await asyncio.gather(source.settles(), target.settles())


@pytest.mark.parametrize("damage", ["cut", "flip", "hang"])
async def test_a_damaged_transfer_keeps_its_whole_pieces_and_computes_the_rest(model, damage):
    async with peer(model) as source, peer(model) as target:
        text, _ = await source.complete(TEXT)
        async with damaged_link(source.url, damage, after=100_000) as url:
            pulled_text, usage = await target.complete(TEXT, **pulling(url, timeout=1))
        assert pulled_text == text
        assert 0 < usage["prefix_cached_tokens"] == usage["pulled_tokens"] < 400
        assert (await target.complete(TEXT))[0] == text
        await asyncio.gather(source.settles(), target.settles())


async def test_a_client_that_leaves_in_mid_transfer_leaves_no_page_locked(model):
    async with peer(model) as source, peer(model) as target:
        await source.complete(TEXT)
        async with damaged_link(source.url, "hang", after=100_000) as url:
            asking = asyncio.create_task(target.complete(TEXT, **pulling(url, timeout=100)))
            await eventually(lambda: target.engine.scheduler.transfers.received_pages)
            asking.cancel()
            await asyncio.gather(source.settles(), target.settles())


@pytest.mark.parametrize(
    "difference", [{"dtype": "bfloat16"}, {"block_size": 8}, {"api_key": "another-key"}, "weights"]
)
async def test_only_like_workers_swap_pages(model, tmp_path, difference):
    other = model if difference != "weights" else tiny_chat_model(tmp_path, rms_norm_eps=0.1)
    options = {} if difference == "weights" else difference
    async with peer(other, **options) as source, peer(model) as target:
        source.http.headers["authorization"] = f"Bearer {options.get('api_key', KEY)}"
        await source.complete(TEXT)
        _, usage = await target.complete(TEXT, **pulling(source.url))
        assert usage["prefix_cached_tokens"] == 0


async def test_another_salt_pulls_nothing(model):
    async with peer(model) as source, peer(model) as target:
        await source.complete(TEXT, cache_salt="one")
        for salt, cached in (("two", 0), ("", 0), ("one", 496)):
            _, usage = await target.complete(TEXT, cache_salt=salt, **pulling(source.url))
            assert usage["prefix_cached_tokens"] == cached


async def test_the_key_is_shown_only_to_a_source_that_its_holder_has_named(model):
    async with MockWorker() as stranger, peer(model) as target:
        await target.complete(TEXT, **pulling(f"{stranger.url}/v1", key="a-guess"))
        assert not stranger.headers


async def test_a_prefix_that_has_moved_is_evicted_first(model):
    async with peer(model, cache_tokens=1100) as source, peer(model) as target:
        for text in (older := prompt(500, 1), TEXT):
            await source.complete(text, max_tokens=1)
        await target.complete(TEXT, **pulling(source.url, moves=True))
        await source.complete(prompt(500, 2))
        assert (await source.complete(older))[1]["prefix_cached_tokens"] == 496


@pytest.mark.parametrize(
    ("options", "statuses"),
    [
        ({}, [400, 400, 200]),
        ({"api_key": None}, [400, 400, 404]),
        ({"api_key": None, "host": "192.0.2.1", "allow_public_without_keys": True}, [404] * 3),
    ],
)
async def test_without_a_key_no_prompt_is_listed_and_only_loopback_has_transfers(
    model, options, statuses
):
    async with peer(model, **options) as worker:
        paths = wire.PAGES_PATH, wire.PULL_PATH, wire.PREFIXES_PATH
        answers = [await worker.http.post(path, content=b"\xc1") for path in paths]
        assert [answer.status_code for answer in answers] == statuses
