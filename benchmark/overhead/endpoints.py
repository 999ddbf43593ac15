"""python -m benchmark.overhead.endpoints --router NAME='COMMAND {port} {workers}' ...

Times each endpoint on a small and a large input, one request at a time. Every prompt is new.
The commands are as for benchmark.overhead.
"""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import aiohttp
import msgspec

from benchmark.overhead.chats import Chats
from benchmark.overhead.routers import MODEL, Router, run_benchmark, started_routers
from router.protocol.request import Fields

SIZES = {100: 100, 100_000: 7}
"""Prompt tokens, and how often to ask."""
FLEETS = (4, 256)
READS = (
    "/health",
    "/ready",
    "/v1/models",
    "/metrics",
    *(f"/admin/{name}" for name in ("status", "workers", "live", "activity")),
)
READ_REPEATS = 9
REQUESTS_A_WORKER = 20

Messages = list[Fields]


def _texts(messages: Messages) -> list[str]:
    return [message["content"] for message in messages]


BODIES: dict[str, Callable[[Messages], Fields]] = {
    "/v1/chat/completions": lambda messages: {"messages": messages},
    "/v1/completions": lambda messages: {"prompt": "\n".join(_texts(messages))},
    "/v1/responses": lambda messages: {"input": messages},
    "/v1/messages": lambda messages: {"messages": messages, "max_tokens": 200},
    "/v1/embeddings": lambda messages: {"input": _texts(messages)},
    "/v1/rerank": lambda messages: {"query": "Which?", "documents": _texts(messages)},
    "/v1/messages/count_tokens": lambda messages: {"messages": messages},
    "/detokenize": lambda messages: {"tokens": list(range(len(str(messages)) // 5))},
    "/tokenize": lambda messages: {"messages": messages},
}


async def _median_time(router: Router, path: str, bodies: list[bytes | None]) -> float | None:
    times = []
    for body in bodies:
        began = time.perf_counter()
        try:
            await router.call(path, body)
        except aiohttp.ClientResponseError:
            return None
        times.append(time.perf_counter() - began)
    return median(times)


async def _row(name: str, routers: list[Router], path: str, bodies: list[bytes | None]) -> None:
    times = [await _median_time(router, path, bodies) for router in routers]
    print(f"{name:40}", *(f"{each * 1000:12,.2f}" if each else f"{'-':>12}" for each in times))


async def compare(commands: dict[str, str], text: Path | None) -> None:
    chats = Chats(MODEL, text)

    def body(path: str, tokens: int) -> bytes:
        messages = msgspec.json.decode(next(chats.turns(tokens, False)))["messages"]
        return msgspec.json.encode({"model": MODEL} | BODIES[path](messages))

    print(f"{'Median milliseconds':40}", *(f"{name:>12}" for name in commands))
    for workers in FLEETS:
        async with started_routers(commands, workers, chats) as routers:
            for path in BODIES if workers == FLEETS[0] else list(BODIES)[:1]:
                for tokens, repeats in SIZES.items():
                    name = f"{path}, {tokens:,} on {workers}"
                    await _row(name, routers, path, [body(path, tokens) for _ in range(repeats)])
            for router in routers:  # So that every worker has series and prefixes.
                for _ in range(REQUESTS_A_WORKER):
                    await asyncio.gather(
                        *(router.ask(chats.turns(100, False), 1) for _ in range(workers))
                    )
            for path in READS:
                await _row(f"{path}, {workers} workers", routers, path, [None] * READ_REPEATS)


if __name__ == "__main__":
    run_benchmark(compare, __doc__)
