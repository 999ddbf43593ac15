"""Steps computed with the kernel: from a graph where one fits, else call by call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from worker.engine.step import Work
from worker.runners.torch.gpu.batch import KernelBatch
from worker.runners.torch.gpu.graphs import DecodeGraphs, can_capture
from worker.runners.torch.gpu.kernel import KernelLayout
from worker.runners.torch.gpu.memory import free_after, largest_step
from worker.settings import WorkerOptions

Logits = Callable[[Tensor, Tensor, Tensor, KernelBatch], Tensor]
"""Runs the model on tokens at positions, and keeps the logits of some."""


class KernelSteps:
    """Computes steps with our Triton kernel, and decodes with CUDA graphs.

    Triton and graphs use the current device, so each method makes that the store's."""

    def __init__(self, module: Any, logits: Logits, store: Tensor, options: WorkerOptions) -> None:
        self._module, self._logits, self._options = module, logits, options
        heads = module.config.num_attention_heads
        self._layout = KernelLayout(store, options.block_size, heads, options.sink_tokens)
        self.graphs: DecodeGraphs | None = None

    def capture(self) -> None:
        if self._options.eager or not can_capture(self._module):
            return
        config, most = self._module.config, self._options.max_running
        with torch.cuda.device_of(self._layout.store):
            self.graphs = DecodeGraphs(self._compute, self._layout, config, most)

    def free_bytes(self) -> int:
        """What a cache may take. This overwrites page 0."""
        batch = largest_step(self._options, self._module.config.max_position_embeddings)
        with torch.no_grad():
            return free_after(lambda: self.forward(batch), self._layout.store.device)

    def forward(self, batch: list[Work]) -> Tensor:
        with torch.cuda.device_of(self._layout.store):
            if self.graphs and self.graphs.covers(batch):
                return self.graphs.forward(batch)
            return self._compute(KernelBatch.upload(batch, self._layout))

    def _compute(self, batch: KernelBatch) -> Tensor:
        return self._logits(batch.tokens, batch.positions, batch.last, batch)
