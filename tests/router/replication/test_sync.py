"""Gateways that share a real Redis."""

import asyncio
import signal

import pytest
import redis

from tests.mocks import MockWorker, chat, gateway
from tests.support import RedisServer, eventually

CHATS = [f"Chat {number} has a planted secret. " * 100 for number in range(16)]
TREE = "prefixgate:v1:{default}:tree"


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        server.client = redis.Redis(port=server.port)
        server.settings = {"url": server.url, "lease": 0.5, "timeout": 0.3}
        yield server


@pytest.fixture
async def workers():
    async with MockWorker() as a, MockWorker() as b, MockWorker() as c:
        yield a, b, c


async def homes(front, *later_turn):
    return [await front.worker_for(chat(text, *later_turn)) for text in CHATS]


def prefixes(front):
    return len(front.gateway.tree.root.children)


async def test_a_new_gateway_loads_the_tree_from_redis_alone(server, workers):
    async with gateway(*workers, redis=server.settings) as first:
        expected = await homes(first)
    server.client.delete("prefixgate:v1:{default}:feed")
    async with gateway(*workers, redis=server.settings) as second:
        assert await homes(second, "ab", "More.") == expected
    assert not any(b"planted" in server.client.dump(key) for key in server.client.scan_iter())


async def test_running_gateways_share_prefixes_and_load(server, workers):
    async with gateway(*workers, redis=server.settings) as first:
        async with gateway(*workers, redis=server.settings) as second:
            expected = await homes(first)
            await eventually(lambda: prefixes(second) == len(CHATS) and second.is_idle())
            assert await homes(second, "ab", "More.") == expected
            for worker in workers:
                worker.gate.clear()
            streams = asyncio.gather(*(second.post(chat(text, stream=True)) for text in CHATS))
            await eventually(lambda: first.load() == len(CHATS))
            await asyncio.sleep(1)  # Past the lease: a live gateway's streams stay counted.
            assert first.load() == len(CHATS)
            for worker in workers:
                worker.gate.set()
            await streams
            await eventually(first.is_idle)


async def test_a_gateway_that_missed_part_of_the_feed_reloads(server, workers):
    async with gateway(*workers, redis=server.settings) as leader:
        async with gateway(*workers, redis=server.settings | {"sync_interval": 1000}) as late:
            await homes(leader)
            await eventually(lambda: server.client.hlen(TREE) > len(CHATS))
            server.client.xtrim("prefixgate:v1:{default}:feed", 0, approximate=False)
            for _ in range(2):
                await late.gateway.sync.step()
            assert prefixes(late) == len(CHATS)


async def test_a_lost_feed_does_not_keep_the_tree_from_being_saved(server, workers):
    async with gateway(*workers, redis=server.settings) as first:
        await homes(first)
    server.client.delete("prefixgate:v1:{default}:feed")
    server.client.hset("prefixgate:v1:{default}:state", "saved", 0)
    async with gateway(*workers, redis=server.settings) as second:
        await second.worker_for(chat("Something new. " * 100))
        await eventually(lambda: server.client.hlen(TREE) > len(CHATS) + 1)


async def test_a_slow_redis_fails_nothing_and_leaves_no_load(server, workers, caplog):
    async with gateway(*workers, redis=server.settings) as first:
        async with gateway(*workers, redis=server.settings) as second:
            expected = await homes(first)
            await eventually(lambda: prefixes(second) == len(CHATS))
            server.client.client_pause(1000)
            assert await homes(second) == expected
            await eventually(lambda: caplog.text.count("Redis is unavailable") == 2)
            await eventually(lambda: first.gateway.sync.connected and second.gateway.sync.connected)
            await eventually(lambda: first.is_idle() and second.is_idle())


async def test_a_full_redis_fails_nothing_and_catches_up(server, workers, caplog):
    async with gateway(*workers, redis=server.settings) as first:
        server.client.config_set("maxmemory", 1)
        expected = await homes(first)
        await eventually(lambda: server.client.info("errorstats").get("errorstat_OOM"))
        await asyncio.sleep(0.6)  # Further attempts fail, and say nothing more.
        assert await homes(first) == expected
        server.client.config_set("maxmemory", 0)
        await eventually(lambda: server.client.hlen(TREE) > len(CHATS))
    assert caplog.text.count("Redis is unavailable") == 1


async def test_a_redis_that_the_feed_has_filled_recovers(server, workers):
    server.client.hset("prefixgate:v1:{default}:state", mapping={"epoch": "old", "head": 1})
    server.client.xadd("prefixgate:v1:{default}:feed", {"gone": bytes(2**23)}, id="1-0")
    server.client.config_set("maxmemory", 2**22)
    async with gateway(*workers, redis=server.settings) as first:
        await homes(first)
        await eventually(lambda: server.client.hlen(TREE) > len(CHATS))


async def test_a_frozen_then_emptied_redis_fails_nothing_and_is_rebuilt(server, workers, caplog):
    async with gateway(*workers, redis=server.settings) as first:
        server.process.send_signal(signal.SIGSTOP)
        expected = await homes(first)
        await eventually(lambda: not first.gateway.sync.connected)
        assert await homes(first) == expected
        server.stop()
        server.start()
        await eventually(lambda: server.client.hlen(TREE) > len(CHATS))
        async with gateway(*workers, redis=server.settings) as second:
            assert await homes(second) == expected
    assert caplog.text.count("Redis is unavailable") == 1
