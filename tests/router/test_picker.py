"""The picker behind a real Envoy."""

import asyncio
import contextlib
import gzip
import json
import sys
from pathlib import Path

import anthropic
import grpc
import httpx
import pytest
from aiohttp import web
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmark import envoy
from router.app import create_app
from router.frontends.picker.messages import SERVICE
from router.frontends.picker.server import picking
from router.frontends.picker.tls import self_signed
from router.settings.gateway import Settings
from tests.mocks import Front, MockWorker, chat, delta, open_stream
from tests.records import logged
from tests.router.callers import LONG, caller, emulated, tenant
from tests.router.dispatch.test_transfers import SLOW_PREFILL, STORY, route, with_roles
from tests.support import eventually, free_port, serving


@contextlib.asynccontextmanager
async def running_envoy(config, port):
    process = await asyncio.create_subprocess_exec(
        Path(sys.executable).with_name("envoy"),
        *("--concurrency", "1", "--disable-hot-restart", "--log-level", "error"),
        *("--config-yaml", json.dumps(config)),
    )

    async def listens():
        with contextlib.suppress(httpx.ConnectError):
            async with httpx.AsyncClient() as http:
                return await http.get(f"http://127.0.0.1:{port}/health")

    try:
        await eventually(listens, 60)
        yield
    finally:
        process.kill()
        await process.wait()


@contextlib.asynccontextmanager
async def behind_envoy(*workers, mode="FULL_DUPLEX_STREAMED", picker=None, **settings):
    entries = [getattr(worker, "url", worker) for worker in workers]
    picker = {"port": free_port(), "health_port": free_port(), **(picker or {})}
    settings = Settings(workers=entries, picker=picker, **{"allow_shared_caches": True, **settings})
    ports, port = [httpx.URL(each.url).port for each in settings.workers], free_port()
    config = envoy.config(port, picker["port"], ports, settings.picker.tls, mode)
    app, url = create_app(settings, frontend=picking), f"http://127.0.0.1:{port}"

    async with (
        serving(app) as admin,
        running_envoy(config, port),
        httpx.AsyncClient(base_url=url, timeout=60) as http,
    ):
        front = Front(url, app.gateway, http)
        front.admin = admin
        yield front


async def test_chats_return_to_their_workers_with_true_cached_counts(tmp_path):
    chats = [chat(f"Topic {number}. " * 200)["messages"] for number in range(6)]
    async with emulated() as one, emulated() as two:
        async with behind_envoy(one, two, usage={"folder": str(tmp_path)}) as front:
            first = await asyncio.gather(*(front.take_turn(each, False) for each in chats))
            for stream in (True, False):
                for messages, (worker, cold) in zip(chats, first, strict=True):
                    again, warm = await front.take_turn(messages, stream)
                    assert again == worker and cold.prefix_cached_tokens <= 32
                    assert cold.prompt_tokens - 16 < warm.prefix_cached_tokens < warm.prompt_tokens
            assert [model.id async for model in front.openai.models.list()] == ["mock"]
            client = anthropic.AsyncAnthropic(base_url=front.url, api_key="any")
            translated = await client.messages.create(**chat(LONG, max_tokens=4))
            assert translated.usage.output_tokens == 4
            await eventually(front.is_idle)
    assert [record["outcome"] for record in logged(tmp_path)] == ["ok"] * 19


@pytest.mark.parametrize("stream", [False, True])
async def test_a_dead_first_choice_is_passed_and_its_fallback_gets_the_prefix(stream):
    async with MockWorker() as one, MockWorker() as two:
        async with behind_envoy(one, two, health={"interval": 60}) as front:
            holder = await front.worker_for(chat(LONG))
            dead, alive = (one, two) if holder == one.name else (two, one)
            await dead.__aexit__()
            await asyncio.sleep(0.2)  # For Envoy to see its idle connection close.
            response = await front.post(chat(LONG, stream=stream))
            assert (response.status_code, route(response)["reason"]) == (200, "fallback")
            assert response.headers["x-prefixgate-worker"] == alive.name
            assert route(await front.post(chat(LONG)))["reason"] == "match"
            await eventually(front.is_idle)


