"""Decode steps replayed from CUDA graphs, which saves launching each kernel from Python.

A graph repeats the same work on the same addresses. So a step is padded to one of a few sizes,
its numbers are copied into one buffer, and its logits are read from another.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from worker.engine.step import Work
from worker.runners.torch.gpu.batch import KernelBatch, PackedStep, pack
from worker.runners.torch.gpu.kernel import KernelLayout

Step = Callable[[], object]
Compute = Callable[[KernelBatch], Tensor]


def buckets(most: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, most, 16)]
    return [*(size for size in sizes if size < most), most]


def can_capture(module: Any) -> bool:
    """Not if Python decides by a tensor's value: which experts to run, or how to scale RoPE."""
    experts = any(hasattr(part, "experts") for part in module.modules())
    rope = str([getattr(part, "rope_type", "") for part in module.modules()])
    return not (experts or "dynamic" in rope or "longrope" in rope)


class DecodeGraphs:
    def __init__(self, compute: Compute, layout: KernelLayout, config: Any, most: int) -> None:
        """The store's last page must be spare: padding writes there."""
        self._compute, self._layout = compute, layout
        self._buckets = buckets(most)
        store, size = layout.store, layout.block_size
        self._padding = Work([0], 0, [store.shape[2] // size - 1])
        longest_table = math.ceil(config.max_position_embeddings / size)
        room = len(self._pad([], most).numbers) + most * longest_table
        self._numbers = store.new_zeros(room, dtype=torch.long)
        self._logits = store.new_empty((most, config.vocab_size), dtype=torch.float32)
        capture = _Recorder().capture if store.is_cuda else lambda step: step
        # Largest first, so that the others fit in the memory that it has used.
        self._steps = {bucket: capture(self._step(bucket)) for bucket in reversed(self._buckets)}

    def covers(self, batch: list[Work]) -> bool:
        decodes = all(work.end - work.start == 1 and work.yields_token for work in batch)
        return decodes and len(batch) <= self._buckets[-1]

    def forward(self, batch: list[Work]) -> Tensor:
        bucket = self._buckets[bisect_left(self._buckets, len(batch))]
        self._load(batch, bucket)
        self._steps[bucket]()
        return self._logits[: len(batch)].clone()  # The next step overwrites the buffer.

    def _step(self, bucket: int) -> Step:
        """Leaves only padding in the buffer, so that capturing the step writes to no real page."""
        return partial(self._run, KernelBatch(self._load([], bucket), self._layout))

    @torch.no_grad()
    def _run(self, batch: KernelBatch) -> None:
        self._logits[: len(batch.tokens)].copy_(self._compute(batch))

    def _load(self, batch: list[Work], bucket: int) -> PackedStep:
        numbers, sizes = self._pad(batch, bucket)
        self._numbers[: len(numbers)].copy_(numbers)
        return PackedStep(self._numbers, sizes)

    def _pad(self, batch: list[Work], bucket: int) -> PackedStep:
        return pack(batch + [self._padding] * (bucket - len(batch)), self._layout)


class _Recorder:
    """Captures graphs that share one pool of memory, since only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def capture(self, step: Step) -> Step:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            step()  # Compiling kernels and setting up cuBLAS cannot be captured.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
            step()
        return graph.replay
