"""Whole steps on the GPU path, from CUDA graphs if there is a GPU to capture them on."""

from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

pytest.importorskip("triton")

from triton.runtime.interpreter import InterpretedFunction

from tests.worker.support import KERNEL_DEVICE, SHAPE, save_tiny_model
from worker.engine.step import Work
from worker.runners.torch.gpu.graphs import buckets, can_capture
from worker.runners.torch.gpu.tables import DeviceTables
from worker.runners.torch.loading import ARCHITECTURES
from worker.runners.torch.model import PagedModel
from worker.settings import WorkerOptions

torch.set_num_threads(1)  # On tensors this small, threads only wait for each other.

TEXTS = [list(range(first, first + 16)) for first in (3, 30, 60)]


def load(folder, architecture, **options):
    plain = save_tiny_model(folder, architecture)
    options = {"cache_tokens": 48, "block_size": 4, "max_running": 4, "step_tokens": 20, **options}
    model = PagedModel(
        WorkerOptions(model=str(folder), device=KERNEL_DEVICE, **options), kernel=True
    )
    model.store.fill_(torch.nan)
    return model, plain


def work(index, start, end):
    return Work(TEXTS[index][start:end], start, list(range(index, 12, 3)))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@torch.inference_mode()
def test_logits_match_transformers(tmp_path, architecture):
    model, plain = load(tmp_path, architecture)
    assert (model.kernel_steps.graphs is None) == (architecture in ("mixtral", "qwen3_moe"))
    steps = [[work(0, 0, 13), work(1, 0, 2)], [work(1, 2, 4), work(0, 13, 14)]]
    got = torch.cat([model.forward(batch).to("cpu", copy=True) for batch in steps])
    expected = plain(torch.tensor(TEXTS)).logits[[0, 1, 1, 0], [12, 1, 3, 13]]
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


@torch.inference_mode()
def test_padding_touches_only_the_spare_slot_and_buckets_share_buffers(tmp_path):
    model, plain = load(tmp_path, "llama")
    steps = [[work(i, 0, 1) for i in range(3)], [work(2, 1, 2)], [work(2, 2, 3), work(0, 1, 2)]]
    got = torch.cat([model.forward(batch).to("cpu", copy=True) for batch in steps])
    expected = plain(torch.tensor(TEXTS)).logits[[0, 1, 2, 2, 2, 0], [0, 0, 0, 1, 2, 1]]
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    written = model.store[0, 0, :, 0, 0].isfinite().nonzero().flatten().tolist()
    assert written == [0, 1, 4, 8, 9, 10, model.cache_tokens + 3]


def test_page_tables_are_copied_only_where_they_are_new():
    tables = DeviceTables(2, 4, torch.device(KERNEL_DEVICE))
    growing, leaving = [5, 6], [7]
    row, _ = tables.update([Work([0], 0, growing), Work([0], 0, leaving)])
    tables.device[row, 0] = -1
    growing.append(8)
    rows = tables.update([Work([0], 0, [9, 3]), Work([0], 0, growing)])
    assert tables.device[rows].tolist() == [[9, 3, 0, 0], [-1, 6, 8, 0]]
    assert tables.host[rows].tolist() == [[9, 3, 0, 0], [5, 6, 8, 0]]


@pytest.mark.skipif(KERNEL_DEVICE == "cuda", reason="a capture would have failed")
@pytest.mark.parametrize("architecture", ["gemma3_text", "gpt2", "llama", "mistral", "qwen3"])
def test_a_captured_step_never_involves_the_host(tmp_path, monkeypatch, architecture):
    """Reading a value, or making a tensor from Python's, would fail during capture."""
    calls = set()

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, call, types, args=(), kwargs=None):
            calls.add(call.overloadpacket.__name__)
            return call(*args, **kwargs or {})

    _, step = load(tmp_path, architecture)[0].kernel_steps.graphs.fitting(2)
    monkeypatch.setattr(InterpretedFunction, "run", lambda *_, **__: None)
    with Record():
        step()
    assert "embedding" in calls
    assert not calls & {"_local_scalar_dense", "lift_fresh", "nonzero", "is_nonzero", "equal"}


def test_rope_that_changes_with_length_is_not_captured():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    config = AutoConfig.for_model("llama", vocab_size=10, rope_parameters=rope, **SHAPE)
    assert not can_capture(AutoModelForCausalLM.from_config(config))


def test_buckets_end_at_the_largest_step_and_pad_little():
    assert buckets(1) == [1]
    assert buckets(20) == [1, 2, 4, 8, 16, 20]
    assert all(b - a <= max(8, a // 8) for a, b in pairwise(buckets(5000)))


@pytest.mark.parametrize(("free", "expected"), [(50_000, 50_000 - 600 - 12_000 - 3000), (900, 0)])
def test_the_cache_gets_what_the_largest_step_leaves(tmp_path, monkeypatch, free, expected):
    model, _ = load(tmp_path, "llama", max_running=3, step_tokens=10)
    readings = {
        "reset_peak_memory_stats": None,
        "memory_reserved": 1000,
        "max_memory_reserved": 1300,
        "mem_get_info": (free, 100_000),
    }
    for name, reading in readings.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, reading=reading: reading)
    assert model._kernel_steps(model._new_store(4)).free_bytes() == expected
