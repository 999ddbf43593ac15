"""Divides a step's attention into items of about equal work, on the host.

A tile is a few consecutive tokens of the step that read the same keys: part of a prompt chunk, or
decodes that share a prefix, which is then read once for them all. A decode's own keys make a tile
of one token. An item is a tile with a range of its keys. A token that is in several items gets a
part of its result from each, and the parts are merged.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker.runners.torch.device import Integers
from worker.runners.torch.gpu.layout import KernelLayout, Tiling

ITEM_FIELDS = 6
"""First token, tokens, row of the page tables, first key, end of keys, and which part it gives."""
WHOLE = -1
"""In place of the part, for an item that gives its tokens' whole result."""
WORTH_SHARING = 256
"""A shorter prefix is read faster than it is set apart."""


class Plan(NamedTuple):
    """A step's attention."""

    single: Integers
    """The items of one token."""
    tiled: Integers
    parts: Integers
    """How many each token gets: 0 where one item gives its whole result."""


def expand(counts: Integers) -> tuple[Integers, Integers]:
    """For groups of these sizes: each member's group, and its place in the group."""
    group = np.arange(len(counts)).repeat(counts)
    return group, np.arange(len(group)) - (counts.cumsum() - counts)[group]


def most_cuts(tiling: Tiling, key_heads: int) -> int:
    """A step has at most this many more items than tiles."""
    return -(-tiling.programs // key_heads)


def find_families(
    tables: NDArray[np.int32], rows: Integers, pages: Integers, least: int
) -> tuple[Integers, Integers]:
    """Which decodes share a prefix: a family for each, and how many pages that family shares.

    Each has `pages` whole pages. Those with the same page, a quarter to a half of the way in,
    are a family. A page follows only one prefix, so they have all before it in common too."""
    known = np.maximum(1 << np.log2(pages + 1).astype(np.int64) >> 1, least)
    alone = -1 - np.arange(len(rows))
    family = np.where(pages >= known, tables[rows, np.minimum(known, pages) - 1], alone)
    _, first, family, sizes = np.unique(family, True, True, True)
    if len(sizes) == len(rows):
        return family, np.zeros_like(pages)
    # A binary search, for all at once, for where each parts from its family's first member.
    low, high = np.minimum(known, pages), np.minimum(pages, pages[first][family])
    firsts = rows[first][family]
    while (low < high).any():
        middle = (low + high + 1) >> 1
        same = tables[rows, middle - 1] == tables[firsts, middle - 1]
        low, high = np.where(same, middle, low), np.where(same, high, middle - 1)
    shared = np.where(sizes > 1, tables.shape[1], 0)
    np.minimum.at(shared, family, low)
    return family, shared[family]


def plan_attention(
    layout: KernelLayout, groups: Integers, rows: Integers, positions: Integers, shared: Integers
) -> Plan:
    """The last three have an entry for each token. `shared` has one only for the decodes, which
    come first. `groups` has the size of each family and chunk, and covers every token."""
    single, tiled = layout.tilings
    decodes, parts = np.arange(len(shared)), np.zeros_like(positions)
    reach = np.concatenate([shared, positions[len(shared) :] + 1])

    group, place = expand(-(-groups // tiled.queries))
    first = (groups.cumsum() - groups)[group] + place * tiled.queries
    tokens = np.minimum(groups[group] - place * tiled.queries, tiled.queries)
    end = reach[first + tokens - 1]
    tiles = np.stack([first, tokens, rows[first], 0 * end, end, 0 * end], 1)
    splits = _splits(end, tiled, layout.key_heads)
    tiles[(splits == 1) & (first >= len(shared)), -1] = WHOLE
    parts += (splits * (tiles[:, -1] != WHOLE)).repeat(tokens)

    end, before = positions[decodes] + 1, parts[decodes]
    own = np.stack([decodes, 1 + 0 * end, rows[decodes], shared, end, before], 1)
    own_splits = _splits(end - shared, single, layout.key_heads)
    own[before + own_splits == 1, -1] = WHOLE
    parts[decodes] += own_splits * (own[:, -1] != WHOLE)
    return Plan(_items(own, own_splits, single), _items(tiles, splits, tiled), parts)


def _splits(keys: Integers, tiling: Tiling, key_heads: int) -> Integers:
    """Into how many items each tile goes, so that every program has about one to do."""
    piece = max(keys.sum() * key_heads / tiling.programs, tiling.least_keys)
    return np.maximum(np.rint(keys / piece).astype(np.int64), np.sign(keys))


def _items(tiles: Integers, splits: Integers, tiling: Tiling) -> Integers:
    """Longest first, since programs take them in turn."""
    tile, place = expand(splits)
    items = tiles[tile]
    begin, end, part = items[:, 3], items[:, 4], items[:, 5]
    piece = -((begin - end) // (splits[tile] * tiling.span)) * tiling.span
    begin += place * piece
    np.minimum(end, begin + piece, out=end)
    part += place
    return items[np.argsort(begin - end, kind="stable")]
