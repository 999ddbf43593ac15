import asyncio
import json
import sqlite3
import subprocess
import sys
from contextlib import AsyncExitStack, closing, contextmanager

import httpx
import openai
import pytest

from router.frontends.batch.api import objects, runs, store, upload
from tests.mocks import MockWorker, chat, gateway
from tests.support import eventually, free_port

CHAT = "/v1/chat/completions"
TENANTS = [{"name": name, "keys": [f"key-of-{name}"]} for name in ("ann", "bob")]


def jsonl(*bodies, url=CHAT):
    lines = [
        {"custom_id": f"r{i}", "method": "POST", "url": url, "body": body}
        for i, body in enumerate(bodies)
    ]
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def questions(count):
    return jsonl(*(chat(f"question {i}") for i in range(count)))


def client_of(url, key="none"):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


async def put(client, content=b"{}", **options):
    return await client.files.create(file=("in.jsonl", content), purpose="batch", **options)


async def order(client, file_id, **options):
    fields = {"endpoint": CHAT, "completion_window": "24h"} | options
    return await client.batches.create(input_file_id=file_id, **fields)


async def submit(client, content, **options):
    return await order(client, (await put(client, content)).id, **options)


async def reaching(client, batch, status, completed=0):
    async def reached():
        found = await client.batches.retrieve(batch.id)
        return found.status == status and found.request_counts.completed >= completed and found

    return await eventually(reached)


async def results(client, file_id):
    return [json.loads(line) for line in (await client.files.content(file_id)).text.splitlines()]


async def refusal(call):
    with pytest.raises(openai.APIStatusError) as caught:
        await call
    return caught.value


@pytest.fixture
async def worker():
    async with MockWorker() as worker:
        yield worker


@pytest.fixture
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture
async def client(worker, folder):
    async with gateway(worker, batch={"folder": str(folder)}) as front:
        yield front.openai


async def test_files_are_stored_privately_listed_and_deleted(client, folder):
    content = bytes(range(256)) * 4000
    first, second = await put(client, content), await put(client)
    assert (first.bytes, first.filename) == (len(content), "in.jsonl")
    assert await client.files.retrieve(first.id) == first
    assert (await client.files.content(first.id)).content == content
    assert not [path for path in folder.rglob("*") if path.stat().st_mode & 0o077]
    assert [file async for file in client.files.list(limit=1)] == [second, first]
    assert not (await client.files.list(purpose="batch_output")).data
    async for file in client.files.list(limit=1, order="asc"):
        assert (await client.files.delete(file.id)).deleted
    assert (await refusal(client.files.content(first.id))).status_code == 404
    assert not list((folder / "files").iterdir())


async def test_a_batch_gives_an_output_file_and_an_error_file(client):
    batch = await submit(client, jsonl(chat("a"), chat("b", model="absent")), metadata={"k": "v"})
    batch = await reaching(client, batch, "completed")
    assert batch.request_counts.to_dict() == {"total": 2, "completed": 1, "failed": 1}
    [good] = await results(client, batch.output_file_id)
    [bad] = await results(client, batch.error_file_id)
    assert good["response"]["body"]["choices"][0]["message"]["content"] == "ab"
    assert (bad["custom_id"], bad["response"]["status_code"]) == ("r1", 404)
    assert [found.metadata async for found in client.batches.list()] == [{"k": "v"}]
    assert "too late" in (await refusal(client.batches.cancel(batch.id))).message


async def test_bad_lines_fail_the_batch_with_their_numbers(client, worker):
    batch = await submit(client, jsonl({"prompt": "a"}, url="/v1/completions") + b"nonsense")
    batch = await reaching(client, batch, "failed")
    assert sorted(error.line for error in batch.errors.data) == [1, 2]
    assert not worker.bodies


async def test_bad_requests_name_their_cause_and_store_nothing(client, folder, monkeypatch):
    monkeypatch.setattr(upload, "LARGEST_FILE", 100)
    brief = {"anchor": "created_at", "seconds": 1}
    for call, cause in [
        (put(client, b"x" * 101), "over the limit"),
        (put(client, b"x" * 100_000), "over the limit"),
        (put(client, expires_after=brief), "seconds"),
        (client.files.create(file=b"x", purpose="vision"), "purpose"),
        (order(client, "file-absent"), "no file"),
        (order(client, "file-absent", completion_window="1h"), "completion_window"),
        (client.files.list(limit=0), "limit"),
    ]:
        assert cause in (await refusal(call)).message
    assert not list((folder / "files").iterdir())


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
async def test_a_stopped_batch_accounts_for_every_line(client, worker, monkeypatch, ending):
    worker.gate.clear()
    if ending == "expired":
        monkeypatch.setattr(objects, "DAY", 2)
    batch = await submit(client, questions(3))
    if ending == "cancelled":
        await eventually(lambda: worker.active)
        assert (await refusal(client.files.delete(batch.input_file_id))).code == "file_in_use"
        assert (await client.batches.cancel(batch.id)).status == "cancelling"
    batch = await reaching(client, batch, ending)
    errors = await results(client, batch.error_file_id)
    assert [error["error"]["code"] for error in errors] == [f"batch_{ending}"] * 3
    await eventually(lambda: not worker.active)


