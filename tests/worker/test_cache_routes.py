"""Pins, `debug_config` and cache events, as an operator and a gateway meet them."""

import asyncio
import json
import time
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import pytest
import zmq
import zmq.asyncio
from starlette.testclient import TestClient

from router.fleet.subscriber import Subscriber
from router.index.mirror import Mirror
from router.index.rehash import TokenRehasher
from router.index.tree import PrefixTree
from router.tokenizer.blocks import BlockHasher, pack_tokens
from router.tokenizer.model import ModelTokenizer
from tests.mocks import gateway
from tests.router.callers import emulated, smollm
from tests.support import MODEL, eventually, serving
from worker.api.emulation import emulated_apps
from worker.api.reader import RequestReader
from worker.api.server import build_app
from worker.runners.emulated.runner import EmulatedRunner
from worker.runners.emulated.timing import Profile
from worker.settings import WorkerOptions

SYSTEM = {"messages": [{"role": "system", "content": "Answer in rhyme. " * 12}]}
ASKED = {"messages": [*SYSTEM["messages"], {"role": "user", "content": "Hi"}], "max_tokens": 1}


@pytest.fixture(scope="module")
def tokenizer():
    return ModelTokenizer.load(MODEL)


@asynccontextmanager
async def worker(tokenizer, **options):
    options = WorkerOptions(model=MODEL, cache_tokens=320, **options)
    (app,) = emulated_apps(options, Profile().faster(100), tokenizer)
    async with serving(app) as url, httpx.AsyncClient(base_url=url, trust_env=False) as client:
        yield client


async def cached(client, body):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return (await client.post(path, json=body)).json()["usage"]["prefix_cached_tokens"]


async def flood(client):
    for token in (1000, 1001, 1002):
        await cached(client, {"prompt": [token] * 200, "max_tokens": 1})


async def test_a_pin_outlasts_eviction_until_it_is_removed(tokenizer):
    async with worker(tokenizer) as client:
        pin = (await client.post("/pins", json=SYSTEM)).json()
        assert (await client.post("/pins", json=SYSTEM)).json() == pin
        assert (await client.get("/pins")).json()["pins"] == [pin]
        await flood(client)
        assert await cached(client, ASKED) == pin["tokens"] > 0
        assert await cached(client, ASKED | {"cache_salt": "other"}) == 0

        refused = await client.post("/pins", json=SYSTEM | {"cache_salt": "other"})
        assert (refused.status_code, refused.json()["error"]["code"]) == (409, "pin_quota_exceeded")
        too_long = await client.post("/v1/completions", json={"prompt": [5] * 290})
        assert too_long.status_code == 400

        statuses = [(await client.delete(f"/pins/{pin['id']}")).status_code for _ in range(2)]
        assert statuses == [200, 404]
        await flood(client)
        assert await cached(client, ASKED) == 0


async def test_a_pin_file_is_applied_at_the_start_and_after_a_reset(tokenizer, tmp_path):
    file = tmp_path / "pins.json"
    file.write_text(json.dumps([SYSTEM]))
    async with worker(tokenizer, pin_file=file) as client:
        (pin,) = (await client.get("/pins")).json()["pins"]
        await client.post("/reset_prefix_cache")
        await flood(client)
        assert await cached(client, ASKED) == pin["tokens"]
    with pytest.raises(ValueError, match=r"pin file .* quota"):
        emulated_apps(WorkerOptions(model=MODEL, pin_file=file, pin_quota=0), Profile(), tokenizer)


@pytest.mark.parametrize("allowed", [False, True])
async def test_debug_config_needs_the_operators_leave(tokenizer, allowed):
    async with worker(tokenizer, allow_debug_config=allowed) as client:
        body = ASKED | {"debug_config": {"pinned_system_prompt": True}}
        reply = await client.post("/v1/chat/completions", json=body)
        assert reply.json().get("error", {}).get("param") == (None if allowed else "debug_config")
        assert len((await client.get("/pins")).json()["pins"]) == allowed


async def test_emulated_workers_publish_no_events_unless_asked(tokenizer):
    async with worker(tokenizer) as client:
        assert (await client.get("/info")).json()["events"] is None


async def test_a_late_subscriber_mirrors_every_tier_exactly(tokenizer):
    hasher, tree = BlockHasher(16), PrefixTree(20)
    shelf = tree.shelf("worker")
    bodies = [{"prompt": [t] * 161, "max_tokens": 1, "cache_salt": "s"} for t in range(10, 16)]

    def mirrored():
        root = hasher.root(MODEL, "s")
        chains = [hasher.chain(root, pack_tokens(body["prompt"])) for body in bodies]
        return [tree.match(chain).get(shelf, 0) for chain in chains]

    async with worker(tokenizer, cache_events=True, host_cache_tokens=320) as client:
        info = (await client.get("/info")).json()
        assert info["host_tokens"] == 320
        await cached(client, bodies[0])
        mirror = Mirror(tree, shelf, 16, TokenRehasher(hasher, MODEL), time.monotonic)
        subscriber = Subscriber(mirror, "127.0.0.1", info["events"], info["events_replay"])
        following = asyncio.create_task(subscriber.run())
        await eventually(lambda: mirrored()[0] == 10)
        for body in bodies[1:]:
            await cached(client, body)
        await eventually(lambda: mirrored() == [0, 0, 0, 10, 10, 10])
        assert await cached(client, bodies[3]) == 160
        await client.post("/reset_prefix_cache")
        await eventually(lambda: not any(mirrored()))
        following.cancel()


async def replays(endpoint, key=None):
    with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        if key:
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.curve_serverkey = key
        socket.connect(endpoint.replace("*", "127.0.0.1"))
        await socket.send_multipart([b"", bytes(8)])
        return bool(await socket.poll(500))


async def test_by_default_only_the_workers_own_user_can_read_its_events():
    app = build_app(WorkerOptions(model=MODEL), *parts())
    async with serving(app) as url, httpx.AsyncClient() as http:
        info = (await http.get(f"{url}/info")).json()
        sockets = [Path(info[name].removeprefix("ipc://")) for name in ("events", "events_replay")]
        assert all(each.is_socket() and not each.parent.stat().st_mode & 0o077 for each in sockets)
        assert await replays(info["events_replay"])
    assert not sockets[0].parent.exists()


async def test_a_workers_key_guards_its_events_and_the_gateway_still_follows_them():
    key = "the-workers-key"
    async with emulated(cache_events=True, api_key=key) as url:
        async with gateway(url, worker_api_key=key) as front:
            await eventually(lambda: all(s.exact for s in front.gateway.tree.shelves.values()))
            info = (await front.http.get(f"{url}/info", headers={"x-api-key": key})).json()
            for guess in (None, zmq.curve_keypair()[0]):
                assert not await replays(info["events_replay"], guess)
            assert await replays(info["events_replay"], info["events_key"].encode())


def parts():
    runner = EmulatedRunner(Profile(), [1], len(smollm().hf), time.monotonic)
    return runner, RequestReader(WorkerOptions(model=MODEL), smollm())


def test_a_pin_file_may_begin_with_a_bom(tmp_path):
    chats = [{"messages": [{"role": "system", "content": "Be brief. " * 20}]}]
    (path := tmp_path / "pins.json").write_text(json.dumps(chats), "utf-8-sig")
    with TestClient(build_app(WorkerOptions(model=MODEL, pin_file=path), *parts())) as client:
        assert "pinned_tokens 0.0" not in client.get("/metrics").text
