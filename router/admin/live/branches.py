"""Finds the stretches of the tree that the most prompts share."""

import asyncio
from heapq import nlargest
from typing import NamedTuple

from router.index.entries import Node

NODES_AT_ONCE = 1000
"""Then requests get a turn. The tree may change meanwhile, which only blurs the counts."""


class Branch(NamedTuple):
    name: str
    """From its last hash. The tree entries no text."""
    start: int
    end: int
    prompts: int
    """How many different prompts go through it."""
    running: int
    workers: list[str]


async def largest_branches(root: Node, block_size: int, most: int) -> list[Branch]:
    """Ranked by the blocks that sharing spares, and listed with each before those below it."""
    forks: list[tuple[Node, int]] = []
    prompts: list[int] = []
    visited = 0
    pending = [(root, -1)]
    while pending:
        node, above = pending.pop()
        number = len(forks)
        forks.append((node, above))
        prompts.append(0)
        for child in list(node.children.values()):
            if child.children:
                pending.append((child, number))
            else:
                prompts[number] += 1
            if (visited := visited + 1) % NODES_AT_ONCE == 0:
                await asyncio.sleep(0)
    for number in range(len(forks) - 1, 0, -1):
        prompts[forks[number][1]] += prompts[number]

    def spared(number: int) -> int:
        node = forks[number][0]
        return (node.end - node.start) * (prompts[number] - 1)

    chosen = [number for number in nlargest(most, range(len(forks)), spared) if spared(number) > 0]
    return [_branch(forks[number][0], prompts[number], block_size) for number in sorted(chosen)]


def _branch(node: Node, prompts: int, block_size: int) -> Branch:
    running = sum(entry.locks for entry in node.holders.values())
    workers = sorted(shelf.name for shelf in node.holders)
    start, end = node.start * block_size, node.end * block_size
    return Branch(node.name[:3].hex(), start, end, prompts, running, workers)
