"""Llama models with random weights, and the load that `check-gpu` puts on each."""

import math
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from worker.engine.step import Work
from worker.runners.torch.loading import ATTENTION
from worker.settings import WorkerOptions


@dataclass(frozen=True)
class Shape:
    """The sizes of a random Llama model, and of the work that it is checked on."""

    layers: int
    hidden: int
    intermediate: int
    tied: bool
    heads: int = 32
    key_heads: int = 8
    vocabulary: int = 128_256
    prompt_tokens: int = 1024
    answer_tokens: int = 64
    batches: tuple[int, ...] = (1, 8, 32, 128)
    shared_tokens: int = 8192
    """The prefix that requests have in common, where they have one."""
    step_tokens: int = 2048
    device: str = "cuda"
    dtype: torch.dtype = torch.bfloat16

    @property
    def context(self) -> int:
        return self.prompt_tokens + self.answer_tokens

    def build(self) -> Any:
        config = AutoConfig.for_model(
            "llama",
            num_hidden_layers=self.layers,
            hidden_size=self.hidden,
            intermediate_size=self.intermediate,
            tie_word_embeddings=self.tied,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_heads,
            vocab_size=self.vocabulary,
            max_position_embeddings=self.shared_tokens + self.context,
            initializer_range=self.hidden**-0.5,  # So that a wrong key shows at any width.
        )
        torch.manual_seed(0)
        with torch.device(self.device):
            module: Any = AutoModelForCausalLM.from_config(
                config, dtype=self.dtype, attn_implementation=ATTENTION
            )
        return module.eval()

    def options(self, **changes: Any) -> WorkerOptions:
        """For a worker whose cache just holds the largest batch."""
        sizes = {"step_tokens": self.step_tokens, "max_running": max(self.batches)}
        options = WorkerOptions.model_validate({"model": "random", "device": self.device, **sizes})
        tokens = options.max_running * self.pages_each(options.block_size) * options.block_size
        tokens += self.shared_tokens
        return options.model_copy(
            update={"cache_tokens": tokens, "host_cache_tokens": 0, **changes}
        )

    def pages_each(self, block_size: int) -> int:
        return math.ceil(self.context / block_size)

    def prompts(self, count: int) -> list[Work]:
        """Random prompts on scattered pages, with room for their answers."""
        random, length = Random(count), self.prompt_tokens
        total = count * self.pages_each(self.options().block_size)
        pages = random.sample(range(total), total)
        texts = [random.choices(range(self.vocabulary), k=length) for _ in range(count)]
        return [Work(text, 0, pages[i::count]) for i, text in enumerate(texts)]


SHAPES = {
    "1b": Shape(layers=16, hidden=2048, intermediate=8192, tied=True),
    "8b": Shape(layers=32, hidden=4096, intermediate=14336, tied=False),
    "tiny": Shape(
        layers=1,
        hidden=48,
        intermediate=64,
        tied=True,
        heads=2,
        key_heads=1,
        vocabulary=128,
        prompt_tokens=20,
        answer_tokens=3,
        batches=(4,),
        shared_tokens=32,
        step_tokens=32,
        device="cpu",
        dtype=torch.float32,
    ),
}
