"""The attention kernel and its plan, on a GPU or in Triton's interpreter."""

import os
import random
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

from tests.worker.support import KERNEL_DEVICE
from worker.engine.step import Work
from worker.runners.torch.attention import PagedBatch
from worker.runners.torch.checks.accuracy import kernel_attention, lone_batch
from worker.runners.torch.gpu.layout import KernelLayout

MIXED = [(0, 21), (140, 141), (67, 90), (0, 1)]
DECODES = [(350, 351), (2, 3)]  # So few that their keys are split.
NO_PAGE = 2**30


def seen(at, window, sinks):
    return [key for key in range(at + 1) if not window or key < sinks or key > at - window]


def scene(spans, page, key_heads, size, window, sinks):
    """Each sequence's keys and values, and a store with NaN wherever no query may look."""
    torch.manual_seed(0)
    free = random.Random(0).sample(range(400), 400)
    store = torch.full((2, 2, 400 * page, key_heads, size), torch.nan)
    batch, states = [], []
    for start, end in spans:
        states.append(torch.randn(2, end, key_heads, size))
        needed = {key for at in range(start, end) for key in seen(at, window, sinks)}
        blocks = {at // page for at in needed}
        table = [free.pop() if block in blocks else NO_PAGE for block in range(max(blocks) + 1)]
        for at in needed - set(range(start, end)):
            store[1, :, table[at // page] * page + at % page] = states[-1][:, at]
        batch.append(Work([0] * (end - start), start, table))
    new = torch.cat([s[:, start:] for s, (start, _) in zip(states, spans, strict=True)], dim=1)
    return batch, states, store, new


def attend(layout, batch, query, key, value, window):
    return kernel_attention(layout, batch, 1, query, key, value, 0.3, window).cpu()


@pytest.mark.parametrize("spans", [MIXED, DECODES], ids=["mixed", "decodes"])
@pytest.mark.parametrize(
    ("page", "heads", "key_heads", "size", "window", "sinks"),
    [
        (16, 4, 2, 16, None, 0),
        (1, 2, 2, 8, None, 3),
        (5, 7, 1, 24, 9, 0),
        (3, 6, 2, 40, 10, 4),
        (4, 2, 1, 16, 1, 70),
        (256, 17, 1, 72, 100, 2),
    ],
)
def test_against_the_definition(spans, page, heads, key_heads, size, window, sinks):
    batch, states, store, (key, value) = scene(spans, page, key_heads, size, window, sinks)
    query = torch.randn(heads, len(key), size).transpose(0, 1)
    got = attend(
        KernelLayout(store.to(KERNEL_DEVICE), page, heads, sinks), batch, query, key, value, window
    )

    places = [(s, at) for s, span in zip(states, spans, strict=True) for at in range(*span)]
    for row, q, (state, at) in zip(got, query, places, strict=True):
        k, v = state[:, seen(at, window, sinks)].repeat_interleave(heads // key_heads, dim=2)
        shares = (torch.einsum("hd,khd->hk", q, k) * 0.3).softmax(-1)
        torch.testing.assert_close(row, torch.einsum("hk,khd->hd", shares, v), atol=1e-4, rtol=0)


def random_step(chance, page):
    """Chunks and decodes, of which many start with some of another's pages."""
    free, batch = iter(chance.sample(range(4000 // page), 4000 // page)), []
    for _ in range(chance.randint(2, 7)):
        start, count = chance.randrange(520), chance.choice([1, 1, 1, 1, 2, 37])
        pages = []
        if batch and chance.random() < 0.7:
            other = chance.choice(batch)
            pages = other.pages[: max(min(other.start, start) // page - chance.randrange(3), 0)]
        pages += [next(free) for _ in range(-(-(start + count) // page) - len(pages))]
        batch.append(Work([0] * count, start, pages))
    return batch


@pytest.mark.parametrize("seed", range(40 if KERNEL_DEVICE == "cuda" else 6))
def test_random_steps_against_the_plain_path(seed):
    chance, page = random.Random(seed), 8
    torch.manual_seed(seed)
    dtype, tolerance = (torch.float16, 1e-2) if seed % 3 == 1 else (torch.float32, 1e-5)
    window, sinks = (70, 3) if seed % 3 == 2 else (None, 0)
    batch, store = random_step(chance, page), torch.randn(2, 2, 4000, 2, 12, dtype=dtype)
    tokens = sum(len(work.tokens) for work in batch)
    states = [torch.randn(tokens, heads, 12, dtype=dtype) for heads in (4, 2, 2)]
    layout = KernelLayout(store.to(KERNEL_DEVICE, copy=True), page, 4, sinks)
    got = attend(layout, batch, *states, window)
    expected = PagedBatch(batch, store, page, sinks).attend(1, *states, 0.3, window)
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=0)
    torch.testing.assert_close(layout.store.cpu(), store, atol=0, rtol=0)


def keys_read(items):
    fields = items[1 : 1 + 6 * items[0]].view(-1, 6)
    return (fields[:, 4] - fields[:, 3]).clamp(min=0).tolist()


def planned(batch):
    store = torch.empty(1, 2, 16, 1, 16, device=KERNEL_DEVICE)
    return lone_batch(KernelLayout(store, 16, 2), batch).on_device


def test_each_shared_prefix_is_read_once():
    batch = [
        Work([0], 1000 + member, [*range(family, family + 60), *range(own, own + 4)])
        for member in range(5)
        for family, own in ((100, 300 + 4 * member), (200, 400 + 4 * member))
    ]
    step = planned(batch)
    assert sum(keys_read(step.tiled)) == 2 * 960
    assert sum(keys_read(step.single)) == sum(work.end - 960 for work in batch)


def test_a_long_context_is_split_and_short_ones_beside_it_are_not():
    batch = [Work([0], 31_999, list(range(2000))), *(Work([0], 9, [2000 + n]) for n in range(7))]
    pieces = keys_read(planned(batch).single)
    assert pieces.count(10) == 7 and sum(pieces) == 32_070 and max(pieces) <= 32_000 / 8


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from worker.runners.torch.gpu import floors, kernel, pointwise

def shared_bytes(function, constants, options={}, **types):
    types |= dict.fromkeys(constants, "constexpr")
    signature = {name: types.get(name, "*bf16") for name in function.arg_names}
    source = triton.compiler.ASTSource(function, signature, constants)
    print(triton.compile(source, GPUTarget("cuda", 90, 32), options).metadata.shared)

types = dict.fromkeys(["items", "positions", "part_ends", "merged", "slots"], "*i64")
types |= dict.fromkeys(["parts", "weights", "top_k", "top_p", "floors"], "*fp32")
types |= dict(tables="*i32", table_width="i32", window="i32", sinks="i32")
types |= dict(scale="fp32", epsilon="fp32")
heads = dict(HEADS=32, SIZE=128, WIDTH=128)
for rows, windowed in ((16, True), (128, False)):
    sizes = heads | dict(GROUP=4, PAGE=16, ROWS=rows, SPAN=64, WINDOWED=windowed)
    shared_bytes(kernel.attend_items, sizes, dict(num_stages=2, num_warps=8), **types)
shared_bytes(kernel.merge_parts, heads, **types)
shared_bytes(floors.find_floor, dict(SIZE=50_000, BLOCK=256), **types)
shared_bytes(pointwise.rms_norm, dict(SIZE=576, WIDTH=1024), **types)
shared_bytes(pointwise.swiglu, dict(SIZE=1536, BLOCK=1024))
sizes = dict(HEADS=9, KEY_HEADS=3, HALF=32, NORMED=True)
shared_bytes(pointwise.rotate_and_store, sizes, **types)
"""


def test_every_kernel_compiles_for_a_gpu(tmp_path):
    """The interpreter accepts code that the compiler would not, and compiling needs no GPU."""
    settings = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", COMPILE], env=settings)
    assert [int(shared) <= 99 * 1024 for shared in output.split()] == [True] * 7