async def test_files_expire(worker, folder, monkeypatch):
    monkeypatch.setattr(runs, "SWEEP_INTERVAL", 0.01)
    async with gateway(worker, batch={"folder": str(folder)}) as front:
        client = front.openai
        kept = await put(client)
        brief = await put(client, expires_after={"anchor": "created_at", "seconds": 3600})
        monkeypatch.setattr(store, "now", lambda: brief.expires_at)
        await eventually(lambda: not (folder / "files" / brief.id).exists())
        assert (await client.files.list()).data == [kept]


async def test_each_tenant_has_its_own_files_batches_and_quota(worker, folder):
    settings = {"folder": str(folder), "tenant_bytes": 5000}
    async with gateway(worker, batch=settings, tenants=TENANTS) as front:
        ann, bob = client_of(front.url, "key-of-ann"), client_of(front.url, "key-of-bob")
        batch = await reaching(ann, await submit(ann, questions(1)), "completed")
        for call in (
            bob.files.content(batch.output_file_id),
            bob.files.delete(batch.input_file_id),
            bob.batches.retrieve(batch.id),
            bob.batches.cancel(batch.id),
            order(bob, batch.input_file_id),
        ):
            assert (await refusal(call)).status_code == 404
        assert (await bob.files.list()).data == (await bob.batches.list()).data == []
        assert (await refusal(put(ann, b"x" * 5000))).code == "storage_quota_exceeded"
        assert (await put(bob, b"x" * 5000)).bytes == 5000
        assert (await refusal(front.openai.files.list())).status_code == 401


async def test_others_forward_to_the_owner_and_one_takes_over(worker, folder):
    shared = {"batch": {"folder": str(folder)}, "tenants": TENANTS}
    async with AsyncExitStack() as first:
        await first.enter_async_context(gateway(worker, **shared))
        async with (
            gateway(worker, **shared) as sibling,
            gateway(worker, batch={"owner_url": sibling.url}, tenants=TENANTS) as replica,
        ):
            client = client_of(replica.url, "key-of-ann")
            batch = await reaching(client, await submit(client, questions(2)), "completed")
            assert len(await results(client, batch.output_file_id)) == 2
            await first.aclose()
            patient = client.with_options(max_retries=5)
            assert await patient.batches.retrieve(batch.id) == batch


async def test_without_a_folder_the_routes_say_what_to_set(worker):
    async with gateway(worker) as front:
        assert "batch.folder" in (await refusal(front.openai.batches.list())).message


def test_a_newer_format_is_refused(folder):
    with closing(sqlite3.connect(folder / "state.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(ValueError, match="format version 2"):
        store.Store(folder, quota=1)


@contextmanager
def process_killed_afterwards(config):
    command = [sys.executable, "-m", "prefixgate", "serve", "--config", str(config)]
    with subprocess.Popen(command) as process:
        try:
            yield
        finally:
            process.kill()


async def test_after_a_kill_every_line_has_exactly_one_result(worker, folder, tmp_path):
    async def answer_only_ten(request, body):
        if len(worker.bodies) > 10:
            await asyncio.Event().wait()
        return await worker.answer(request, body)

    port, config = free_port(), tmp_path / "config.yaml"
    settings = {"port": port, "workers": [worker.url], "batch": {"folder": str(folder)}}
    config.write_text(json.dumps(settings))
    worker.behaviour, url = answer_only_ten, f"http://127.0.0.1:{port}"
    client = client_of(url)

    async def ready():
        try:
            async with httpx.AsyncClient() as http:
                return (await http.get(f"{url}/ready")).is_success
        except httpx.TransportError:
            await asyncio.sleep(0.1)

    with process_killed_afterwards(config):
        await eventually(ready, 60)
        batch = await submit(client, questions(40))
        await reaching(client, batch, "in_progress", completed=10)
    [output] = (folder / "files").glob("*-output")
    output.write_bytes(output.read_bytes() + b'{"custom_id": "torn')
    (folder / "files" / "file-half-uploaded").touch()
    await eventually(lambda: not worker.active)
    worker.behaviour, worker.bodies = None, []
    async with gateway(worker, batch=settings["batch"]) as front:
        batch = await reaching(front.openai, batch, "completed")
        ids = [result["custom_id"] for result in await results(front.openai, batch.output_file_id)]
    assert sorted(ids) == sorted(f"r{i}" for i in range(40))
    assert (len(worker.bodies), batch.error_file_id) == (30, None)
    assert len(list((folder / "files").iterdir())) == 2
