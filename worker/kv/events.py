"""What each tier of the KV cache gains and loses, as cache events."""

from collections.abc import Callable
from dataclasses import dataclass

from router.protocol.events import BlockRemoved, BlockStored, CacheEvent, EngineHash, Tier
from router.tokenizer.blocks import HASH_BYTES, hash_at
from worker.kv.cache import PageRun
from worker.kv.tables import PageTables

Report = Callable[[CacheEvent], None]
Contents = Callable[[object, int, int], tuple[list[int], str] | None]
"""A writer's tokens between two positions, and its salt. None if no prompt can match them."""


def watch(tables: PageTables, report: Report, contents: Contents) -> None:
    """From now on, `report` is called as pages enter and leave each tier."""
    for tier, cache in tables.tiers.caches.items():
        cache.watcher = _TierWatcher(tier, tables.block_size, report, contents)


@dataclass(frozen=True)
class _TierWatcher:
    tier: Tier
    block_size: int
    report: Report
    contents: Contents

    def stored(self, run: PageRun, writer: object) -> None:
        size = self.block_size
        # A copy from another tier has no writer, and is known by its hashes already.
        contents = self.contents(writer, run.start * size, run.end * size) if writer else ([], "")
        if contents is None:
            return
        tokens, salt = contents
        parent = hash_at(run.parent.hashes, run.start - run.parent.start - 1)
        event = BlockStored(
            block_hashes=_numbers(run.hashes),
            parent_block_hash=int.from_bytes(parent) if run.start else None,
            token_ids=tokens,
            block_size=size,
            medium=self.tier.medium,
        )
        if salt and not run.start:
            event.extra_keys = [[salt], *[None] * (run.end - 1)]
        self.report(event)

    def removed(self, hashes: bytes) -> None:
        self.report(BlockRemoved(block_hashes=_numbers(hashes), medium=self.tier.medium))


def _numbers(hashes: bytes) -> list[EngineHash]:
    starts = range(0, len(hashes), HASH_BYTES)
    return [int.from_bytes(hashes[at : at + HASH_BYTES]) for at in starts]
