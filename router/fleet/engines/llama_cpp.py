"""llama.cpp's server."""

from router.fleet.engines.base import Engine
from router.scheduling.ledger import Gauges

GAUGES = ("llamacpp:requests_processing", "llamacpp:requests_deferred")


class LlamaCpp(Engine):
    name = "llamacpp"

    async def describe(self) -> None:
        # Its cache is its slots plus a store in host memory, whose size in tokens it cannot tell.
        self.facts.block_size = 1
        for model in self.facts.models:
            model.context_tokens = (model.card.get("meta") or {}).get("n_ctx")
        if await self.link.get("/metrics") is None:
            self.facts.lacks.append("--metrics")

    async def check(self) -> None:
        await super().check()
        if not self.facts.lacks:
            samples = await self.link.metrics(*GAUGES)
            running, waiting = (sum(value for _, value in samples[name]) for name in GAUGES)
            self.facts.ranks = [Gauges(int(running), int(waiting))]
