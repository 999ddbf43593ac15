"""KV cache events, as vLLM, SGLang and our own worker publish them over ZMQ.

A message is a topic, an 8-byte sequence number and a batch. A batch is a MessagePack array of the
time and the events.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import msgspec

END_OF_REPLAY = b"\xff" * 8
"""Stands in place of a sequence number."""

EngineHash = int | bytes
"""An engine's own name for a block. It means nothing outside that engine."""


class Tier(IntEnum):
    """Where a cached block is kept. Lower is faster."""

    DEVICE = 0
    HOST = 1
    DISK = 2

    @property
    def medium(self) -> str:
        """Its name in vLLM's events."""
        return ("GPU", "CPU", "STORAGE")[self]


_TIERS = {None: Tier.DEVICE, "GPU": Tier.DEVICE, "CPU": Tier.HOST, "CPU_PINNED": Tier.HOST}


class _BlockEvent(msgspec.Struct, tag=True, kw_only=True):
    block_hashes: list[EngineHash]
    medium: str | None = None
    group_idx: int | None = None
    """In a hybrid model, each group of layers has events of its own."""
    locality: str | None = None

    @property
    def tier(self) -> Tier:
        return _TIERS.get(self.medium, Tier.DISK)


class BlockStored(_BlockEvent, kw_only=True):
    """Consecutive blocks have entered a tier."""

    parent_block_hash: EngineHash | None = None
    """The block before them, or None at the start of a prompt."""
    token_ids: list[Any]
    """Empty for a copy from another tier. Under speculative decoding, SGLang sends pairs."""
    block_size: int
    lora_id: int | None = None
    lora_name: str | None = None
    cache_salt: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    """For each block, what else vLLM hashed: the adapter, media, and in the first, the salt."""
    kv_cache_spec_kind: str | None = None
    """The kind of its group's layers, such as `full_attention`, `sliding_window` or `mamba`."""


class BlockRemoved(_BlockEvent, kw_only=True):
    """Blocks have left a tier. Other tiers may still hold them."""


class AllBlocksCleared(msgspec.Struct, tag=True):
    """Every tier is empty."""


CacheEvent = BlockStored | BlockRemoved | AllBlocksCleared


class _Batch(msgspec.Struct, array_like=True):
    time: float
    events: list[msgspec.Raw]


class _Kind(msgspec.Struct):
    type: str


_KINDS = {kind.__name__: kind for kind in (BlockStored, BlockRemoved, AllBlocksCleared)}


def encode_batch(events: Sequence[CacheEvent], now: float) -> bytes:
    return msgspec.msgpack.encode([now, events])


def sent_at(batch: bytes) -> float:
    """By the engine's clock."""
    return msgspec.msgpack.decode(batch, type=_Batch).time


def decode_batch(batch: bytes) -> list[CacheEvent]:
    """Events of unknown kinds are left out. A malformed one raises `msgspec.DecodeError`."""
    events: list[Any] = []
    for raw in msgspec.msgpack.decode(batch, type=_Batch).events:
        if kind := _KINDS.get(msgspec.msgpack.decode(raw, type=_Kind).type):
            events.append(msgspec.msgpack.decode(raw, type=kind))
    return events
