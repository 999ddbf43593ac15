"""Steps replayed from CUDA graphs, which saves launching each kernel from Python.

A graph repeats the same work on the same addresses. So a step is padded to one of a few counts
of tokens, its numbers are copied into one buffer, and its logits are read from another.
"""

import gc
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from worker.runners.torch.gpu.batch import KernelBatch
from worker.runners.torch.loading import ropes

Replay = Callable[[], object]


def buckets(most: int) -> list[int]:
    """Padding is at most 7 tokens, or an eighth of the step."""
    sizes = [1, 2, 4, 8]
    while sizes[-1] < most:
        sizes.append(sizes[-1] + max(8, 1 << sizes[-1].bit_length() >> 4))
    return [*(size for size in sizes if size < most), most]


def can_capture(module: Any) -> bool:
    """Not if Python decides by a tensor's value: which experts to run, or how to scale RoPE."""
    experts = any(hasattr(part, "experts") for part in module.modules())
    by_length = any(rope["rope_type"] in ("dynamic", "longrope") for rope in ropes(module.config))
    return not (experts or by_length)


class StepGraphs:
    """A graph for each bucket. `new_batch` makes one with room for a count of tokens."""

    def __init__(
        self,
        compute: Callable[[KernelBatch], Tensor],
        new_batch: Callable[[int], KernelBatch],
        most_tokens: int,
        logits: Tensor,
    ) -> None:
        self._compute, self.logits = compute, logits
        self._buckets = buckets(most_tokens)
        capture = _Recorder().capture if logits.is_cuda else lambda step: step
        # Largest first, so that the others fit in the memory that it has used. A new batch is all
        # padding, so capturing writes to no real page.
        batches = [new_batch(bucket) for bucket in reversed(self._buckets)]
        self._graphs = [(batch, capture(partial(self._run, batch))) for batch in batches][::-1]

    def fitting(self, tokens: int) -> tuple[KernelBatch, Replay]:
        """Load the batch, then call the other. The first rows of `logits` are then the step's."""
        return self._graphs[bisect_left(self._buckets, tokens)]

    @torch.no_grad()
    def _run(self, batch: KernelBatch) -> None:
        self.logits[: len(batch.on_device.last)].copy_(self._compute(batch))


class _Recorder:
    """Captures graphs that share one pool of memory, since only one runs at a time."""

    def __init__(self) -> None:
        gc.collect()  # An earlier graph that was freed during a capture would spoil it.
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def capture(self, step: Replay) -> Replay:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            step()  # Compiling kernels and setting up cuBLAS cannot be captured.
            graph.capture_begin(self._pool)  # `torch.cuda.graph` would empty the allocator's cache.
            step()
            graph.capture_end()
        torch.cuda.synchronize()
        return graph.replay
