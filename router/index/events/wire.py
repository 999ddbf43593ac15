"""Cache events as engines encode them: maps in new versions, arrays in old ones."""

from typing import Any, NamedTuple

import msgspec

EngineHash = int | bytes

_ARRAY_FIELDS = {
    "BlockStored": (
        *("block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium"),
        *("lora_name", "extra_keys", "group_idx"),
    ),
    "BlockRemoved": ("block_hashes", "medium", "group_idx"),
}


class Stored(NamedTuple):
    blocks: list[EngineHash]
    parent: EngineHash | None
    tokens: list[int]
    block_size: int
    adapter: str | None
    salt: str


class Removed(NamedTuple):
    blocks: list[EngineHash]


class Cleared:
    pass


Event = Stored | Removed | Cleared


class _Stamp(msgspec.Struct, array_like=True):
    time: float


def sent_at(payload: bytes) -> float:
    """By the engine's clock."""
    return msgspec.msgpack.decode(payload, type=_Stamp).time


def decode_batch(payload: bytes) -> list[Event]:
    """The events that bear on routing. A block counts as held whichever tier it is in."""
    events: list[Event] = []
    for raw in msgspec.msgpack.decode(payload)[1]:
        event = _decode(_as_map(raw))
        # vLLM reports a prompt's eviction block by block, which the tree can take in one step.
        if isinstance(event, Removed) and events and isinstance(events[-1], Removed):
            events[-1].blocks.extend(event.blocks)
        elif event is not None:
            events.append(event)
    return events


def _as_map(raw: Any) -> dict[str, Any]:
    if isinstance(raw, dict):
        return raw
    return dict(zip(("type", *_ARRAY_FIELDS.get(raw[0], ())), raw, strict=False))


def _decode(fields: dict[str, Any]) -> Event | None:
    # In a hybrid model each group of layers has events of its own. The first stands for all.
    if fields.get("group_idx") or fields.get("locality") == "REMOTE":
        return None
    match fields.get("type"):
        case "BlockStored":
            return _stored(fields)
        case "BlockRemoved":
            return Removed(fields["block_hashes"])
        case "AllBlocksCleared":
            return Cleared()
    return None


def _stored(fields: dict[str, Any]) -> Stored:
    blocks, tokens, size = fields["block_hashes"], fields["token_ids"], fields["block_size"]
    if tokens and isinstance(tokens[0], list):  # Speculative decoding gives pairs.
        tokens = [pair[0] for pair in tokens]
    adapter, salt = fields.get("lora_name"), fields.get("cache_salt")
    parent = fields.get("parent_block_hash")
    # Sliding windows skip blocks, and old versions number an adapter without naming it.
    if len(tokens) != len(blocks) * size or (fields.get("lora_id") and not adapter):
        tokens = []
    for index, extras in enumerate(fields.get("extra_keys") or ()):
        keys = list(extras or ())
        if adapter in keys:
            keys.remove(adapter)
        if index == 0 and parent is None and keys and isinstance(keys[-1], str):
            salt = keys.pop()
        if keys:  # An image, say, which the gateway names in its own way.
            tokens = tokens[: index * size]
            break
    return Stored(blocks, parent, tokens, size, adapter, salt or "")
