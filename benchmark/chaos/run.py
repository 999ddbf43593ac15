"""One router's run: steady chats, while each fault in turn strikes the busiest worker."""

import asyncio
import contextlib
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from random import Random
from typing import NamedTuple

import aiohttp
import msgspec
from aiohttp.test_utils import unused_port

from benchmark.overhead.routers import MODEL, launched
from router.protocol.sse import event_data, split_events

FAULTS = ("kill", "freeze", "deadlock", "fail-fast", "cut")
WORKERS = 4
RATE = 10.0
PREFIXES = 40
OUTPUT_TOKENS = 100
CLIENT_TIMEOUT = 120.0


class Answer(NamedTuple):
    right: bool
    """It finished, with the text and the counts that an unbroken worker gives."""
    seconds: float


class _Worker:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session, self._port = session, unused_port()
        self.url = f"http://127.0.0.1:{self._port}"

    async def start(self) -> None:
        command = sys.executable, "-m", "benchmark.chaos.worker", str(self._port)
        self._process = await asyncio.create_subprocess_exec(*command)
        await _until_it_works(lambda: self._tell("none"))

    async def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()

    async def steps_within(self, seconds: float) -> int:
        before = await self._steps()
        await asyncio.sleep(seconds)
        return await self._steps() - before

    async def suffer(self, fault: str, seconds: float) -> None:
        if fault == "kill":
            await self.kill()
            await asyncio.sleep(seconds)
            await self.start()
        elif fault == "freeze":
            self._process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(seconds)
            self._process.send_signal(signal.SIGCONT)
        else:
            await self._tell(fault)
            await asyncio.sleep(seconds)
            await self._tell("none")

    async def _steps(self) -> int:
        async with self._session.get(f"{self.url}/info") as reply:
            return int((await reply.json())["steps"])

    async def _tell(self, fault: str) -> None:
        async with self._session.post(f"{self.url}/fault/{fault}"):
            pass


async def run_chaos(command: str, seconds: float, seed: int) -> dict[str, list[Answer]]:
    """The answers to the requests sent during each fault, which lasts `seconds`."""
    random = Random(seed)
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(CLIENT_TIMEOUT)
    async with contextlib.AsyncExitStack() as stack:
        session = await stack.enter_async_context(
            aiohttp.ClientSession(connector=connector, timeout=timeout, raise_for_status=True)
        )
        workers = [_Worker(session) for _ in range(WORKERS)]
        for worker in workers:
            stack.push_async_callback(worker.kill)
        await asyncio.gather(*(worker.start() for worker in workers))
        port, _ = await stack.enter_async_context(launched(command, [w.url for w in workers]))
        url, expected = f"http://127.0.0.1:{port}", await _ask(session, workers[0].url, 0, False)
        await _until_it_works(lambda: _ask(session, url, 0, False))

        async def judged(number: int, streamed: bool) -> Answer:
            began, got = time.monotonic(), None
            with contextlib.suppress(aiohttp.ClientError, TimeoutError, LookupError, ValueError):
                got = await _ask(session, url, number, streamed)
            return Answer(got == expected, time.monotonic() - began)

        async def strike(fault: str) -> None:
            """The pause lets the last victim be taken back, and shows which worker has traffic."""
            steps = await asyncio.gather(*(each.steps_within(seconds / 2) for each in workers))
            await workers[steps.index(max(steps))].suffer(fault, seconds)

        asked: dict[str, list[asyncio.Task[Answer]]] = {fault: [] for fault in FAULTS}
        for fault in FAULTS:
            striking = asyncio.create_task(strike(fault))
            while not striking.done():
                request = judged(random.randrange(10**6), random.random() < 0.5)
                asked[fault].append(asyncio.create_task(request))
                await asyncio.sleep(random.expovariate(RATE))
            striking.result()
        return {fault: await asyncio.gather(*tasks) for fault, tasks in asked.items()}


async def _ask(
    session: aiohttp.ClientSession, url: str, number: int, streamed: bool
) -> tuple[str, str, int, int]:
    """An emulated answer depends only on its prompt's length, which is the same for all here."""
    messages = [{"role": "user", "content": f"{number % PREFIXES:02} " * 300 + f"{number:06}"}]
    body: dict[str, object] = {"model": MODEL, "messages": messages, "max_tokens": OUTPUT_TOKENS}
    if streamed:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    async with session.post(f"{url}/v1/chat/completions", json=body) as reply:
        raw = await reply.read()
    texts = map(event_data, split_events(raw)) if streamed else [raw]
    chunks = [msgspec.json.decode(text) for text in texts if text not in (b"", b"[DONE]")]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    text = "".join(choice["delta" if streamed else "message"]["content"] for choice in choices)
    usage = chunks[-1]["usage"]
    return text, choices[-1]["finish_reason"], usage["prompt_tokens"], usage["completion_tokens"]


async def _until_it_works(call: Callable[[], Awaitable[object]]) -> None:
    async with asyncio.timeout(CLIENT_TIMEOUT):
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                await call()
                return
            await asyncio.sleep(0.1)
