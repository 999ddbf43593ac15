"""Sorts requests by prefix, and cuts them into groups that each go to one worker."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from router.frontends.batch.lines import Line
from router.tokenizer.blocks import common_blocks
from router.tokenizer.prompt import Prompt

WORTH_SHARING = 128
"""In tokens. A shorter prefix is cheaper to compute again than to wait for."""
PIECE_PREFIXES = 20
"""A piece of a split group has this many times its prefix to do, so repeating that costs 5%."""
LARGE = 0.25
"""Of a worker's share: groups this large start first, so that none is left to run alone."""


@dataclass(eq=False, slots=True)
class Item:
    line: Line
    prompt: Prompt
    output: int
    """The tokens that it may generate."""
    shared: int = 0
    """The tokens that it has in common with the request before it, in its group."""

    @property
    def work(self) -> int:
        return self.prompt.tokens - self.shared + self.output


Group = list[Item]


def work_of(group: Group) -> int:
    return sum(item.work for item in group)


def plan(items: list[Item], workers: int, block_size: int) -> list[Group]:
    """Sorting by hashes walks the prefix tree depth first, so nested groups lie together too."""
    items = sorted(items, key=lambda item: item.prompt.hashes)
    for before, item in pairwise(items):
        item.shared = common_blocks(before.prompt.hashes, item.prompt.hashes) * block_size
    share = work_of(items) / workers
    groups = list(_groups(items, share))
    for group in groups:
        group[0].shared = 0
    return sorted(groups, key=lambda group: -max(work_of(group), LARGE * share))


def _groups(items: Group, share: float) -> Iterator[Group]:
    """Keeps a subtree whole unless it is more than a worker's share, or shares next to nothing."""
    stack = [items]
    while stack:
        group = stack.pop()
        prefix = min((item.shared for item in group[1:]), default=0)
        if len(group) > 1 and prefix < WORTH_SHARING:
            stack += reversed(_branches(group, WORTH_SHARING - 1))
        elif len(group) > 1 and work_of(group) > share:
            size = min(share, PIECE_PREFIXES * prefix)
            branches = _branches(group, prefix)
            large = [branch for branch in branches if _beyond(branch, prefix) > share]
            small = [branch for branch in branches if _beyond(branch, prefix) <= share]
            stack += reversed(large)
            yield from _pieces(small, prefix, size)
        else:
            yield group


def _branches(group: Group, prefix: int) -> list[Group]:
    """Cut wherever neighbours share no more than `prefix` tokens."""
    cuts = [at for at, item in enumerate(group) if not at or item.shared <= prefix]
    return [group[start:end] for start, end in pairwise([*cuts, len(group)])]


def _beyond(branch: Group, prefix: int) -> int:
    """A branch's work on a worker that has `prefix` tokens of it."""
    return work_of(branch) + branch[0].shared - prefix


def _pieces(branches: list[Group], prefix: int, size: float) -> Iterator[Group]:
    piece: Group = []
    work = 0
    for branch in branches:
        more = _beyond(branch, prefix)
        if piece and work + more / 2 > size:
            yield piece
            piece, work = [], 0
        piece += branch
        work += more
    if piece:
        yield piece


def leaders(group: Group) -> dict[Item, Item]:
    """For each request that should wait, the one that first computes the prefix that it needs."""
    found: dict[Item, Item] = {}
    path: list[Item] = []
    for item in group:
        while path and path[-1].shared >= item.shared:
            path.pop()
        if path and item.shared - path[-1].shared >= WORTH_SHARING:
            found[item] = path[-1]
        elif path and path[-1] in found:
            found[item] = found[path[-1]]
        path.append(item)
    return found
