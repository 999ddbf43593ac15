"""Copies between tiers come in small pieces, ahead of eviction, while decoding goes on."""

import contextlib
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from router.protocol.events import Tier
from tests.worker.support import KERNEL_DEVICE
from tests.worker.test_scheduler import BLOCK, Bench, requests
from worker.engine.step import copyable_tokens
from worker.kv.copies import Copy
from worker.runners.torch import host_memory
from worker.runners.torch.gpu.stores import GpuStores
from worker.runners.torch.stores import as_pages
from worker.settings import WorkerOptions

GIB = 2**30


@given(st.lists(requests, min_size=3, max_size=12), st.integers(1, 20))
def test_victims_are_what_eviction_then_takes(history, count):
    bench = Bench(pages=20)
    for request in history:
        bench.prefill_cost(*request)
    cache, removed = bench.scheduler.cache, []
    foreseen = [run.hashes[-8:] for run in cache.victims(count)]
    cache.watcher = SimpleNamespace(removed=lambda hashes: removed.append(hashes[-8:]))
    cache.allocate(count)
    assert removed == foreseen


@pytest.mark.parametrize("lower", [(1000, 0), (0, 1000), (120, 1000)])
def test_a_long_conversation_leaves_and_returns_in_pieces_beside_decoding(lower):
    bench = Bench(pages=200, lower=lower)
    bench.prefill_cost([1] * 401)
    stream = bench.add([9], max_tokens=300)
    for token in (2, 3, 1):
        last = bench.add([token] * 401)
        while last not in bench.ends:
            shape = bench.step()
            budget = copyable_tokens(16, shape.context, shape.prefills)
            assert sum(len(copy.source_pages) for copy in shape.copies) <= budget / BLOCK + 1
            assert shape.decodes or stream in bench.ends or stream.generated == 1
    assert last.cached_tokens == 400


def test_pages_are_saved_before_a_request_needs_their_room():
    bench = Bench(pages=100, lower=(400, 0))
    for token in range(1, 30):
        sequence = bench.add([token] * 40, max_tokens=4)
        assert bench.step().prefills  # It did not wait.
        bench.drain()
    assert bench.scheduler.tiers.lower[Tier.HOST].peek(sequence.hashes) == 0  # Nor all at once.
    assert bench.prefill_cost([1] * 41) == 1


@pytest.mark.parametrize(
    ("limit", "device", "expected"), [("max", 50, 64), (200 * GIB, 50, 100), (200 * GIB, 10, 40)]
)
def test_the_default_host_tier_fits_the_container(tmp_path, monkeypatch, limit, device, expected):
    (tmp_path / "pod" / "worker").mkdir(parents=True)
    (tmp_path / "pod" / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "pod" / "worker" / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text("0::/pod/worker\n")
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "OWN_CGROUP", tmp_path / "own")
    machine = SimpleNamespace(total=1024 * GIB, available=900 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    assert host_memory.host_tier_bytes(device * GIB) / GIB == pytest.approx(expected, abs=2)


@given(st.permutations(range(12)), st.permutations(range(12)), st.integers(1, 12))
def test_the_gpus_copies_put_each_page_in_its_place(device_pages, host_pages, count):
    """With no GPU, only the indexing runs: streams and pinning do nothing."""
    store = torch.randn(2, 2, 12 * BLOCK, 2, 4, device=KERNEL_DEVICE)
    pages, before = as_pages(store, BLOCK), as_pages(store.clone(), BLOCK)
    here, there, back = device_pages[:count], host_pages[:count], device_pages[::-1][:count]
    no_cuda = patch(
        "torch.cuda", MagicMock(**{"cudart.return_value.cudaHostRegister.return_value": 0})
    )
    with no_cuda if KERNEL_DEVICE == "cpu" else contextlib.nullcontext():
        stores = GpuStores(pages, 12, WorkerOptions(model="any"))
        stores.begin_step(has_copies=True)
        stores.copy(
            [Copy(Tier.DEVICE, here, Tier.HOST, there), Copy(Tier.HOST, there, Tier.DEVICE, back)]
        )
        stores.close()
    assert torch.equal(pages[back], before[here])
