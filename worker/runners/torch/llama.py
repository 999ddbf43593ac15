"""What the fused decoders, for the CPU and the GPU, both know of Llama-shaped models."""

from typing import Any

import torch
from torch import Tensor

from worker.runners.torch.attention import narrowest

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def is_llama_shaped(config: Any) -> bool:
    plain = config.model_type in FAMILIES and not hasattr(config, "quantization_config")
    return plain and config.hidden_act == "silu"


def layer_window(attention: Any, window_limit: int | None) -> int | None:
    config = attention.config
    sliding = config.sliding_window if config.model_type == "mistral" else None
    return narrowest(getattr(attention, "sliding_window", sliding), window_limit)


def side_by_side(*layers: Any) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of one linear layer that does the work of these."""
    biased = layers[0].bias is not None
    bias = torch.cat([layer.bias.detach() for layer in layers]) if biased else None
    return torch.cat([layer.weight.detach() for layer in layers]), bias
