"""Each request leaves one true record, and never waits for it to be written."""

import asyncio
import base64
import errno
import os
import threading

import pytest
from aiohttp import web

from router.accounting import log
from router.accounting.log import UsageLog
from router.frontends.batch.lines import scan
from router.frontends.batch.runner import run_batch
from router.settings.gateway import UsageSettings
from tests.batches import request, write
from tests.mocks import MockWorker, chat, gateway, usage
from tests.records import logged, record
from tests.router.callers import ADMIN, ADMIN_KEY, LONG, caller, emulated, key, tenant
from tests.support import MODEL, eventually

LABELS = {"gpu": "h100", "provider": "acme"}


async def test_a_record_agrees_with_what_the_client_was_told(tmp_path):
    settings = {"usage": {"folder": str(tmp_path)}, "tenants": [tenant("team")]}
    async with emulated() as url:
        worker = {"url": url, "name": "gpu-1", "labels": LABELS, "hourly_cost": 2.5}
        async with gateway(worker, tokenizer=MODEL, **settings) as front:
            body = chat(LONG, max_tokens=5, ignore_eos=True)
            await front.post(body | {"stream": True}, headers=caller("team"))
            reply = await front.post(body, headers=caller("team"))
    cold, warm = logged(tmp_path)
    told = reply.json()["usage"]
    assert told["prefix_cached_tokens"] > 0
    expected = {
        "id": reply.headers["x-request-id"],
        "tenant": "team",
        "model": "mock",
        "worker": "gpu-1",
        "labels": LABELS,
        "hourly_cost": 2.5,
        "outcome": "ok",
        "error": None,
        "reason": "match",
        "attempts": 1,
        "prompt_tokens": told["prompt_tokens"],
        "output_tokens": 5,
        "streamed": False,
        **dict.fromkeys(["cached_tokens", "predicted_tokens"], told["prefix_cached_tokens"]),
    }
    assert {name: warm[name] for name in expected} == expected
    assert (cold["reason"], cold["cached_tokens"], cold["prefill_saved"]) == ("cold", 0, 0)
    assert warm["prefill_saved"] > 0
    assert all(0 == one["held"] < one["ttft"] <= one["duration"] for one in (cold, warm))
    [file] = tmp_path.iterdir()
    assert not any(text in file.read_text() for text in ("opening", key("team"), "blocks"))
    assert file.stat().st_mode & 0o077 == 0


async def test_every_ending_is_recorded_but_that_of_a_stranger(tmp_path):
    async def refuse(*_):
        return web.json_response({"error": {"message": "no"}}, status=status)

    tenants = [tenant("team", requests_per_minute=5)]
    settings = {"usage": {"folder": str(tmp_path)}, "tenants": tenants}
    async with MockWorker() as worker, gateway(worker, **settings) as front:
        assert (await front.post(chat("hi"))).status_code == 401
        front.http.headers.update(caller("team"))
        await front.post(chat("hi"))
        await front.post(chat("hi", model="planted text"))
        worker.gate.clear()
        async with front.stream(chat("hi")) as stream:
            await anext(stream.aiter_raw())
        await eventually(front.is_idle)
        worker.behaviour = refuse
        for status in (400, 500, None):  # noqa: B007
            await front.post(chat("hi"))
    assert [(r["outcome"], r["error"], r["worker"], r["model"]) for r in logged(tmp_path)] == [
        ("ok", None, worker.name, "mock"),
        ("rejected", "model_not_found", None, ""),
        ("cancelled", None, worker.name, "mock"),
        ("rejected", "http_400", worker.name, "mock"),
        ("error", "http_500", worker.name, "mock"),
        ("rejected", "rate_limit_exceeded", None, ""),
    ]
    assert {one["tenant"] for one in logged(tmp_path)} == {"team"}
    assert logged(tmp_path)[0]["cached_tokens"] is None  # The worker told none.


async def test_time_at_a_failing_worker_is_not_time_held(tmp_path):
    async def fail_once(request, body):
        if len(a.bodies) + len(b.bodies) > 1:
            return await a.answer(request, body)
        await asyncio.sleep(0.1)
        return web.Response(status=500)

    async with MockWorker(fail_once) as a, MockWorker(fail_once) as b:
        async with gateway(a, b, usage={"folder": str(tmp_path)}, policy="least-load") as front:
            await front.worker_for(chat("hi"))
    [one] = logged(tmp_path)
    assert (one["outcome"], one["attempts"], one["held"]) == ("ok", 2, 0)


async def test_a_batch_that_waits_out_a_busy_worker_leaves_no_failure(tmp_path, monkeypatch):
    async def busy_at_first(request, body):
        return (
            web.Response(status=503)
            if len(worker.bodies) < 3
            else await worker.answer(request, body)
        )

    async def ignore(*_):
        pass

    monkeypatch.setattr("router.frontends.batch.sender.FIRST_PAUSE", 0.001)
    source = write(tmp_path / "in", [request("a")])
    async with MockWorker(busy_at_first) as worker:
        async with gateway(worker, usage={"folder": str(tmp_path)}) as front:
            anyone = front.gateway.tenants.authenticate(b"")
            await run_batch(front.gateway, source, scan(source).lines, anyone, ignore)
    assert [(one["outcome"], one["batch"]) for one in logged(tmp_path)] == [("ok", True)]
    assert len(worker.bodies) == 3


