"""Notices when the client, and not the server, is what limits a run."""

import asyncio
import time

import numpy as np

TICK = 0.02
LAG_LIMIT = 0.02
CPU_LIMIT = 0.8


class ClientSaturation:
    """The load client's own CPU use and event-loop lag during a run."""

    def __init__(self) -> None:
        self.lags: list[float] = []
        """How late each tick was: a chunk that came then was timed as much too late."""
        self.cpu_share = 0.0

    def __str__(self) -> str:
        return f"used {self.cpu_share:.0%} of a core and ran {self.lag * 1000:.0f} ms late (p99)"

    async def watch(self) -> None:
        """Sample the running event loop until cancelled."""
        began, cpu_began = time.monotonic(), time.thread_time()
        while True:
            due = time.monotonic() + TICK
            await asyncio.sleep(TICK)
            now = time.monotonic()
            self.lags.append(max(now - due, 0.0))
            self.cpu_share = (time.thread_time() - cpu_began) / (now - began)

    @property
    def lag(self) -> float:
        """The 99th percentile over time. A long stall is one tick, so ticks are weighted."""
        lags = np.array(self.lags or [0.0])
        return float(np.percentile(lags, 99, weights=lags + TICK, method="inverted_cdf"))

    def notes(self) -> list[str]:
        if self.lag <= LAG_LIMIT and self.cpu_share <= CPU_LIMIT:
            return []
        return [
            f"the client was a bottleneck: it {self}, which is in the latencies. "
            "Lower the load, or give it a core of its own"
        ]
