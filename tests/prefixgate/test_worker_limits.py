"""A worker's queue and its shutdown."""

import asyncio
import json

import httpx

from tests.mocks import DONE, chat
from tests.prefixgate.servers import ready
from tests.router.callers import emulated
from tests.support import eventually
from worker.runners.emulated.timing import Profile

CHAT = "/v1/chat/completions"


async def test_a_full_queue_refuses_unread_while_health_answers_during_the_prefill():
    async def load_is(*load):
        info = (await http.get("/info")).json()
        return (info["running"], info["waiting"]) == load

    async with (
        emulated(profile=Profile(prefill_token=100), max_waiting=1) as url,
        httpx.AsyncClient(base_url=url) as http,
    ):
        held = [asyncio.create_task(http.post(CHAT, json=chat("one")))]
        await eventually(lambda: load_is(1, 0))
        held.append(asyncio.create_task(http.post(CHAT, json=chat("two"))))
        await eventually(lambda: load_is(1, 1))
        refusal = await http.post(CHAT, content=b"not even JSON")
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        assert refusal.json()["error"]["code"] == "queue_full"
        assert (await http.get("/health")).status_code == 200
        for request in held:
            assert request.cancel()
        await asyncio.wait(held)


async def test_sigterm_lets_a_stream_finish(servers):
    worker = servers.emulated_worker()
    await ready(worker, path="/health")
    body = chat("hello", max_tokens=200, stream=True)
    async with servers.http.stream("POST", worker.url + CHAT, json=body) as stream:
        worker.process.terminate()
        events = await stream.aread()
    assert events.endswith(DONE)
    last = json.loads(events.removesuffix(DONE).rpartition(b"data: ")[2])
    assert last["usage"]["completion_tokens"] == 200
    await eventually(lambda: worker.process.poll() is not None)
