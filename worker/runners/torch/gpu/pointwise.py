"""The work between a Llama layer's matrix products, each piece in one pass and in float32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

GATE_BLOCK = 1024


def normed(x: Tensor, norm: Any) -> Tensor:
    output, size = torch.empty_like(x), x.shape[1]
    width = triton.next_power_of_2(size)
    rms_norm[(len(x),)](x, norm.weight, output, norm.variance_epsilon, size, width, num_warps=8)
    return output


def gated(gate_and_up: Tensor) -> Tensor:
    tokens, size = len(gate_and_up), gate_and_up.shape[1] // 2
    output = gate_and_up.new_empty(tokens, size)
    swiglu[(tokens, triton.cdiv(size, GATE_BLOCK))](gate_and_up, output, size, GATE_BLOCK)
    return output


def rotated_query(
    states: Tensor, attention: Any, cos: Tensor, sin: Tensor, store: Tensor, slots: Tensor
) -> Tensor:
    """From a layer's queries, keys and values, side by side. The last two go to their slots."""
    key_heads, size = store.shape[2:]
    heads = states.shape[1] // size - 2 * key_heads
    query = states.new_empty(len(states), heads, size)
    norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None
    rotate_and_store[(len(states), 3)](
        *(states, cos, sin, query, store[0], store[1], slots),
        *(
            (norms[0].weight, norms[1].weight, norms[0].variance_epsilon)
            if norms
            else (cos, cos, 0.0)
        ),
        HEADS=heads,
        KEY_HEADS=key_heads,
        HALF=size // 2,
        NORMED=bool(norms),
    )
    return query


@triton.jit
def rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    column = tl.arange(0, WIDTH)
    cell, real = tl.program_id(0) * SIZE + column, column < SIZE
    row = tl.load(x + cell, mask=real, other=0.0).to(tl.float32)
    gain = tl.load(weight + column, mask=real)
    tl.store(output + cell, row * tl.rsqrt(tl.sum(row * row, 0) / SIZE + epsilon) * gain, mask=real)


@triton.jit
def swiglu(x: tl.tensor, output: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + 2 * token * SIZE + column, mask=column < SIZE).to(tl.float32)
    up = tl.load(x + (2 * token + 1) * SIZE + column, mask=column < SIZE)
    tl.store(output + token * SIZE + column, gate * tl.sigmoid(gate) * up, mask=column < SIZE)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def rotate_and_store(
    states: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    NORMED: tl.constexpr,
) -> None:
    """A token has three programs: for its queries, its keys and its values."""
    SIZE: tl.constexpr = 2 * HALF
    token = tl.program_id(0)
    source = states + token * ((HEADS + 2 * KEY_HEADS) * SIZE)
    stored = tl.load(slots + token) * (KEY_HEADS * SIZE)
    cos, sin = cos + token * SIZE, sin + token * SIZE
    if tl.program_id(1) == 0:
        target = query + token * (HEADS * SIZE)
        _rotate(source, target, cos, sin, query_gain, epsilon, HEADS, HALF, NORMED)
    elif tl.program_id(1) == 1:
        _rotate(
            source + HEADS * SIZE,
            keys + stored,
            cos,
            sin,
            key_gain,
            epsilon,
            KEY_HEADS,
            HALF,
            NORMED,
        )
    else:
        cell = tl.arange(0, triton.next_power_of_2(KEY_HEADS * SIZE))
        value = tl.load(source + (HEADS + KEY_HEADS) * SIZE + cell, mask=cell < KEY_HEADS * SIZE)
        tl.store(values + stored + cell, value, mask=cell < KEY_HEADS * SIZE)


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    NORMED: tl.constexpr,
) -> None:
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    column = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    cell, real = head * (2 * HALF) + column, (head < HEADS) & (column < HALF)
    first = tl.load(source + cell, mask=real, other=0.0).to(tl.float32)
    second = tl.load(source + cell + HALF, mask=real, other=0.0).to(tl.float32)
    if NORMED:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]
        first *= scale * tl.load(gain + column, mask=column < HALF)
        second *= scale * tl.load(gain + column + HALF, mask=column < HALF)
    c, s = tl.load(cos + column, mask=column < HALF), tl.load(sin + column, mask=column < HALF)
    tl.store(target + cell, first * c - second * s, mask=real)
    tl.store(target + cell + HALF, second * c + first * s, mask=real)
