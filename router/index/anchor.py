"""Finds where an event's blocks belong when the gateway never heard of their parent.

A system prompt is stored once and may never be evicted. A gateway that missed that event could
name none of the blocks below it. But an engine stores what a running request has just computed, so
the blocks should continue that request's prompt from about where its hit ended.
"""

from collections.abc import Callable

from msgspec.structs import replace

from router.index.entries import Shelf
from router.protocol.events import BlockStored
from router.tokenizer.blocks import HASH_BYTES

Rehash = Callable[[BlockStored, bytes], bytes]
"""The tree's hashes for an event's blocks, given the hash before them, if there is one."""

NEWEST_REQUESTS = 8
REACH = 32
"""In the engine's blocks, either way from the hit that the tree foresaw."""


def find_anchor(shelf: Shelf, event: BlockStored, rehash: Rehash, width: int) -> bytes:
    """Our hashes up to the event's first block, or nothing. `width` is a block's, in bytes."""
    first = _first_block(event)
    for lock in list(shelf.locks)[: -NEWEST_REQUESTS - 1 : -1]:
        hashes, foreseen = lock.hashes, (lock.known + lock.answer) * HASH_BYTES // width
        for blocks in range(max(foreseen - REACH, 1), foreseen + REACH):
            if (end := blocks * width) + width > len(hashes):
                break
            parent = hashes[end - HASH_BYTES : end]
            if rehash(first, parent) == hashes[end : end + width]:
                ours, theirs = hashes[end:], rehash(event, parent)
                if ours[: len(theirs)] == theirs[: len(ours)]:
                    return hashes[:end]
    return b""


def _first_block(event: BlockStored) -> BlockStored:
    return replace(
        event,
        block_hashes=event.block_hashes[:1],
        token_ids=event.token_ids[: event.block_size],
        extra_keys=event.extra_keys and event.extra_keys[:1],
    )
