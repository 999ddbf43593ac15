"""python -m benchmark.overhead --router NAME='COMMAND {port} {workers}' ...

Each command starts a router on {port} in front of {workers}, a list of URLs, or of
{worker_flags}, the same with --worker before each. Linux only.
"""

import argparse
import asyncio
import shlex
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web
from aiohttp.test_utils import unused_port

from benchmark.overhead.chats import Chats
from benchmark.overhead.stub import stub_worker

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKERS = 4
OUTPUT_TOKENS = 200
CHATS = 32
"""At once."""
TURNS = 4
CASES = [(100, 8), (8000, 12), (100_000, 1)]
"""Prompt tokens, and rounds of unstreamed chats."""


def cpu_seconds(pid: int) -> float:
    """Of every thread of a process, to the nanosecond."""
    return time.clock_gettime((~pid << 3) | 2)  # Linux's id of that process's CPU clock.


class Router:
    def __init__(self, session: aiohttp.ClientSession, port: int, pid: int) -> None:
        self._session, self._pid = session, pid
        self._url = f"http://127.0.0.1:{port}/v1/chat/completions"

    async def ask(self, chat: Iterator[bytes], turns: int) -> None:
        headers = {"Content-Type": "application/json"}
        for _ in range(turns):
            async with self._session.post(self._url, data=next(chat), headers=headers) as reply:
                reply.raise_for_status()
                await reply.read()

    async def cost(self, chats: Chats, tokens: int, stream: bool) -> float:
        """CPU seconds a request, for the later turns of new chats."""
        going = [chats.turns(tokens, stream) for _ in range(CHATS)]
        await asyncio.gather(*(self.ask(chat, 1) for chat in going))
        await asyncio.sleep(0.1)  # Background work is charged to the turns that caused it.
        before = cpu_seconds(self._pid)
        await asyncio.gather(*(self.ask(chat, TURNS) for chat in going))
        await asyncio.sleep(0.03)
        return (cpu_seconds(self._pid) - before) / (CHATS * TURNS)


@asynccontextmanager
async def started(
    command: str, urls: list[str], session: aiohttp.ClientSession, chats: Chats
) -> AsyncIterator[Router]:
    port, flags = unused_port(), " ".join(f"--worker {url}" for url in urls)
    line = command.format(port=port, workers=" ".join(urls), worker_flags=flags)
    process = await asyncio.create_subprocess_exec(*shlex.split(line))
    router = Router(session, port, process.pid)
    try:
        async with asyncio.timeout(120):
            while True:
                with suppress(aiohttp.ClientError):
                    await router.ask(chats.turns(100, False), 50)
                    break
                await asyncio.sleep(0.5)
        yield router
    finally:
        process.terminate()
        await process.wait()


async def compare(commands: dict[str, str], text: Path | None) -> None:
    runner = web.AppRunner(stub_worker(MODEL, OUTPUT_TOKENS), access_log=None)
    await runner.setup()
    for _ in range(WORKERS):
        await web.TCPSite(runner, "127.0.0.1", 0).start()
    urls = [f"http://127.0.0.1:{address[1]}" for address in runner.addresses]
    chats = Chats(MODEL, text)
    async with aiohttp.ClientSession() as session, AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        routers = [
            await stack.enter_async_context(started(command, urls, session, chats))
            for command in commands.values()
        ]
        print(f"{'µs of CPU a request':28}", *(f"{name:>20}" for name in commands))
        for tokens, rounds in CASES:
            for stream in (False, True):
                costs = [0.0] * len(routers)
                repeats = max(rounds // 4, 1) if stream else rounds
                for _ in range(repeats):  # In turns, so that a change in the machine hits all.
                    for index, router in enumerate(routers):
                        costs[index] += await router.cost(chats, tokens, stream) / repeats
                cells = (f"{cost * 1e6:12,.0f} ({cost / costs[-1]:4.2f}x)" for cost in costs)
                print(f"{tokens:7,} tokens, {'streamed' if stream else 'whole':12}", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--router", action="append", required=True, help="ratios are to the last")
    parser.add_argument("--text", type=Path, help="a text file to cut messages from")
    args = parser.parse_args()
    uvloop.run(compare(dict(router.split("=", 1) for router in args.router), args.text))


if __name__ == "__main__":
    main()
