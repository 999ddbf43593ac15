"""python -m benchmark.overhead --router NAME='COMMAND {port} {workers}' ...

Each command starts a router on {port} in front of {workers}, a list of URLs, or of
{worker_flags}, the same with --worker before each. Linux only.
"""

import asyncio
import time
from pathlib import Path

from benchmark.overhead.chats import Chats
from benchmark.overhead.routers import MODEL, Router, run_benchmark, started_routers

WORKERS = 4
CHATS = 32
"""At once."""
TURNS = 4
CASES = [(100, 8), (8000, 12), (100_000, 1)]
"""Prompt tokens, and rounds of unstreamed chats."""


def cpu_seconds(pid: int) -> float:
    """Of every thread of a process, to the nanosecond."""
    return time.clock_gettime((~pid << 3) | 2)  # Linux's id of that process's CPU clock.


async def cost(router: Router, chats: Chats, tokens: int, stream: bool) -> float:
    """CPU seconds a request, for the later turns of new chats."""
    going = [chats.turns(tokens, stream) for _ in range(CHATS)]
    await asyncio.gather(*(router.ask(chat, 1) for chat in going))
    await asyncio.sleep(0.1)  # Background work is charged to the turns that caused it.
    before = cpu_seconds(router.pid)
    await asyncio.gather(*(router.ask(chat, TURNS) for chat in going))
    await asyncio.sleep(0.03)
    return (cpu_seconds(router.pid) - before) / (CHATS * TURNS)


async def compare(commands: dict[str, str], text: Path | None) -> None:
    chats = Chats(MODEL, text)
    async with started_routers(commands, WORKERS, chats) as routers:
        print(f"{'µs of CPU a request':28}", *(f"{name:>20}" for name in commands))
        for tokens, rounds in CASES:
            for stream in (False, True):
                costs = [0.0] * len(routers)
                repeats = max(rounds // 4, 1) if stream else rounds
                for _ in range(repeats):  # In turns, so that a change in the machine hits all.
                    for index, router in enumerate(routers):
                        costs[index] += await cost(router, chats, tokens, stream) / repeats
                cells = (f"{each * 1e6:12,.0f} ({each / costs[-1]:4.2f}x)" for each in costs)
                print(f"{tokens:7,} tokens, {'streamed' if stream else 'whole':12}", *cells)


if __name__ == "__main__":
    run_benchmark(compare, __doc__)
