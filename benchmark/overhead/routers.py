"""Starts the routers to be compared, in front of stub workers."""

import argparse
import asyncio
import os
import shlex
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import uvloop
from aiohttp import web
from aiohttp.test_utils import unused_port

from benchmark.overhead.chats import Chats
from benchmark.overhead.stub import stub_worker

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT_TOKENS = 200

Comparison = Callable[[dict[str, str], Path | None], Coroutine[None, None, None]]


class Router:
    def __init__(self, session: aiohttp.ClientSession, port: int, pid: int) -> None:
        self._session, self.url, self.pid = session, f"http://127.0.0.1:{port}", pid

    async def call(self, path: str, body: bytes | None) -> aiohttp.ClientResponse:
        method, headers = "POST" if body else "GET", {"Content-Type": "application/json"}
        async with self._session.request(
            method, self.url + path, data=body, headers=headers
        ) as reply:
            reply.raise_for_status()
            await reply.read()
        return reply

    async def ask(self, chat: Iterator[bytes], turns: int) -> None:
        for _ in range(turns):
            await self.call("/v1/chat/completions", next(chat))


@asynccontextmanager
async def started_routers(
    commands: dict[str, str], workers: int, chats: Chats, arrivals: list[float] | None = None
) -> AsyncIterator[list[Router]]:
    stub = stub_worker(MODEL, OUTPUT_TOKENS, [] if arrivals is None else arrivals)
    runner = web.AppRunner(stub, access_log=None)
    await runner.setup()
    for _ in range(workers):
        await web.TCPSite(runner, "127.0.0.1", 0).start()
    urls = [f"http://127.0.0.1:{address[1]}" for address in runner.addresses]
    async with aiohttp.ClientSession() as session, AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        yield [
            await stack.enter_async_context(started(command, urls, session, chats))
            for command in commands.values()
        ]


@asynccontextmanager
async def launched(command: str, urls: list[str]) -> AsyncIterator[tuple[int, int]]:
    """Runs a router's command in front of `urls`. Yields its port and its process id."""
    port, flags = unused_port(), " ".join(f"--worker {url}" for url in urls)
    line = command.format(port=port, workers=" ".join(urls), worker_flags=flags)
    # For a usage log, which costs CPU and is not the user's traffic.
    with TemporaryDirectory() as state:
        environ = os.environ | {"XDG_STATE_HOME": state}
        process = await asyncio.create_subprocess_exec(*shlex.split(line), env=environ)
        try:
            yield port, process.pid
        finally:
            process.terminate()
            await process.wait()


@asynccontextmanager
async def started(
    command: str, urls: list[str], session: aiohttp.ClientSession, chats: Chats
) -> AsyncIterator[Router]:
    async with launched(command, urls) as (port, pid):
        router = Router(session, port, pid)
        async with asyncio.timeout(120):
            while True:
                with suppress(aiohttp.ClientError):
                    await router.ask(chats.turns(100, False), 50)
                    break
                await asyncio.sleep(0.5)
        yield router


def run_benchmark(compare: Comparison, usage: str | None) -> None:
    parser = argparse.ArgumentParser(usage=usage)
    parser.add_argument("--router", action="append", required=True, help="ratios are to the last")
    parser.add_argument("--text", type=Path, help="a text file to cut messages from")
    args = parser.parse_args()
    uvloop.run(compare(dict(router.split("=", 1) for router in args.router), args.text))
