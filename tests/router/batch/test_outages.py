"""A batch waits out the fleet's faults, and fails only the lines that are at fault themselves."""

import asyncio
import errno
import gzip
import io
import sqlite3
from pathlib import Path

import pytest
from aiohttp import web

from router.frontends.batch.api import results as stored_results
from router.frontends.batch.api.store import Store
from router.frontends.batch.lines import scan
from router.frontends.batch.outages import OWN_TRIES
from router.protocol.errors import ApiError
from router.settings.gateway import Settings
from router.waiting import first_error
from tests.batches import grouped, request, write
from tests.mocks import MockWorker, gateway, usage
from tests.router.batch.test_api import (
    TENANTS,
    client_of,
    put,
    questions,
    reaching,
    refusal,
    results,
    submit,
)
from tests.router.batch.test_runner import run
from tests.support import eventually, free_port

LINES = [request(str(number), str(number)) for number in range(20)]


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    for name in ("sender.FIRST_PAUSE", "sender.LONGEST_PAUSE", "api.results.STORAGE_RETRY"):
        monkeypatch.setattr(f"router.frontends.batch.{name}", 0.02)
    monkeypatch.setattr("router.frontends.batch.api.runs.STORAGE_RETRY", 0.02)


async def test_a_model_that_comes_up_after_another_is_waited_for(tmp_path):
    late = MockWorker()
    late.port = free_port()
    async with MockWorker(model="other") as other, gateway(other, late) as front:
        batch = asyncio.create_task(run(front, tmp_path, LINES))
        await asyncio.sleep(0.5)
        async with late:
            totals, _ = await batch
    assert (totals.completed, totals.failed) == (20, 0)


@pytest.mark.parametrize("lines", [LINES, grouped(4, 5)], ids=["unsorted", "sorted"])
@pytest.mark.parametrize("fault", ["restart", "reset", 500, 503, 404, 401])
async def test_an_outage_of_the_only_worker_fails_no_line(tmp_path, fault, lines):
    async def faulty(request, body):
        if fault == "reset":
            request.transport.abort()
        return web.json_response({"error": "model"}, status=500 if fault == "reset" else fault)

    health = {"interval": 0.02, "cooldown": 0.01}
    async with MockWorker(faulty) as worker, gateway(worker, health=health) as front:
        if fault == "restart":
            worker.behaviour = None
            worker.gate.clear()
        batch = asyncio.create_task(run(front, tmp_path, lines))
        await eventually(lambda: worker.bodies)
        if fault == "restart":
            await worker.__aexit__()
        await asyncio.sleep(3 * OWN_TRIES * 0.02)
        worker.behaviour = None
        worker.gate.set()
        if fault == "restart":
            await worker.__aenter__()
        totals, _ = await batch
    assert (totals.completed, totals.failed) == (20, 0)


@pytest.mark.parametrize(("status", "tries"), [(500, OWN_TRIES), (400, 1)])
async def test_a_line_that_fails_on_a_working_worker_fails_alone(tmp_path, status, tries):
    async def picky(request, body):
        if body.get("user") == "7":
            return web.json_response({}, status=status)
        return await worker.answer(request, body)

    async with MockWorker(picky) as worker, gateway(worker) as front:
        totals, answers = await run(front, tmp_path, LINES)
    assert (totals.completed, answers["7"]["status_code"]) == (19, status)
    assert sum(body.get("user") == "7" for body in worker.bodies) == tries


