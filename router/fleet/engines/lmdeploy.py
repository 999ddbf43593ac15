"""LMDeploy."""

from router.fleet.engines.base import Adapter, Unwell
from router.scheduling.target import Gauges

GAUGES = (
    "lmdeploy:num_requests_running",
    "lmdeploy:num_requests_waiting",
    "lmdeploy:gpu_cache_usage_perc",
)
GENERATED = "lmdeploy:generation_tokens_total"


class LmdeployAdapter(Adapter):
    name = "lmdeploy"
    cached_count_flag = "--enable-prefix-caching"
    caches_by_default = False

    async def describe(self) -> None:
        self.capabilities.block_size = 64
        self.capabilities.uncounted_paths = {"/v1/responses"}

    async def check(self) -> None:
        if (await self.link.json("/health")).get("status") == "sleeping":
            raise Unwell("it is asleep")
        samples = await self.link.metrics(*GAUGES, GENERATED)
        running, waiting, use = (sum(value for _, value in samples[name]) for name in GAUGES)
        self.capabilities.ranks = [Gauges.read(running, waiting, use)]
        self.capabilities.counters = {0: (samples[GENERATED], use)} if samples[GENERATED] else {}
