"""Attention that reads keys and values where they lie in their pages.

A tile is a few consecutive queries of one sequence. One program takes one tile and one key head,
with a row for each pair of a query and a head that shares those keys. It walks the keys a span at
a time with a running softmax. Where there are too few tiles to fill the GPU, several programs
split each tile's keys, and a second kernel merges their results.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
import triton
import triton.language as tl
from torch import Tensor

SPAN_BYTES = 2**14  # Queries, keys and values of this size each fit in shared memory together.
SMALLEST_DOT = 16
MOST_SPLITS = 16
NO_WINDOW = 2**30
INTERPRETER_PROGRAMS = 8  # Few, since it runs them in turn, but enough that it splits keys too.


@dataclass(frozen=True)
class KernelLayout:
    """What every step of one model has in common."""

    store: Tensor
    """[layers, 2, slots, key heads, head size]"""
    block_size: int
    heads: int
    sinks: int = 0

    @cached_property
    def group(self) -> int:
        return self.heads // self.store.shape[3]

    @cached_property
    def width(self) -> int:
        """The head size, rounded up to one that Triton can hold."""
        return max(_power_of_two(self.store.shape[4]), SMALLEST_DOT)

    @cached_property
    def span(self) -> int:
        return min(max(SPAN_BYTES // (self.width * self.store.itemsize), SMALLEST_DOT), 64)

    @cached_property
    def tile_queries(self) -> int:
        return max(self.span // self.group, 1)

    @cached_property
    def programs(self) -> int:
        """How many keep the device busy."""
        if not self.store.is_cuda:
            return INTERPRETER_PROGRAMS
        return 2 * int(torch.cuda.get_device_properties(self.store.device).multi_processor_count)

    def constants(self, one_query_each: bool) -> dict[str, int]:
        """The sizes that the kernel is compiled for."""
        queries = 1 if one_query_each else self.tile_queries
        return {
            "HEADS": self.heads,
            "GROUP": self.group,
            "SIZE": self.store.shape[4],
            "WIDTH": self.width,
            "PAGE": self.block_size,
            "ROWS": max(_power_of_two(queries * self.group), SMALLEST_DOT),
            "SPAN": self.span,
        }


def attend_in_place(
    layout: KernelLayout,
    layer: int,
    query: Tensor,
    positions: Tensor,
    tiles: Tensor,
    pages: Tensor,
    scale: float,
    window: int | None,
) -> Tensor:
    """A row of `tiles` is its first token, its length, and where its table starts in `pages`."""
    keys, values = layout.store[layer]
    tokens, heads, size = query.shape
    grid = (len(tiles), keys.shape[1])
    one_query_each = len(tiles) == tokens
    # Only decoding splits: each further count of splits is another kernel to compile.
    spare = layout.programs // math.prod(grid) if one_query_each else 1
    splits = min(_power_of_two(max(spare, 1)), MOST_SPLITS)
    output = parts = query.new_empty(query.shape)
    weights = query.new_empty((tokens, heads, splits), dtype=torch.float32)
    if splits > 1:
        parts = weights.new_empty((tokens, heads, splits, size))
    attend_tile[(*grid, splits)](
        *(query.contiguous(), keys, values, parts, weights, positions, tiles, pages),
        *(scale * math.log2(math.e), window or NO_WINDOW, layout.sinks),
        **layout.constants(one_query_each),
        SPLITS=splits,
        num_stages=2,
    )
    if splits > 1:
        merge_splits[(tokens * heads,)](parts, weights, output, size, layout.width, splits)
    return output


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


# These three are slices of one buffer, so their alignment changes from step to step.
@triton.jit(do_not_specialize_on_alignment=["positions", "tiles", "pages"])
def attend_tile(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    positions: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    sinks: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    tile = tiles + 3 * tl.program_id(0)
    key_head = tl.program_id(1)
    split = tl.program_id(2)
    first_token = tl.load(tile)
    length = tl.load(tile + 1).to(tl.int32)
    table = pages + tl.load(tile + 2)
    first_at = tl.load(positions + first_token).to(tl.int32)

    row = tl.arange(0, ROWS)
    column = tl.arange(0, WIDTH)[None, :]
    real_row = row // GROUP < length
    real_cell = real_row[:, None] & (column < SIZE)
    head = (first_token + row // GROUP) * HEADS + key_head * GROUP + row % GROUP
    query_at = (first_at + row // GROUP)[:, None]
    q = tl.load(query + head[:, None] * SIZE + column, mask=real_cell, other=0.0)

    # Count only the keys that some query sees. The pages between sinks and window may be gone.
    skipped = tl.maximum(first_at - window + 1 - sinks, 0)
    count = first_at + length - skipped
    peak = tl.full([ROWS], -1e30, tl.float32)  # Finite, or a row that has seen no key gets a NaN.
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, WIDTH], tl.float32)
    for begin in range(split * SPAN, count, SPLITS * SPAN):
        index = begin + tl.arange(0, SPAN)
        real_key = index < count
        at = tl.where(index < sinks, index, index + skipped)
        slot = tl.load(table + at // PAGE, mask=real_key, other=0) * PAGE + at % PAGE  # 64 bits.
        cell = (slot[:, None] * (HEADS // GROUP) + key_head) * SIZE + column
        stored = real_key[:, None] & (column < SIZE)
        k = tl.load(keys + cell, mask=stored, other=0.0)
        v = tl.load(values + cell, mask=stored, other=0.0)

        key_at = at[None, :]
        seen = (key_at <= query_at) & ((key_at < sinks) | (key_at > query_at - window))
        score = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        score = tl.where(seen, score, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1))
        share = tl.exp2(score - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(share, 1)
        mixed = mixed * fade[:, None] + tl.dot(share.to(v.dtype), v, input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1.0)  # Changes only a split with no key: the peak's own share is 1.
    part = head * SPLITS + split
    tl.store(parts + part[:, None] * SIZE + column, mixed / total[:, None], mask=real_cell)
    if SPLITS > 1:
        tl.store(weights + part, peak + tl.log2(total), mask=real_row)


@triton.jit
def merge_splits(
    parts: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Average one head's parts. A weight is the logarithm of a part's softmax denominator."""
    head = tl.program_id(0)
    part = head * SPLITS + tl.arange(0, SPLITS)
    column = tl.arange(0, WIDTH)
    weight = tl.load(weights + part)
    share = tl.exp2(weight - tl.max(weight, 0))
    cell = part[:, None] * SIZE + column[None, :]
    mixed = tl.load(parts + cell, mask=column[None, :] < SIZE, other=0.0) * share[:, None]
    tl.store(output + head * SIZE + column, tl.sum(mixed, 0) / tl.sum(share, 0), mask=column < SIZE)
