"""Our own worker."""

import msgspec

from router.fleet.engines.base import Adapter, EventSource
from router.protocol.info import WorkerInfo
from router.scheduling.target import Gauges


class PrefixgateAdapter(Adapter):
    """Reads all that our own worker tells from its `/info`."""

    name = "prefixgate"
    salts = True

    async def check(self) -> None:
        info = msgspec.json.decode(await self.link.get("/info") or b"", type=WorkerInfo)
        capabilities = self.capabilities
        capabilities.block_size, capabilities.cache_tokens = info.block_size, info.cache_tokens
        capabilities.lower_tokens = info.lower_tokens
        capabilities.generation = info.generation
        capabilities.events = [EventSource(info.events, info.events_replay)] if info.events else []
        capabilities.ranks = [Gauges.of(info)]
