"""Llama-shaped models, in a third of the operations and with weights packed for oneDNN."""

from typing import Any

import torch
from torch import Tensor

from worker.runners.torch.attention import PagedBatch
from worker.runners.torch.llama import is_llama_shaped, layer_window, side_by_side

USUAL_ROWS = 16
_onednn: Any = torch.ops.mkldnn
_PRIVATE = ("_reorder_linear_weight", "_linear_pointwise", "_is_mkldnn_bf16_supported")
"""Without any of these, the model runs as transformers has it."""


def can_fuse(module: Any) -> bool:
    if not all(hasattr(_onednn, name) for name in _PRIVATE):
        return False
    if module.dtype == torch.bfloat16 and not _onednn._is_mkldnn_bf16_supported():
        return False
    return module.dtype != torch.float16 and is_llama_shaped(module.config)


class PackedLinear:
    """Linear layers side by side, as one product. It takes their weights from them."""

    def __init__(self, *layers: Any) -> None:
        weight, self._bias = side_by_side(*layers)
        self._weight = _onednn._reorder_linear_weight(weight, USUAL_ROWS)
        for layer in layers:
            layer.weight = None

    def __call__(self, x: Tensor, then: str = "none") -> Tensor:
        result: Tensor = _onednn._linear_pointwise.default(
            x, self._weight, self._bias, then, [], ""
        )
        return result

    def combined(self, x: Tensor, how: str, other: Tensor) -> Tensor:
        result: Tensor = _onednn._linear_pointwise.binary(x, other, self._weight, self._bias, how)
        return result


class Norm:
    """RMS norm, without the float32 copies of its input that torch's own makes."""

    def __init__(self, module: Any) -> None:
        self._weight = module.weight.detach()
        self._epsilon = torch.tensor(module.variance_epsilon)

    def __call__(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float()
        scale = self._epsilon.addcmul(length, length, value=1 / x.shape[-1]).rsqrt_()
        return (x * scale.to(x.dtype)).mul_(self._weight)


class Layer:
    def __init__(self, module: Any, config: Any, window_limit: int | None) -> None:
        attention, mlp = module.self_attn, module.mlp
        self._number, self._scale, self._size = (
            attention.layer_idx,
            attention.scaling,
            attention.head_dim,
        )
        self._heads = config.num_attention_heads, config.num_key_value_heads
        self._window = layer_window(attention, window_limit)
        self._before_attention = Norm(module.input_layernorm)
        self._before_mlp = Norm(module.post_attention_layernorm)
        normed = hasattr(attention, "q_norm")
        self._head_norms = (Norm(attention.q_norm), Norm(attention.k_norm)) if normed else None
        self._qkv = PackedLinear(attention.q_proj, attention.k_proj, attention.v_proj)
        self._out = PackedLinear(attention.o_proj)
        self._gate, self._up, self._down = map(
            PackedLinear, (mlp.gate_proj, mlp.up_proj, mlp.down_proj)
        )

    def attend(self, x: Tensor, cos: Tensor, sin: Tensor, paged: PagedBatch) -> Tensor:
        states = self._qkv(self._before_attention(x)).view(len(x), -1, self._size)
        turning, value = states.split_with_sizes([sum(self._heads), self._heads[1]], 1)
        if self._head_norms:
            parts = zip(self._head_norms, turning.split_with_sizes(self._heads, 1), strict=True)
            turning = torch.cat([norm(part) for norm, part in parts], 1)
        turned = (turning * cos).addcmul_(turning.roll(self._size // 2, -1), sin)
        query, key = turned.split_with_sizes(self._heads, 1)
        return paged.attend(self._number, query, key, value, self._scale, self._window).flatten(1)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = self._out.combined(attended, "add", x)
        normed = self._before_mlp(x)
        gated = self._up.combined(normed, "mul", self._gate(normed, "swish"))
        return self._down.combined(gated, "add", x)


class FusedDecoder:
    """Takes over a transformers model's weights, after which that model can no longer run."""

    def __init__(self, module: Any, window_limit: int | None) -> None:
        self._embedding: Tensor = module.model.embed_tokens.weight.detach()
        self._rotary = module.model.rotary_emb
        self._layers = [Layer(layer, module.config, window_limit) for layer in module.model.layers]
        self._norm = Norm(module.model.norm)
        self._head = PackedLinear(module.lm_head)

    def __call__(
        self, tokens: Tensor, positions: Tensor, last: Tensor, paged: PagedBatch
    ) -> Tensor:
        """Logits for the rows in `last`."""
        x = self._embedding[tokens]
        cos, sin = (angles[0, :, None] for angles in self._rotary(x, positions[None]))
        sin[..., : sin.shape[-1] // 2].neg_()  # So that a roll does for rotating the halves.
        *layers, top = self._layers
        for layer in layers:
            x = layer.finish(x, layer.attend(x, cos, sin, paged))
        attended = top.attend(x, cos, sin, paged)
        if not len(last):
            return x.new_empty(0, len(self._embedding))
        # Nothing reads the top layer's output for the other rows.
        return self._head(self._norm(top.finish(x[last], attended[last])))
