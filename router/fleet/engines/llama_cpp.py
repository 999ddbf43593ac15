"""llama.cpp's server."""

from router.fleet.engines.base import Adapter
from router.scheduling.target import Gauges

GAUGES = ("llamacpp:requests_processing", "llamacpp:requests_deferred")
STEPS = "llamacpp:n_decode_total"


class LlamaCppAdapter(Adapter):
    name = "llamacpp"

    async def describe(self) -> None:
        # Its cache is its slots plus a store in host memory, whose size in tokens it cannot tell.
        self.capabilities.block_size = 1
        for model in self.capabilities.models:
            model.context_tokens = (model.card.get("meta") or {}).get("n_ctx")
        if await self.link.get("/metrics") is None:
            self.capabilities.lacks.append("--metrics")

    async def check(self) -> None:
        await super().check()
        if not self.capabilities.lacks:
            samples = await self.link.metrics(*GAUGES, STEPS)
            running, waiting = (sum(value for _, value in samples[name]) for name in GAUGES)
            self.capabilities.ranks = [Gauges.read(running, waiting)]
            self.capabilities.counters = {0: samples[STEPS]} if samples[STEPS] else {}
