"""The kernel in Triton's interpreter, and through its compiler."""

import os
import random
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

from worker.engine.step import Work
from worker.runners.torch.attention import PagedBatch
from worker.runners.torch.gpu.batch import KernelBatch
from worker.runners.torch.gpu.kernel import KernelLayout

MIXED = [(0, 21), (140, 141), (67, 90), (0, 1)]
DECODES = [(150, 151), (2, 3)]  # So few that their keys are split, with some splits empty.
NO_PAGE = 2**40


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
    kernel = KernelBatch.upload(batch, KernelLayout(store, page, heads, sinks))
    got = kernel.attend(1, query, key, value, 0.3, window)

    places = [(s, at) for s, span in zip(states, spans, strict=True) for at in range(*span)]
    for row, q, (state, at) in zip(got, query, places, strict=True):
        k, v = state[:, seen(at, window, sinks)].repeat_interleave(heads // key_heads, dim=2)
        shares = (torch.einsum("hd,khd->hk", q, k) * 0.3).softmax(-1)
        torch.testing.assert_close(row, torch.einsum("hk,khd->hd", shares, v), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-2)])
@pytest.mark.parametrize(("window", "sinks"), [(None, 0), (10, 3)])
def test_against_the_plain_path(dtype, tolerance, window, sinks):
    batch, _, store, new = scene(MIXED, 4, 2, 12, None, 0)
    store, twin = store.to(dtype), store.to(dtype, copy=True)
    arguments = (1, torch.randn(new.shape[1], 4, 12, dtype=dtype), *new.to(dtype), 0.3, window)
    got = KernelBatch.upload(batch, KernelLayout(store, 4, 4, sinks)).attend(*arguments)
    expected = PagedBatch(batch, twin, 4, sinks).attend(*arguments)
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=0)
    torch.testing.assert_close(store, twin, atol=0, rtol=0, equal_nan=True)


COMPILE = """
import torch, triton
from triton.backends.compiler import GPUTarget
from worker.runners.torch.gpu.kernel import KernelLayout, attend_tile, merge_splits

def shared_bytes(kernel, constants, **types):
    types |= dict.fromkeys(constants, "constexpr")
    signature = {name: types.get(name, "*bf16") for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    return triton.compile(source, GPUTarget("cuda", 90, 32), {"num_stages": 2}).metadata.shared

layout = KernelLayout(torch.empty(1, 2, 16, 8, 128, dtype=torch.bfloat16), 16, 32)
types = dict(weights="*fp32", positions="*i64", tiles="*i64", pages="*i64")
types |= dict(scale="fp32", window="i32", sinks="i32")
print(shared_bytes(attend_tile, layout.constants(False) | {"SPLITS": 1}, **types))
print(shared_bytes(attend_tile, layout.constants(True) | {"SPLITS": 4}, parts="*fp32", **types))
sizes = {"SIZE": 128, "WIDTH": 128, "SPLITS": 4}
print(shared_bytes(merge_splits, sizes, parts="*fp32", weights="*fp32"))
"""


def test_it_compiles_for_a_gpu(tmp_path):
    """The interpreter accepts code that the compiler would not, and compiling needs no GPU."""
    settings = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", COMPILE], env=settings)
    assert [int(shared) <= 99 * 1024 for shared in output.split()] == [True] * 3