async def test_an_input_that_is_overwritten_stops_the_batch(tmp_path, monkeypatch):
    async def overwriting(request, body):
        write(tmp_path / "in", reversed(lines))
        return await worker.answer(request, body)

    monkeypatch.setattr("router.frontends.batch.runner.MOST_OPEN", 1)
    lines = [request(str(number), "long " * (io.DEFAULT_BUFFER_SIZE // 4)) for number in range(10)]
    async with MockWorker(overwriting) as worker, gateway(worker) as front:
        with pytest.raises((ApiError, ExceptionGroup)) as caught:
            await run(front, tmp_path, lines, sort=False)
    assert first_error(caught.value).code == "input_changed" and len(worker.bodies) == 1


async def test_a_gzip_file_runs_like_a_plain_one(tmp_path):
    content = gzip.compress(questions(3))
    async with MockWorker() as worker, gateway(worker, batch={"folder": str(tmp_path)}) as front:
        await reaching(front.openai, await submit(front.openai, content), "completed", 3)
        batch = await reaching(front.openai, await submit(front.openai, content[:-9]), "failed")
    assert "gzip file is damaged" in batch.errors.data[0].message


def test_a_gzip_bomb_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("router.frontends.batch.lines.MOST_BYTES", 2**21)
    (path := tmp_path / "in").write_bytes(gzip.compress(bytes(2**23)))
    with pytest.raises(ApiError, match="at most"):
        scan(path)


@pytest.mark.parametrize("text", ['[\n  {\n "custom_id": "a"\n}\n]', '{\n "custom_id": "a"\n}'])
def test_json_that_is_not_one_request_a_line_gets_one_message(tmp_path, text):
    (path := tmp_path / "in").write_text(text)
    [problem] = scan(path).problems
    assert "one request a line" in problem.message


async def test_a_removed_tenants_batch_ends(tmp_path, monkeypatch):
    monkeypatch.setattr("router.frontends.batch.runner.MOST_OPEN", 1)
    settings = {"tenants": TENANTS, "batch": {"folder": str(tmp_path)}}
    async with MockWorker() as worker, gateway(worker, **settings) as front:
        worker.gate.clear()
        batch = await submit(client := client_of(front.url, "key-of-ann"), questions(5))
        await eventually(lambda: worker.active)
        front.gateway.tenants.configure(Settings(tenants=TENANTS[1:]))
        worker.gate.set()
        await eventually(lambda: next(tmp_path.glob("files/*-error")).stat().st_size)
        front.gateway.tenants.configure(Settings(tenants=TENANTS))
        batch = await reaching(client, batch, "failed")
    assert batch.errors.data[0].code == "unknown_tenant" and len(worker.bodies) == 1


@pytest.mark.parametrize("full", ["results", "database"])
async def test_a_batch_outlasts_a_full_disk(tmp_path, full):
    def tearing(path: Path):
        failures.append(path.write_bytes(path.read_bytes() + b'{"id": "cut sh'))
        raise OSError(errno.ENOSPC, "No space left on device")

    def refusing(*_):
        failures.append(None)
        raise sqlite3.OperationalError("database or disk is full")

    failures = []
    async with MockWorker() as worker, gateway(worker, batch={"folder": str(tmp_path)}) as front:
        worker.gate.clear()
        batch = await submit(client := front.openai, questions(3))
        await eventually(lambda: worker.active)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Store, "save", refusing)
            if full == "results":
                patch.setattr(stored_results, "append_privately", tearing)
            worker.gate.set()
            await eventually(lambda: len(failures) > 3)
            assert (await refusal(put(client))).status_code == 507
            assert (await client.batches.retrieve(batch.id)).status == "in_progress"
        batch = await reaching(client, batch, "completed", 3)
        assert len(await results(client, batch.output_file_id)) == len(worker.bodies) == 3


async def test_a_prefill_before_an_outage_is_no_hit_for_its_own_line(tmp_path):
    async def caching(request, body):
        if len(worker.bodies) in (2, 3):
            return web.json_response({}, status=503)
        return web.json_response({"usage": usage(cached=900 * (len(worker.bodies) > 1))})

    async with MockWorker(caching) as worker, gateway(worker) as front:
        totals, _ = await run(front, tmp_path, grouped(1, 2))
    assert (totals.completed, totals.cached_tokens) == (2, 900)
