"""The tree as Redis stores it: one hash field a node, and one a worker."""

from collections import OrderedDict
from collections.abc import Iterator

import msgspec

from router.index.entries import Node
from router.index.tree import PrefixTree
from router.protocol.events import Tier
from router.tokenizer.blocks import count_blocks

WORKERS = b"workers"
"""The field that describes the workers. No node has this name: theirs are one byte longer."""


class SavedEntry(msgspec.Struct, array_like=True):
    worker: str
    used: float
    """Unix time."""
    output: int
    tier: Tier = Tier.DEVICE


class SavedNode(msgspec.Struct, array_like=True):
    parent: bytes
    hashes: bytes
    holders: list[SavedEntry]


_decode_node = msgspec.msgpack.Decoder(SavedNode).decode
_decode_workers = msgspec.msgpack.Decoder(dict[str, tuple[int, str, int]]).decode


def all_nodes(tree: PrefixTree) -> Iterator[Node]:
    pending = list(tree.root.children.values())
    while pending:
        node = pending.pop()
        pending += node.children.values()
        yield node


def save_node(node: Node, clock_offset: float) -> bytes:
    holders = [
        SavedEntry(shelf.name, entry.used + clock_offset, entry.output, entry.tier)
        for shelf, entry in node.holders.items()
    ]
    return msgspec.msgpack.encode(SavedNode(node.parent.name, node.hashes, holders))


def save_workers(tree: PrefixTree) -> bytes:
    shelves = [shelf for shelf in tree.shelves.values() if shelf.size]
    return msgspec.msgpack.encode({s.name: (s.capacity, s.generation, s.headroom) for s in shelves})


def restore(tree: PrefixTree, fields: dict[bytes, bytes], clock_offset: float) -> Iterator[None]:
    """Add a saved tree to `tree`, yielding after each node so that the caller can pause."""
    current = _current_workers(tree, fields.pop(WORKERS, None))
    nodes = {name: _decode_node(value) for name, value in fields.items()}
    moved_down = []
    for node in nodes.values():
        if prefix := _prefix(nodes, node):
            moved_down += [(prefix, node)] * any(entry.tier for entry in node.holders)
            for entry in node.holders:
                if entry.worker in current:
                    used = entry.used - clock_offset
                    tree.store(tree.shelf(entry.worker), prefix, entry.output, used)
        yield
    # Last, as storing a longer prefix would merge a node with its child.
    for prefix, node in moved_down:
        start = count_blocks(prefix) - count_blocks(node.hashes)
        for entry in node.holders:
            if entry.tier and entry.worker in current:
                # The plain tree's own: this is no news for the other gateways.
                PrefixTree.set_tier(tree, tree.shelf(entry.worker), prefix, start, entry.tier)
        yield
    for shelf in tree.shelves.values():
        oldest_first = sorted(shelf.lru, key=lambda node: node.holders[shelf].used)
        shelf.lru = OrderedDict.fromkeys(oldest_first)
        tree.trim(shelf)


def _current_workers(tree: PrefixTree, saved: bytes | None) -> set[str]:
    """The saved workers that have not been seen to empty their caches since."""
    workers = _decode_workers(saved) if saved else {}
    for name, (capacity, generation, headroom) in workers.items():
        if name not in tree.shelves:
            shelf = tree.shelf(name)
            shelf.capacity, shelf.generation = capacity, generation
            shelf.exact, shelf.headroom = headroom > 0, headroom
    return {
        name
        for name, (_, generation, _) in workers.items()
        if tree.shelves[name].generation in ("", generation)
    }


def _prefix(nodes: dict[bytes, SavedNode], node: SavedNode) -> bytes | None:
    runs = [node.hashes]
    while node.parent:
        if node.parent not in nodes:
            return None  # The tree is saved in batches, and this parent's was still to come.
        node = nodes[node.parent]
        runs.append(node.hashes)
    return b"".join(reversed(runs))
