"""The tree as Redis stores it: one hash field a node, and one a worker."""

from collections import OrderedDict
from collections.abc import Iterator

import msgspec

from router.index.holdings import Node
from router.index.tree import PrefixTree

WORKERS = b"workers"
"""The field that describes the workers. No node has this name: theirs are one byte longer."""


class SavedHold(msgspec.Struct, array_like=True):
    worker: str
    used: float
    """Unix time."""
    output: int


class SavedNode(msgspec.Struct, array_like=True):
    parent: bytes
    hashes: bytes
    holders: list[SavedHold]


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
        SavedHold(shelf.name, hold.used + clock_offset, hold.output)
        for shelf, hold in node.holders.items()
    ]
    return msgspec.msgpack.encode(SavedNode(node.parent.name, node.hashes, holders))


def save_workers(tree: PrefixTree) -> bytes:
    shelves = [shelf for shelf in tree.shelves.values() if shelf.size]
    return msgspec.msgpack.encode({s.name: (s.capacity, s.generation, s.spare) for s in shelves})


def restore(tree: PrefixTree, fields: dict[bytes, bytes], clock_offset: float) -> Iterator[None]:
    """Add a saved tree to `tree`, yielding after each node so that the caller can pause."""
    current = _current_workers(tree, fields.pop(WORKERS, None))
    nodes = {name: _decode_node(value) for name, value in fields.items()}
    for node in nodes.values():
        if prefix := _prefix(nodes, node):
            for hold in node.holders:
                if hold.worker in current:
                    used = hold.used - clock_offset
                    tree.store(tree.shelf(hold.worker), prefix, hold.output, used)
        yield
    for shelf in tree.shelves.values():
        oldest_first = sorted(shelf.released, key=lambda node: node.holders[shelf].used)
        shelf.released = OrderedDict.fromkeys(oldest_first)
        tree.trim(shelf)


def _current_workers(tree: PrefixTree, saved: bytes | None) -> set[str]:
    """The saved workers that have not been seen to empty their caches since."""
    workers = _decode_workers(saved) if saved else {}
    for name, (capacity, generation, spare) in workers.items():
        if name not in tree.shelves:
            shelf = tree.shelf(name)
            shelf.capacity, shelf.generation, shelf.spare = capacity, generation, spare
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
