"""Streams that wait, behind a real nginx that hangs up on silence."""

import asyncio
import contextlib
import os
import socket
import subprocess

import anthropic
import httpx
import openai
import pytest
from aiohttp import web

from router.policies.least_load import LeastLoad
from tests.mocks import Front, MockWorker, chat, gateway
from tests.router.dispatch.test_other_apis import ASK, agent_worker, collect, messages, responses
from tests.support import eventually, free_port
from tests.tools import tool

# FULL_TIME=1 runs with nginx's and the gateway's own defaults, and a first token at 65 s.
FULL_TIME = bool(os.environ.get("FULL_TIME"))
SILENCE = 65 if FULL_TIME else 2
TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    if not FULL_TIME:
        monkeypatch.setattr("router.frontends.http.KEEP_ALIVE_CHECK", 0.1)


@contextlib.asynccontextmanager
async def nginx(folder, upstream):
    def listens():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    port, config = free_port(), folder / "nginx.conf"
    paths = " ".join(f"{name}_temp_path {folder};" for name in TEMPORARY)
    timeout = "" if FULL_TIME else "proxy_read_timeout 1s;"
    server = f"listen 127.0.0.1:{port}; location / {{ proxy_pass {upstream}; {timeout} }}"
    config.write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}}\n"
        f"http {{ access_log off; {paths} server {{ {server} }} }}"
    )
    with subprocess.Popen([tool("nginx"), "-c", config, "-e", folder / "log"]) as process:
        try:
            await eventually(listens)
            yield Front(f"http://127.0.0.1:{port}", None, None)
        finally:
            process.kill()


def streams(front):
    return (
        collect(front.openai.chat.completions.create(**chat("hi"), stream=True)),
        collect(responses(front).create(model="mock", input="hi", stream=True)),
        collect(messages(front).create(**ASK, stream=True)),
    )


def late(behaviour, seconds):
    async def waiting(request, body):
        await asyncio.sleep(seconds)
        return await behaviour(request, body)

    return waiting


async def any_api(request, body):
    chats = request.path.endswith("completions")
    return await (MockWorker().answer if chats else agent_worker().behaviour)(request, body)


async def test_a_late_first_token_arrives_on_every_api(tmp_path):
    async with MockWorker(late(any_api, SILENCE)) as worker, gateway(worker) as front:
        async with nginx(tmp_path, front.url) as proxy, httpx.AsyncClient(timeout=99) as http:
            whole = http.post(f"{proxy.url}/v1/chat/completions", json=chat("hi"))
            *answers, unstreamed = await asyncio.gather(*streams(proxy), whole)
    assert [len(events) for events in answers] == [2, 3, 5]
    assert unstreamed.status_code == 504  # So nginx would have cut the others too.


async def test_a_retry_works_after_a_keep_alive():
    async def failing_once(request, body):
        if request.path in failed:
            return await any_api(request, body)
        failed.add(request.path)
        await asyncio.sleep(0.5)
        return web.Response(status=500)

    failed = set()
    async with MockWorker(failing_once) as a, MockWorker(failing_once) as b, gateway(a, b) as front:
        assert [len(events) for events in await asyncio.gather(*streams(front))] == [2, 3, 5]


@pytest.mark.parametrize("by", ["worker", "queue"])
async def test_a_late_refusal_is_each_apis_error_event(by, monkeypatch):
    async def refusing(request, body):
        return web.json_response({"error": {"message": "No worker had room"}}, status=400)

    if by == "queue":
        monkeypatch.setattr(LeastLoad, "choose", lambda *_: None)
    async with MockWorker(late(refusing, 0.5)) as worker:
        async with gateway(worker, policy="least-load", queue={"timeout": 0.5}) as front:
            errors = await asyncio.gather(*streams(front), return_exceptions=True)
    assert [type(error) for error in errors[:2]] == [openai.APIError] * 2
    assert isinstance(errors[2], anthropic.APIStatusError)
    assert all("No worker had room" in str(error) for error in errors)


async def test_a_pause_in_mid_stream_is_filled():
    async with MockWorker() as worker, gateway(worker) as front:
        worker.gate.clear()
        asyncio.get_running_loop().call_later(0.8, worker.gate.set)
        text = (await front.post(chat("hi", stream=True))).text
    assert text.index('"a"') < text.rindex(": keep-alive") < text.index('"b"')