def test_records_that_never_got_out_are_owned_up_to(tmp_path, caplog):
    (tmp_path / "file").touch()
    usage_log = UsageLog(UsageSettings(folder=str(tmp_path / "file/log")), shared=False)
    usage_log.add(record())
    usage_log.close()
    assert "Up to 1 usage records are lost" in caplog.text


async def test_block_hashes_show_what_prompts_share(tmp_path):
    settings = {"usage": {"folder": str(tmp_path), "block_hashes": True}, "admin_key": ADMIN_KEY}
    async with MockWorker() as worker, gateway(**settings) as front:
        order = {"url": worker.url, "labels": LABELS, "hourly_cost": 1}
        await front.http.post("/admin/workers", json=order, headers=ADMIN)
        await eventually(lambda: front.gateway.fleet.ready)
        for texts in ([LONG], [LONG, "ab", LONG], ["Other. " + LONG]):
            await front.post(chat(*texts))
    first, longer, other = (base64.b64decode(one["blocks"]) for one in logged(tmp_path))
    assert len(longer) > len(first) > 200
    assert longer.startswith(first) and first[-8:] not in other
    assert (logged(tmp_path)[0]["labels"], logged(tmp_path)[0]["hourly_cost"]) == (LABELS, 1)


async def test_absurd_counts_from_a_worker_stop_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("router.accounting.activity.INTERVAL", 0.01)
    async with MockWorker() as worker, gateway(worker, usage={"folder": str(tmp_path)}) as front:
        worker.usage = usage(10, 50, 10**30) | {"queue_time": 1e308, "prefill_time": 1e308}
        assert (await front.post(chat("hi"))).status_code == 200
        await eventually(lambda: front.gateway.activity.slots)
    [one] = logged(tmp_path)
    assert (one["cached_tokens"], one["output_tokens"]) == (10, 0)


async def test_a_stuck_disk_holds_up_no_request_and_drops_are_counted(tmp_path, monkeypatch):
    def stuck(*arguments):
        entered.set()
        freed.wait()
        write_out(*arguments)

    write_out, entered, freed = log._write_out, threading.Event(), threading.Event()
    monkeypatch.setattr(log, "_write_out", stuck)
    monkeypatch.setattr(log, "LONGEST_BACKLOG", 2000)
    async with MockWorker() as worker, gateway(worker, usage={"folder": str(tmp_path)}) as front:
        await front.worker_for(chat("hi"))
        await eventually(entered.is_set)
        await asyncio.gather(*(front.worker_for(chat("hi")) for _ in range(19)))
        with monkeypatch.context() as patch:
            patch.setattr(log, "TIMEOUT", 0)
            metrics = (await front.http.get("/metrics")).text
        freed.set()
    assert 'prefixgate_dependency_up{dependency="usage_log"} 0.0' in metrics
    assert 1 < len(logged(tmp_path)) < 20
    assert f"prefixgate_usage_dropped_total {20 - len(logged(tmp_path))}.0" in metrics


async def test_a_disk_that_fills_mid_line_loses_and_tears_nothing(tmp_path, monkeypatch):
    def filling(descriptor, lines):
        del lines[: os.write(descriptor, lines[:7])]
        raise OSError(errno.ENOSPC, "No space left on device")

    usage_log = UsageLog(UsageSettings(folder=str(tmp_path)), shared=False)
    with monkeypatch.context() as patch:
        patch.setattr(log, "_write_out", filling)
        usage_log.add(record(id="first"))
        assert "No space" in await eventually(lambda: usage_log.problem)
        usage_log.add(record(id="second"))
    usage_log.close()
    assert [one["id"] for one in logged(tmp_path)] == ["first", "second"]
    assert usage_log.problem is None


async def test_a_folder_stays_within_its_allowance_and_keeps_the_newest(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "INTERVAL", 0.001)
    (own := tmp_path / "notes.txt").write_text("x" * 2**17)
    usage_log = UsageLog(UsageSettings(folder=str(tmp_path), max_bytes=2**16), shared=False)
    for number in range(400):
        usage_log.add(record(id=str(number)))
        await eventually(lambda: number % 5 or not usage_log._backlog)  # noqa: B023
    usage_log.close()
    assert own.exists()
    assert 2**15 < sum(file.stat().st_size for file in tmp_path.glob("*.jsonl")) < 1.1 * 2**16
    kept = sorted(int(one["id"]) for one in logged(tmp_path))
    assert kept == list(range(kept[0], 400))


@pytest.mark.parametrize("output", ["stdout", "none"])
def test_other_outputs_leave_the_folder_alone(output, tmp_path, capfd):
    usage_log = UsageLog(UsageSettings(output=output, folder=str(tmp_path / "log")), shared=True)
    usage_log.add(record())
    usage_log.close()
    assert capfd.readouterr().out.count('"format":1') == (output == "stdout")
    assert not list(tmp_path.iterdir())