async def test_held_requests_are_shed_or_leave_and_no_load_remains(tmp_path):
    settings = {"queue": {"max_requests": 1}, "usage": {"folder": str(tmp_path)}}
    async with (
        MockWorker() as worker,
        behind_envoy(worker, policy="dynamo-queue", **settings) as front,
    ):
        worker.gate.clear()
        running = asyncio.create_task(front.post(chat(LONG * 20)))
        await eventually(lambda: worker.active)
        waiting = [asyncio.create_task(front.post(chat("Hi"))) for _ in range(2)]
        (shed,), (held,) = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        assert (shed.result().status_code, shed.result().headers["retry-after"]) == (429, "5")
        assert shed.result().json()["error"]["code"] == "queue_full"
        held.cancel()
        await eventually(lambda: not front.gateway.scheduler.queued)
        running.cancel()
        await eventually(lambda: front.is_idle() and not worker.active)
        assert len(worker.bodies) == 1
    assert [each["outcome"] for each in logged(tmp_path)] == ["rejected", "cancelled", "cancelled"]


async def test_a_large_body_arrives_whole_and_so_does_a_large_answer():
    async def echo(request, body):
        return web.json_response({"choices": [{"message": body["messages"][0]}]})

    body = chat("Five megabytes. " * 330_000)
    async with MockWorker(echo, max_model_len=None) as worker:
        async with behind_envoy(worker, picker={"tls": False}) as front:
            assert (await front.post(body)).json()["choices"][0]["message"] == body["messages"][0]
            packed = gzip.compress(json.dumps(body).encode())
            await front.post(None, headers={"content-encoding": "gzip"}, content=packed)
            assert worker.bodies == [body, body]
            await eventually(front.is_idle)


async def test_subsets_keys_and_routes():
    async with MockWorker() as one, MockWorker() as two:
        keys = {"tenants": [tenant("a")], "worker_api_key": "workers-own"}
        async with behind_envoy(one, two, **keys) as front:

            async def within(subset):
                return await front.post(chat(LONG), headers=caller("a") | {"x-subset": subset})

            for worker in (one, two):
                assert (await within(f"10.0.0.1:1, {worker.name}")).status_code == 200
                assert [each["authorization"] for each in worker.headers] == ["Bearer workers-own"]
            assert (await within("127.0.0.1")).status_code == 200
            assert (await within("10.0.0.1")).json()["error"]["code"] == "no_worker"
            assert (await front.post(chat("Hi"))).status_code == 401
            for path in ("/metrics", "/admin/status", "/reset_prefix_cache", "/v1/files"):
                assert (await front.http.post(path, headers=caller("a"))).status_code == 404
            assert (await front.http.post(f"{front.admin}/v1/completions")).status_code == 404


async def test_a_workers_errors_reach_the_client_and_a_cut_stream_never_looks_whole():
    async def behave(request, body):
        if not body.get("stream"):
            return web.json_response({"error": {"message": "no"}}, status=body["status"])
        await (response := await open_stream(request)).write(delta("a"))
        return response

    async with MockWorker(behave) as worker, behind_envoy(worker) as front:
        for status in (400, 500):
            response = await front.post(chat("Hi", status=status))
            assert (response.status_code, response.json()) == (status, {"error": {"message": "no"}})
        assert b"worker_failed" in (await front.post(chat("Hi", stream=True))).content
        await eventually(front.is_idle)


async def test_a_remote_prefill_is_made_by_the_picker_itself():
    async with (
        emulated(profile=SLOW_PREFILL) as prefiller,
        emulated(profile=SLOW_PREFILL) as decoder,
    ):
        async with behind_envoy(*with_roles(prefiller, decoder)) as front:
            response = await front.post(chat(STORY * 30, max_tokens=2))
            assert (response.status_code, route(response)["from"]) == (200, prefiller[7:])


async def test_health_is_served_and_a_wrong_body_mode_is_named(tmp_path):
    for name, content in zip(("tls.key", "tls.crt"), self_signed(), strict=True):
        (tmp_path / name).write_bytes(content)
    picker = {"certificate_folder": tmp_path}
    async with (
        MockWorker() as worker,
        behind_envoy(worker, mode="BUFFERED", picker=picker) as front,
    ):
        assert "FULL_DUPLEX_STREAMED" in (await front.post(chat("Hi"))).text
        port = front.gateway.settings.picker.health_port
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            for service in ("liveness", "readiness", SERVICE):
                asked = health_pb2.HealthCheckRequest(service=service)
                answer = await health_pb2_grpc.HealthStub(channel).Check(asked)
                assert answer.status == answer.SERVING
