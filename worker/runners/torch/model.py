"""A Hugging Face model whose attention reads and writes our pages."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from worker.engine.step import Work
from worker.runners.torch.attention import PagedBatch, paged_attention
from worker.runners.torch.cpu.decoder import FusedDecoder, can_fuse
from worker.settings import WorkerOptions

if TYPE_CHECKING:
    from worker.runners.torch.gpu.batch import KernelBatch
    from worker.runners.torch.gpu.steps import KernelSteps

# Other families may load and then be quietly wrong (capped scores, recurrent state, windows
# that only their mask knows of). Each one listed is tested against plain transformers.
ARCHITECTURES = (
    "gemma3_text",
    "gpt2",
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
)
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
ATTENTION = "prefixgate"
HOST_CACHE_BYTES = 2 * 2**30

AttentionInterface.register(ATTENTION, paged_attention)


class PagedModel:
    """A model's weights and its KV pages, on one device."""

    def __init__(
        self, options: WorkerOptions, module: Any = None, kernel: bool | None = None
    ) -> None:
        """Checks bring their own `module`, and say whether to take the GPU path on any device."""
        self.device = _choose_device(options.device)
        self.module = _load(options, self.device) if module is None else module
        self._options = options
        page = options.block_size
        tokens = options.cache_tokens or self._cache_bytes() // self._new_store(1).nbytes
        self.cache_tokens: int = tokens - tokens % page
        if not self.cache_tokens:
            raise ValueError(f"The cache must hold a page of {page} tokens.")
        kernel = self.device.type == "cuda" if kernel is None else kernel
        # A graph's padding writes to a spare page after the cache's own.
        self.store = self._new_store(self.cache_tokens + (page if kernel else 0))
        self.kernel_steps = self._kernel_steps(self.store) if kernel else None
        if self.kernel_steps:
            self.kernel_steps.capture()
        fuse = module is None and not kernel and can_fuse(self.module)
        self._fused = FusedDecoder(self.module, options.sliding_window) if fuse else None

    def forward(self, batch: list[Work]) -> Tensor:
        """Compute a step. Returns a row of float32 logits for each work that yields a token."""
        if self.kernel_steps:
            return self.kernel_steps.forward(batch)
        paged = PagedBatch(batch, self.store, self._options.block_size, self._options.sink_tokens)
        tokens = [t for work in batch for t in work.tokens]
        positions = [at for work in batch for at in range(work.start, work.end)]
        last = [paged.offsets[i + 1] - 1 for i, work in enumerate(batch) if work.yields_token]
        tensor = partial(torch.tensor, dtype=torch.long, device=self.device)
        run = self._fused or self._logits
        return run(tensor(tokens), tensor(positions), tensor(last), paged).float()

    def _logits(
        self, tokens: Tensor, positions: Tensor, last: Tensor, paged: "PagedBatch | KernelBatch"
    ) -> Tensor:
        logits: Tensor = self.module(
            input_ids=tokens[None],
            position_ids=positions[None],
            logits_to_keep=last,
            use_cache=False,
            paged_batch=paged,
            window_limit=self._options.sliding_window,
        ).logits
        return logits[0].float()

    def _new_store(self, slots: int) -> Tensor:
        config = self.module.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        head_size = getattr(config, "head_dim", None)
        head_size = head_size or config.hidden_size // config.num_attention_heads
        shape = (config.num_hidden_layers, 2, slots, heads, head_size)
        return torch.empty(shape, dtype=self.module.dtype, device=self.device)

    def _kernel_steps(self, store: Tensor) -> "KernelSteps":
        from worker.runners.torch.gpu.steps import KernelSteps  # A CPU worker needs no Triton.

        return KernelSteps(self.module, self._logits, store, self._options)

    def _cache_bytes(self) -> int:
        if self.device.type == "cuda":
            return self._kernel_steps(self._new_store(self._options.block_size)).free_bytes()
        return HOST_CACHE_BYTES


def _choose_device(name: str | None) -> torch.device:
    kinds = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    if name and name.partition(":")[0] not in kinds:
        raise ValueError(f"There is no device {name!r} here. Available: {', '.join(kinds)}.")
    return torch.device(name or kinds[0])


def _load(options: WorkerOptions, device: torch.device) -> Any:
    if options.dtype not in (None, *DTYPES):
        raise ValueError(f"Unknown dtype {options.dtype!r}. Choose from: {', '.join(DTYPES)}.")
    config = AutoConfig.from_pretrained(options.model, trust_remote_code=False)
    if config.model_type not in ARCHITECTURES:
        raise ValueError(
            f"{options.model} is a {config.model_type} model. "
            f"The worker runs: {', '.join(ARCHITECTURES)}."
        )
    default = torch.float32 if device.type == "cpu" else "auto"
    module: Any = AutoModelForCausalLM.from_pretrained(
        options.model,
        config=config,
        dtype=DTYPES[options.dtype] if options.dtype else default,
        attn_implementation=ATTENTION,
        trust_remote_code=False,
    )
    return module.to(device).eval()
