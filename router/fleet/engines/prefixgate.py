"""Our own worker."""

import msgspec

from router.fleet.engines.base import AGENT_PATHS, Adapter, EventSource
from router.protocol.info import WorkerInfo
from router.scheduling.target import Connector, Gauges
from router.tokenizer.dialect import PREFIXGATE


class PrefixgateAdapter(Adapter):
    """Reads all that our own worker tells from its `/info`."""

    name = "prefixgate"
    dialect = PREFIXGATE
    salts = True
    continues_chats = True

    async def describe(self) -> None:
        self.capabilities.missing_paths |= {*AGENT_PATHS}

    async def check(self) -> None:
        info = msgspec.json.decode(await self.link.get("/info") or b"", type=WorkerInfo)
        capabilities = self.capabilities
        capabilities.block_size, capabilities.cache_tokens = info.block_size, info.cache_tokens
        capabilities.lower_tokens = info.lower_tokens
        capabilities.handover_bytes = info.handover_bytes
        capabilities.short_prefills_first = info.short_prefills_first
        capabilities.connector = Connector(info.kv_format, True) if info.kv_format else None
        capabilities.lists_prefixes = info.lists_prefixes
        capabilities.generation = info.generation
        source = info.events and EventSource(info.events, info.events_replay, info.events_key)
        capabilities.events = [source] if source else []
        capabilities.ranks = [Gauges.of(info)]
        capabilities.counters = {} if info.steps is None else {0: info.steps}
