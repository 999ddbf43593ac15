"""What each tier of the cache gains and loses, as vLLM's events."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from router.tokenizer.blocks import HASH_BYTES, hash_at
from worker.cache import PageRun
from worker.engine import Engine
from worker.generation import Generation
from worker.sequence import Sequence
from worker.tiers import Tier

Event = dict[str, Any]


def watch(engine: Engine, report: Callable[[Event], None]) -> None:
    engine.on_reset = lambda: report({"type": "AllBlocksCleared"})
    for tier, cache in engine.tiers.caches.items():
        cache.watcher = _TierWatcher(engine, tier, report)


@dataclass(frozen=True)
class _TierWatcher:
    engine: Engine
    tier: Tier
    report: Callable[[Event], None]

    def stored(self, run: PageRun, writer: Sequence | None) -> None:
        size = self.engine.scheduler.block_size
        parent = hash_at(run.parent.hashes, run.start - run.parent.start - 1)
        event: Event = self._event("BlockStored", run.hashes) | {
            "parent_block_hash": int.from_bytes(parent) if run.start else None,
            "token_ids": [],  # A copy from another tier is known by its hashes already.
            "block_size": size,
            "lora_id": None,
            "lora_name": None,
        }
        if isinstance(writer, Generation):
            if writer.hasher is not self.engine.hasher:
                return  # It began before a reset, so no prompt can find its pages.
            event["token_ids"] = writer.tokens[run.start * size : run.end * size].tolist()
            if not run.start and (salt := writer.parameters.cache_salt):
                event["extra_keys"] = [[salt], *[None] * (run.end - 1)]
        self.report(event)

    def removed(self, hashes: bytes) -> None:
        self.report(self._event("BlockRemoved", hashes))

    def _event(self, kind: str, hashes: bytes) -> Event:
        starts = range(0, len(hashes), HASH_BYTES)
        numbers = [int.from_bytes(hashes[at : at + HASH_BYTES]) for at in starts]
        return {"type": kind, "block_hashes": numbers, "medium": self.tier.value}
