"""A Hugging Face model whose attention reads and writes our pages."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from worker.engine.step import Work
from worker.runners.torch.attention import PagedBatch
from worker.runners.torch.cpu import decoder as cpu
from worker.runners.torch.device import choose_device
from worker.runners.torch.llama import is_llama_shaped
from worker.runners.torch.loading import fingerprint, load_module
from worker.settings import WorkerOptions

if TYPE_CHECKING:
    from worker.runners.torch.gpu.steps import KernelSteps

HOST_CACHE_BYTES = 2 * 2**30

Decoder = Callable[[Tensor, Tensor, Tensor, Any], Tensor]
"""Runs the model on tokens at positions, keeps the logits of some, and attends through a batch."""


class PagedModel:
    """A model's weights and its KV pages, on one device."""

    def __init__(
        self, options: WorkerOptions, module: Any = None, kernel: bool | None = None
    ) -> None:
        """Checks bring their own `module`, and say whether to take the GPU path on any device."""
        self.device = choose_device(options.device)
        self.module = load_module(options, self.device) if module is None else module
        self.fingerprint = fingerprint(self.module)
        self._options = options
        kernel = self.device.type == "cuda" if kernel is None else kernel
        self._decoder = self._choose_decoder(kernel, may_take_weights=module is None)
        self.drawn = torch.zeros(options.max_running, dtype=torch.long, device=self.device)
        """The tokens of the step last sampled, which the next one may refer to."""
        page = options.block_size
        tokens = options.cache_tokens or self._cache_bytes() // self._new_store(1).nbytes
        self.cache_tokens: int = tokens - tokens % page
        if not self.cache_tokens:
            raise ValueError(f"The cache must hold a page of {page} tokens.")
        # A graph's padding writes to a spare page after the cache's own.
        self.store = self._new_store(self.cache_tokens + (page if kernel else 0))
        self.kernel_steps = self._kernel_steps(self.store) if kernel else None
        if self.kernel_steps:
            self.kernel_steps.capture()

    def forward(self, batch: list[Work]) -> Tensor:
        """Compute a step: a row of float32 logits for each work that yields a token.

        The next step may overwrite them."""
        if self.kernel_steps:
            return self.kernel_steps.forward(batch)
        paged = PagedBatch(batch, self.store, self._options.block_size, self._options.sink_tokens)
        tokens = [t for work in batch for t in work.tokens]
        positions = [at for work in batch for at in range(work.start, work.end)]
        last = [paged.offsets[i + 1] - 1 for i, work in enumerate(batch) if work.yields_token]
        tensor = partial(torch.tensor, dtype=torch.long, device=self.device)
        return self._logits(tensor(tokens), tensor(positions), tensor(last), paged).float()

    def _logits(self, tokens: Tensor, positions: Tensor, last: Tensor, batch: Any) -> Tensor:
        tokens = torch.where(tokens < 0, self.drawn[(~tokens).clamp(min=0)], tokens)
        return self._decoder(tokens, positions, last, batch)

    def _choose_decoder(self, kernel: bool, may_take_weights: bool) -> Decoder:
        if kernel and is_llama_shaped(self.module.config):
            from worker.runners.torch.gpu.decoder import KernelDecoder  # A CPU needs no Triton.

            return KernelDecoder(self.module, self._options.sliding_window)
        if not kernel and may_take_weights and cpu.can_fuse(self.module):
            return cpu.FusedDecoder(self.module, self._options.sliding_window)
        return self._plain_decoder

    def _plain_decoder(self, tokens: Tensor, positions: Tensor, last: Tensor, batch: Any) -> Tensor:
        logits: Tensor = self.module(
            input_ids=tokens[None],
            position_ids=positions[None],
            logits_to_keep=last,
            use_cache=False,
            paged_batch=batch,
            window_limit=self._options.sliding_window,
        ).logits
        return logits[0]

    def _new_store(self, slots: int) -> Tensor:
        config = self.module.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        head_size = getattr(config, "head_dim", None)
        head_size = head_size or config.hidden_size // config.num_attention_heads
        shape = (config.num_hidden_layers, 2, slots, heads, head_size)
        return torch.empty(shape, dtype=self.module.dtype, device=self.device)

    def _kernel_steps(self, store: Tensor) -> KernelSteps:
        from worker.runners.torch.gpu.steps import KernelSteps

        return KernelSteps(self.module, self._logits, store, self._options)

    def _cache_bytes(self) -> int:
        if self.device.type == "cuda":
            return self._kernel_steps(self._new_store(self._options.block_size)).free_bytes()
        return HOST_CACHE_BYTES
