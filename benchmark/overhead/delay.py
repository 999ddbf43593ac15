"""python -m benchmark.overhead.delay --router NAME='COMMAND {port} {workers}' ...

The delay that a router adds to a long prompt, one request at a time. The commands are as for
benchmark.overhead.
"""

import asyncio
import re
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from statistics import median

import aiohttp
import msgspec

from benchmark.overhead.chats import Chats
from benchmark.overhead.routers import MODEL, Router, run_benchmark, started, started_routers

CHAT = "/v1/chat/completions"
TOKENS = 100_000
CHATS = 15
TURNS = 3
WORKERS = 4
PAUSE = 0.2
"""Between requests, so that none pays for the one before."""
WORKER = f"{sys.executable} -m prefixgate worker --emulate --speedup 20 --port {{port}}"


def _row(name: str, cells: list[str]) -> None:
    print(f"{name:50}", *(f"{cell:>12}" for cell in cells))


def _milliseconds(times: list[float]) -> str:
    return f"{median(times) * 1000:.2f}"


async def _until_stub(commands: dict[str, str], chats: Chats) -> None:
    """From a request's start until a stub worker has all of it."""
    arrivals: list[float] = []
    new: dict[Router, list[float]] = {}
    later: dict[Router, list[float]] = {}
    matched: dict[Router, list[int]] = {}
    async with started_routers(commands, WORKERS, chats, arrivals) as routers:
        for router in routers * CHATS:
            turns = chats.turns(TOKENS, stream=False)
            for times in (new, later):
                body = next(turns)
                await asyncio.sleep(PAUSE)
                began = time.perf_counter()
                route = (await router.call(CHAT, body)).headers.get("x-prefixgate-route", "")
                times.setdefault(router, []).append(arrivals[-1] - began)
            matched.setdefault(router, []).extend(map(int, re.findall(r"best=(\d+)", route)))
    _row("A new prompt reaches its worker, ms", [*map(_milliseconds, new.values())])
    _row("Its next turn does, ms", [*map(_milliseconds, later.values())])
    _row(
        "Least match of a next turn, tokens",
        [f"{min(m):,}" if m else "-" for m in matched.values()],
    )


@asynccontextmanager
async def _emulated(commands: dict[str, str], chats: Chats) -> AsyncIterator[list[Router]]:
    """Each router in front of one emulated worker, and last that worker itself."""
    async with aiohttp.ClientSession() as session, AsyncExitStack() as stack:
        worker = await stack.enter_async_context(started(WORKER, [], session, chats))
        starting = (started(each, [worker.url], session, chats) for each in commands.values())
        yield [*[await stack.enter_async_context(each) for each in starting], worker]


async def _first_tokens(commands: dict[str, str], chats: Chats) -> None:
    times: dict[Router, list[float]] = {}
    async with _emulated(commands, chats) as routers:
        for router in routers * CHATS:
            for turn, body in zip(range(TURNS + 1), chats.turns(TOKENS, True), strict=False):
                body = msgspec.json.encode(msgspec.json.decode(body) | {"max_tokens": 1})
                await asyncio.sleep(PAUSE)
                began = time.perf_counter()
                await router.call(CHAT, body)
                if turn:
                    times.setdefault(router, []).append(time.perf_counter() - began)
    _row("TTFT of a next turn on an emulated worker, ms", [*map(_milliseconds, times.values())])


async def compare(commands: dict[str, str], text: Path | None) -> None:
    chats = Chats(MODEL, text)
    _row(f"Medians, for chats of about {TOKENS:,} tokens", [*commands, "no router"])
    await _until_stub(commands, chats)
    await _first_tokens(commands, chats)


if __name__ == "__main__":
    run_benchmark(compare, __doc__)
