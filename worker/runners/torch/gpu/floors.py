"""Top-k and top-p without ranking the vocabulary, by a search for the least probability kept."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096
WAYS = tl.constexpr(4)
"""Each pass over a row narrows the search by this factor."""


def floors_by_search(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """As `sampler.Floors`."""
    floors, size = weights.new_empty(len(weights), 1), weights.shape[1]
    block = min(BLOCK, triton.next_power_of_2(size))
    find_floor[(len(weights),)](
        weights, top_k.contiguous(), top_p.contiguous(), floors, size, block, num_warps=16
    )
    return floors


@triton.jit
def find_floor(
    weights: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    floors: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Floors are searched as the bits of a float32, which rise with its value."""
    number = tl.program_id(0)
    row = weights + number.to(tl.int64) * SIZE
    k, p = tl.load(top_k + number), tl.load(top_p + number)
    floor = tl.zeros([], tl.int32)
    if k > 0:
        floor = _highest_floor(row, floor, k, SIZE, BLOCK, False)
    if p < 1:
        total = tl.max(_kept(row, floor + tl.zeros([WAYS], tl.int32), SIZE, BLOCK, True), 0)
        floor = _highest_floor(row, floor, tl.maximum(p * total, 1e-30), SIZE, BLOCK, True)
    tl.store(floors + number, floor.to(tl.float32, bitcast=True))


@triton.jit
def _highest_floor(
    row: tl.tensor,
    low: tl.tensor,
    goal: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_WEIGHT: tl.constexpr,
) -> tl.tensor:
    """The highest that keeps `goal` tokens, or that much weight. `low` is one that does."""
    stride = 2**30 // WAYS + tl.zeros([], tl.int32)  # The bits of any probability are below 2**30.
    while stride > 0:
        tried = low + tl.arange(0, WAYS) * stride
        low = tl.max(tl.where(_kept(row, tried, SIZE, BLOCK, BY_WEIGHT) >= goal, tried, low), 0)
        stride //= WAYS
    return low


@triton.jit
def _kept(
    row: tl.tensor,
    floors: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_WEIGHT: tl.constexpr,
) -> tl.tensor:
    kept = tl.zeros([WAYS, BLOCK], tl.float32)
    for first in tl.range(0, SIZE, BLOCK, loop_unroll_factor=4):
        at = first + tl.arange(0, BLOCK)
        weight = tl.load(row + at, mask=at < SIZE, other=-1.0)[None, :]
        above = weight.to(tl.int32, bitcast=True) >= floors[:, None]
        kept += tl.where(above, weight if BY_WEIGHT else 1.0, 0.0)
    return tl.sum(kept, 1)
