"""A worker's machine goes silent, and closes none of its connections."""

import asyncio
import subprocess
import sys

from router.dispatch import upstream
from tests.mocks import MockWorker, chat, gateway
from tests.support import eventually
from tests.tools import tool

# It passes probes, and thinks about any request for ever.
THINKER = """
import asyncio
from aiohttp import web

async def answer(request):
    if request.method == "POST":
        print("thinking", flush=True)
        await asyncio.Event().wait()
    return web.Response(status=200 if request.path == "/health" else 404)

app = web.Application()
app.router.add_route("*", "/{path:.*}", answer)
web.run_app(app, port=8000, print=None)
"""


async def test_a_slow_worker_keeps_its_request_and_a_dead_one_loses_it(network, monkeypatch):
    quickly = {"TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_USER_TIMEOUT": 1500}
    monkeypatch.setattr(upstream, "SILENT_HOST", upstream.SILENT_HOST | quickly)
    address, enter = network.add_pod()
    thinker = await asyncio.create_subprocess_exec(
        *enter, sys.executable, "-c", THINKER, stdout=subprocess.PIPE
    )
    try:
        async with (
            MockWorker() as spare,
            gateway(f"http://{address}:8000", admin_key="admin-key") as front,
        ):
            await eventually(lambda: front.gateway.fleet.ready)
            served = asyncio.create_task(front.worker_for(chat("hi", model=None)))
            await thinker.stdout.readline()
            spare.model = None
            await front.http.post(
                "/admin/workers", json={"url": spare.url}, headers={"x-api-key": "admin-key"}
            )
            await asyncio.sleep(3)
            assert not served.done()
            subprocess.run([*enter, tool("ip"), "address", "flush", "scope", "global"], check=True)
            assert await served == spare.name
    finally:
        thinker.kill()
        await thinker.wait()
