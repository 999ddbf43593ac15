"""Attention that reads keys and values where they lie in their pages.

`plan.py` says what an item is. A program takes one item and one key head at a time, with a row
for each pair of a token and a head that shares those keys. It walks the keys a span at a time
with a running softmax. A second kernel merges the parts of tokens that are in several items.
"""

import triton
import triton.language as tl

from worker.runners.torch.gpu import plan

ITEM_FIELDS, WHOLE = tl.constexpr(plan.ITEM_FIELDS), tl.constexpr(plan.WHOLE)
LOWEST = tl.constexpr(-1e30)
"""Finite, or a row that has seen no key would get a NaN."""
PARTS_AT_ONCE = tl.constexpr(16)


# These are slices of one buffer, so their alignment differs from one size of step to the next.
@triton.jit(do_not_specialize_on_alignment=["items", "positions", "part_ends"])
def attend_items(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    tables: tl.tensor,
    items: tl.tensor,
    positions: tl.tensor,
    part_ends: tl.tensor,
    table_width: tl.tensor,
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
    WINDOWED: tl.constexpr,
) -> None:
    KEY_HEADS: tl.constexpr = HEADS // GROUP
    row = tl.arange(0, ROWS)
    column = tl.arange(0, WIDTH)[None, :]
    jobs = tl.load(items).to(tl.int32) * KEY_HEADS
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        item, key_head = items + 1 + job // KEY_HEADS * ITEM_FIELDS, job % KEY_HEADS
        token = tl.load(item).to(tl.int32) + row // GROUP
        real_row = row // GROUP < tl.load(item + 1)
        table = tables + tl.load(item + 2) * table_width
        begin, end = tl.load(item + 3).to(tl.int32), tl.load(item + 4).to(tl.int32)
        head = key_head * GROUP + row % GROUP
        real_cell = real_row[:, None] & (column < SIZE)
        cell = (token * HEADS + head)[:, None] * SIZE + column
        q = tl.load(query + cell, mask=real_cell, other=0.0)
        query_at = tl.load(positions + token, mask=real_row, other=2**30).to(tl.int32)
        earliest = tl.min(query_at, 0)

        if WINDOWED:  # The sinks, and then the window. The pages between them may be gone.
            pause = tl.minimum(end, sinks)
            resume = tl.maximum(tl.maximum(begin, sinks), earliest - window + 1)
        else:  # Whole spans that every row sees, and then the rest.
            pause = begin + tl.maximum(tl.minimum(end, earliest + 1) - begin, 0) // SPAN * SPAN
            resume = pause
        peak = tl.full([ROWS], LOWEST, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        mixed = tl.zeros([ROWS, WIDTH], tl.float32)
        for stretch in tl.static_range(2):
            stop = pause if stretch == 0 else end
            for first in range(begin if stretch == 0 else resume, stop, SPAN):
                at = first + tl.arange(0, SPAN)
                # Past the end, the last key is read again: an unwritten slot may hold a NaN.
                read = tl.minimum(at, stop - 1) if WINDOWED or stretch == 1 else at
                slot = tl.load(table + read // PAGE).to(tl.int64) * PAGE + read % PAGE
                stored = (slot[:, None] * KEY_HEADS + key_head) * SIZE + column
                k = tl.load(keys + stored, mask=column < SIZE, other=0.0)
                score = tl.dot(q, tl.trans(k), input_precision="ieee")
                if WINDOWED or stretch == 1:
                    key_at = at[None, :]
                    seen = (key_at <= query_at[:, None]) & (key_at < stop)
                    if WINDOWED:
                        seen &= (key_at < sinks) | (key_at > query_at[:, None] - window)
                    score = tl.where(seen, score, float("-inf"))
                new_peak = tl.maximum(peak, tl.max(score, 1) * scale)
                share = tl.exp2(score * scale - new_peak[:, None])
                fade = tl.exp2(peak - new_peak)
                total = total * fade + tl.sum(share, 1)
                v = tl.load(values + stored, mask=column < SIZE, other=0.0)
                mixed = tl.dot(share.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
                peak = new_peak

        total = tl.maximum(total, 1e-30)  # For a row that has seen no key.
        mixed = mixed / total[:, None]
        which = tl.load(item + 5).to(tl.int32)
        if which == WHOLE:
            tl.store(output + cell, mixed, mask=real_cell)
        else:
            first_part = tl.load(part_ends + token, mask=real_row, other=0).to(tl.int32)
            part = (first_part + which) * HEADS + head
            tl.store(parts + part[:, None] * SIZE + column, mixed, mask=real_cell)
            tl.store(weights + part, peak + tl.log2(total), mask=real_row)


@triton.jit(do_not_specialize_on_alignment=["merged", "part_ends"])
def merge_parts(
    output: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    merged: tl.tensor,
    part_ends: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Average each head's parts. A weight is the logarithm of a part's softmax denominator."""
    column = tl.arange(0, WIDTH)
    jobs = tl.load(merged).to(tl.int32) * HEADS
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        token, head = tl.load(merged + 1 + job // HEADS), job % HEADS
        begin, end = tl.load(part_ends + token), tl.load(part_ends + token + 1)
        peak = tl.full([], LOWEST, tl.float32)
        total = tl.zeros([], tl.float32)
        mixed = tl.zeros([WIDTH], tl.float32)
        for first in range(begin, end, PARTS_AT_ONCE):
            number = first + tl.arange(0, PARTS_AT_ONCE)
            part, real = number * HEADS + head, number < end
            weight = tl.load(weights + part, mask=real, other=float("-inf"))
            real_cell = real[:, None] & (column < SIZE)
            result = tl.load(parts + part[:, None] * SIZE + column, mask=real_cell, other=0.0)
            new_peak = tl.maximum(peak, tl.max(weight, 0))
            share, fade = tl.exp2(weight - new_peak), tl.exp2(peak - new_peak)
            total = total * fade + tl.sum(share, 0)
            mixed = mixed * fade + tl.sum(result * share[:, None], 0)
            peak = new_peak
        tl.store(output + (token * HEADS + head) * SIZE + column, mixed / total, mask=column < SIZE)
