"""What the first release stored opens whole, and its gateways can share a Redis with this one's.

Commit 94a8a02 wrote everything in `first/`, in front of the mock workers. Never write it again.
"""

import json
import shutil
import time
from base64 import b64decode
from pathlib import Path

import msgspec
import pytest
import redis

from prefixgate.batch.journal import open_journal
from prefixgate.cli import main
from prefixgate.profiles import read_profile
from router.accounting.reading import read_records
from router.accounting.record import TracedRecord
from router.frontends.batch.lines import scan
from router.protocol.events import Tier
from tests.mocks import MockWorker, chat, gateway
from tests.support import RedisServer, eventually

DUMP = json.loads((Path(__file__).parent / "first" / "redis.json").read_text())
PREFIX = "prefixgate:v1:{default}:"
TENANT, ADMIN = {"x-api-key": "a-tenants-key"}, {"x-api-key": "the-admins-key"}
KEYS = {"api_key": TENANT["x-api-key"], "admin_key": ADMIN["x-api-key"]}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the files, with the clock set back to when they were written."""
    clock, elapsed = time.time, time.time() - DUMP["time"]
    monkeypatch.setattr(time, "time", lambda: clock() - elapsed)
    return shutil.copytree(Path(__file__).parent / "first", tmp_path / "first")


def test_a_timing_profile_opens_whole(stored):
    path = stored / "profile.json"
    assert (
        msgspec.to_builtins(read_profile(str(path))).items() >= json.loads(path.read_text()).items()
    )


def decoded(fields):
    return {b64decode(name): b64decode(value) for name, value in fields.items()}


@pytest.fixture
def server(tmp_path, stored):
    with RedisServer(tmp_path) as server, redis.Redis(port=server.port) as server.client:
        for key, value in DUMP["keys"].items():
            if "hash" in value:
                server.client.hset(key, mapping=decoded(value["hash"]))
            for position, fields in value.get("stream", {}).items():
                server.client.xadd(key, decoded(fields), id=position)
        server.client.hset(PREFIX + "state", "kept_until", 0)  # Its leader is long gone.
        yield server


async def test_a_batch_folder_keeps_its_results_and_its_unfinished_batch_ends(stored):
    settings = {"batch": {"folder": str(stored / "batches")}}
    async with MockWorker() as worker, gateway(worker, **settings) as front:
        client = front.openai

        async def all_ended():
            batches = (await client.batches.list()).data
            return all(batch.status == "completed" for batch in batches) and batches

        batches = await eventually(all_ended)
        for batch in batches:
            lines = (await client.files.content(batch.output_file_id)).text.splitlines()
            assert sorted(json.loads(line)["custom_id"] for line in lines) == list("012345")
    assert len(batches) == 2
    assert sorted(body["user"] for body in worker.bodies) == list("135")


def test_a_journal_resumes(stored):
    source, output = stored / "batch.jsonl", stored / "results.jsonl"
    with open_journal(source, output, lines := scan(source).lines, None) as journal:
        assert [line.custom_id for line in journal.left] == list("135")
        journal.add({"id": "new", "custom_id": "1", "response": {"status_code": 200}})
    with open_journal(source, output, lines, None) as journal:
        assert [line.custom_id for line in journal.left] == list("35")
    with open_journal(source, output, lines[::2], None) as journal:
        journal.write_out(output)
    results = [json.loads(line)["response"] for line in output.read_text().splitlines()]
    assert [each["body"]["choices"][0]["message"]["content"] for each in results] == ["ab"] * 3


def test_a_usage_log_is_read_and_summed(stored, capsys):
    records = list(read_records([stored / "usage"], TracedRecord))
    assert [(r.worker, r.cached_tokens, len(r.blocks) > 0) for r in records] == [
        (worker, 256, True) for worker in "ababab"
    ]
    assert main(["stats", str(stored / "usage"), "--by", "gpu", "--csv"]) == 0
    assert "h100,3,0,1200,768,6,0.64" in capsys.readouterr().out


async def test_a_redis_dump_gives_its_tree_its_feed_and_its_traffic(server):
    async with MockWorker() as a, MockWorker() as b:
        workers = {"url": a.url, "name": "a"}, {"url": b.url, "name": "b"}
        async with gateway(*workers, redis={"url": server.url}, **KEYS) as front:
            page = (await front.http.get("/admin/activity", headers=ADMIN)).json()
            # The last two had reached only the feed.
            chats = [chat(f"Chat {number} is long. " * 100) for number in range(6)]
            answers = [(await front.post(each, headers=TENANT)).headers for each in chats]
    assert (page["totals"]["requests"], page["totals"]["hit_rate"]) == (6, 0.64)
    assert [headers["x-prefixgate-worker"] for headers in answers] == list("ababab")
    assert all(headers["x-prefixgate-route"].startswith("match") for headers in answers)


async def test_its_report_is_heard_and_a_newer_gateways_changes_are_skipped(server, caplog):
    [(name, leased)] = decoded(DUMP["keys"][PREFIX + "loads"]["hash"]).items()
    for_ever = msgspec.msgpack.encode(1e15)[1:]  # The lease's end: a big-endian double.
    server.client.hset(PREFIX + "loads", name, for_ever + leased[8:])
    async with gateway(redis={"url": server.url}, **KEYS) as front:
        changes = [["Teleported", "a", 7], ["Described", "new", 50, "", "a later field"]]
        number = server.client.hincrby(PREFIX + "state", "head")
        server.client.xadd(PREFIX + "feed", {name: msgspec.msgpack.encode(changes)}, f"{number}-0")
        await eventually(lambda: "new" in front.gateway.tree.shelves)
        assert (await front.http.get("/admin/status", headers=ADMIN)).json()["gateways"] == 2
    assert "Redis is unavailable" not in caplog.text


FIRST_FEED = {
    "Claimed": (int, str, bytes),
    "Released": (int, int | None),
    "Described": (str, int, str),
    "Expired": (str, float),
    "Spared": (str, int),
    "Confirmed": (str, bytes),
    "Evicted": (str, bytes, int),
}
"""The kinds that the first release reads, with their fields. It takes any other for an outage."""


async def test_it_can_read_every_change_that_this_gateway_writes(tmp_path):
    with RedisServer(tmp_path) as server:
        async with MockWorker() as worker, gateway(worker, redis={"url": server.url}) as front:
            await front.post(chat("word " * 100))
            tree, hashes = front.gateway.tree, bytes(range(24))
            shelf = tree.shelves[worker.name]
            tree.describe(shelf, 100, "")
            tree.set_view(shelf, True, 100)
            tree.confirm(shelf, hashes, 0)
            tree.set_tier(shelf, hashes, 1, Tier.HOST)
            tree.remove(shelf, hashes, 1)
            tree.correct(shelf, 0.0, 1.0)
        feed = redis.Redis(port=server.port).xrange(PREFIX + "feed")
    batches = [msgspec.msgpack.decode(batch) for _, entry in feed for batch in entry.values()]
    changes = [change for batch in batches for change in batch]
    assert {kind for kind, *_ in changes} == FIRST_FEED.keys()
    for kind, *fields in changes:
        assert len(fields) >= len(FIRST_FEED[kind])
        assert all(map(isinstance, fields, FIRST_FEED[kind], strict=False))
