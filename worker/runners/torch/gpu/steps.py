"""Steps computed with the kernels: from a graph where the model allows, else call by call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from worker.engine.step import Work
from worker.runners.torch.gpu.batch import KernelBatch
from worker.runners.torch.gpu.graphs import StepGraphs, can_capture
from worker.runners.torch.gpu.layout import KernelLayout
from worker.runners.torch.gpu.memory import free_after
from worker.runners.torch.gpu.tables import DeviceTables
from worker.runners.torch.loading import model_window
from worker.settings import WorkerOptions

Logits = Callable[[Tensor, Tensor, Tensor, KernelBatch], Tensor]
"""Runs the model on tokens at positions, and keeps the logits of some."""


class KernelSteps:
    """Computes steps with our Triton kernels. The store's last page must be spare, for padding.

    Triton and graphs use the current device, so each method makes that the store's."""

    def __init__(self, module: Any, logits: Logits, store: Tensor, options: WorkerOptions) -> None:
        self._module, self._logits, self._options = module, logits, options
        config, size = module.config, options.block_size
        self._layout = KernelLayout(store, size, config.num_attention_heads, options.sink_tokens)
        pages = -(-min(config.max_position_embeddings, store.shape[2]) // size)
        self._tables = DeviceTables(options.max_running, pages, store.device)
        self._shares = not (options.sliding_window or model_window(config))
        self.graphs: StepGraphs | None = None

    def capture(self) -> None:
        options, store = self._options, self._layout.store
        if options.eager or not can_capture(self._module):
            return
        shape = (options.max_running, self._module.config.vocab_size)
        logits = store.new_empty(shape, dtype=torch.float32)
        with torch.cuda.device_of(store):
            self.graphs = StepGraphs(self._compute, self._new_batch, options.step_tokens, logits)

    def free_bytes(self) -> int:
        """What a cache may take, beside the largest step."""
        store, batch = self._layout.store, self._new_batch(self._options.step_tokens)
        with torch.no_grad(), torch.cuda.device_of(store):
            return free_after(lambda: self._compute(batch).float(), store.device)

    def forward(self, works: list[Work]) -> Tensor:
        tokens = sum([len(work.tokens) for work in works])
        rows = sum([work.yields_token for work in works])
        with torch.cuda.device_of(self._layout.store):
            if self.graphs:
                batch, replay = self.graphs.fitting(tokens)
                batch.load(works, self._shares)
                replay()
                return self.graphs.logits[:rows]
            batch = KernelBatch(self._layout, self._tables, tokens, rows)
            batch.load(works, self._shares)
            return self._compute(batch).float()

    def _new_batch(self, tokens: int) -> KernelBatch:
        logits = min(tokens, self._options.max_running)
        return KernelBatch(self._layout, self._tables, tokens, logits)

    def _compute(self, batch: KernelBatch) -> Tensor:
        step = batch.on_device
        return self._logits(step.tokens, step.positions, step.last, batch)
