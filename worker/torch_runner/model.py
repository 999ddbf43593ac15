"""A Hugging Face model whose attention reads and writes our pages."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from worker.runner import Work
from worker.settings import WorkerOptions
from worker.torch_runner.attention import PagedBatch, paged_attention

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
CUDA_CACHE_SHARE = 0.8  # Of the memory that the weights leave. Activations need the rest.


class PagedModel:
    def __init__(self, options: WorkerOptions) -> None:
        self.device = _choose_device(options.device)
        self.module = _load(options, self.device)
        self._block_size = options.block_size
        config = self.module.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        head_size = getattr(config, "head_dim", None)
        head_size = head_size or config.hidden_size // config.num_attention_heads
        layers, dtype = config.num_hidden_layers, self.module.dtype
        token_bytes = math.prod((layers, 2, heads, head_size, dtype.itemsize))
        tokens = options.cache_tokens or self._cache_bytes() // token_bytes
        self.cache_tokens: int = tokens - tokens % options.block_size
        if not self.cache_tokens:
            raise ValueError(f"The cache must hold a page of {options.block_size} tokens.")
        # Left unwritten, so that the host commits memory only as pages are used.
        shape = (layers, 2, self.cache_tokens, heads, head_size)
        self.store = torch.empty(shape, dtype=dtype, device=self.device)

    def forward(self, batch: list[Work]) -> Tensor:
        """Compute a step. Returns a row of float32 logits for each work that yields a token."""
        paged = PagedBatch(batch, self.store, self._block_size)
        tokens = [t for work in batch for t in work.generation.tokens[work.start : work.end]]
        positions = [at for work in batch for at in range(work.start, work.end)]
        last = [paged.offsets[i + 1] - 1 for i, work in enumerate(batch) if work.yields_token]
        logits: Tensor = self.module(
            input_ids=torch.tensor([tokens], device=self.device),
            position_ids=torch.tensor([positions], device=self.device),
            logits_to_keep=torch.tensor(last, dtype=torch.long, device=self.device),
            use_cache=False,
            paged_batch=paged,
        ).logits
        return logits[0].float()

    def _cache_bytes(self) -> int:
        if self.device.type == "cuda":
            return int(torch.cuda.mem_get_info(self.device)[0] * CUDA_CACHE_SHARE)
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
    AttentionInterface.register(ATTENTION, paged_attention)
    default = torch.float32 if device.type == "cpu" else "auto"
    module: Any = AutoModelForCausalLM.from_pretrained(
        options.model,
        config=config,
        dtype=DTYPES[options.dtype] if options.dtype else default,
        attn_implementation=ATTENTION,
        trust_remote_code=False,
    )
    return module.to(device).eval()
