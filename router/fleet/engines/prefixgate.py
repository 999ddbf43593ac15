"""Our own worker."""

import msgspec

from router.fleet.engines.base import Engine, EventSource
from router.protocol.info import WorkerInfo
from router.scheduling.ledger import Gauges


class Prefixgate(Engine):
    name = "prefixgate"
    salts = True

    async def check(self) -> None:
        info = msgspec.json.decode(await self.link.get("/info") or b"", type=WorkerInfo)
        facts = self.facts
        facts.block_size, facts.cache_tokens = info.block_size, info.cache_tokens
        # A tier keeps its copy of what moves up, so the largest bounds them all.
        facts.lower_tokens = max(max(info.host_tokens, info.disk_tokens) - info.cache_tokens, 0)
        facts.generation = info.generation
        facts.events = [EventSource(info.events, info.events_replay)] if info.events else []
        facts.ranks = [Gauges(info.running, info.waiting, info.used_tokens / info.cache_tokens)]
