"""Llama-shaped models in eleven kernels a layer, where transformers launches about forty."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from worker.runners.torch.gpu.batch import KernelBatch
from worker.runners.torch.gpu.pointwise import gated, normed, rotated_query
from worker.runners.torch.llama import layer_window, side_by_side


class MergedLinear:
    """Linear layers side by side, as one product. They keep views of its weight."""

    def __init__(self, *layers: Any) -> None:
        self._weight, self._bias = side_by_side(*layers)
        views = self._weight.split([len(layer.weight) for layer in layers])
        for layer, view in zip(layers, views, strict=True):
            layer.weight.data = view

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self._weight, self._bias)


def _add_product(x: Tensor, layer: Any, given: Tensor) -> None:
    x.addmm_(given, layer.weight.T)
    if layer.bias is not None:
        x += layer.bias


class KernelLayer:
    """One decoder layer. It updates the residual stream in place."""

    def __init__(self, module: Any, window_limit: int | None) -> None:
        self._module, attention, mlp = module, module.self_attn, module.mlp
        self._window = layer_window(attention, window_limit)
        self._qkv = MergedLinear(attention.q_proj, attention.k_proj, attention.v_proj)
        self._gate_up = MergedLinear(mlp.gate_proj, mlp.up_proj)

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, batch: KernelBatch) -> None:
        module, attention = self._module, self._module.self_attn
        states = self._qkv(normed(x, module.input_layernorm))
        store, slots = batch.layout.store[attention.layer_idx], batch.on_device.slots
        query = rotated_query(states, attention, cos, sin, store, slots)
        attended = batch.read(attention.layer_idx, query, attention.scaling, self._window)
        _add_product(x, attention.o_proj, attended.flatten(1))
        hidden = gated(self._gate_up(normed(x, module.post_attention_layernorm)))
        _add_product(x, module.mlp.down_proj, hidden)


class KernelDecoder:
    """A transformers model's forward pass, on the same weights."""

    def __init__(self, module: Any, window_limit: int | None) -> None:
        self._model, self._head = module.model, module.lm_head
        self._layers = [KernelLayer(layer, window_limit) for layer in module.model.layers]

    @torch.no_grad()
    def __call__(
        self, tokens: Tensor, positions: Tensor, last: Tensor, batch: KernelBatch
    ) -> Tensor:
        """Logits for the rows in `last`."""
        x = self._model.embed_tokens(tokens)
        cos, sin = (angles[0].contiguous() for angles in self._model.rotary_emb(x, positions[None]))
        for layer in self._layers:
            layer(x, cos, sin, batch)
        return linear(normed(x[last], self._model.norm), self._head.weight)
