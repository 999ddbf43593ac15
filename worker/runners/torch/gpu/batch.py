"""A step as one row of integers, which reaches the device in one copy."""

from array import array
from typing import NamedTuple, Self

import torch
from torch import Tensor

from worker.engine.step import Work
from worker.runners.torch.gpu.kernel import KernelLayout, attend_in_place


class PackedStep(NamedTuple):
    numbers: Tensor
    """Tokens, positions, slots to write, tiles, tokens that want logits, then page tables."""
    sizes: tuple[int, ...]
    """The length of each of those but the last."""


def pack(batch: list[Work], layout: KernelLayout) -> PackedStep:
    sections = [array("q") for _ in range(6)]
    tokens, positions, slots, tiles, last, pages = sections
    size, step = layout.block_size, layout.tile_queries
    for work in batch:
        table, span = work.pages, range(work.start, work.end)
        for at in span[::step]:
            tiles.extend((len(tokens) + at - work.start, min(step, work.end - at), len(pages)))
        tokens.fromlist(list(work.tokens))
        positions.extend(span)
        slots.extend(table[at // size] * size + at % size for at in span)
        pages.fromlist(table[: (work.end - 1) // size + 1])
        if work.yields_token:
            last.append(len(tokens) - 1)
    numbers = torch.frombuffer(bytearray().join(sections), dtype=torch.long)
    return PackedStep(numbers, tuple(map(len, sections[:-1])))


class KernelBatch:
    """The twin of `PagedBatch`. It holds only views of the numbers, so a graph can reuse it."""

    def __init__(self, packed: PackedStep, layout: KernelLayout) -> None:
        self._layout = layout
        sections = packed.numbers.split([*packed.sizes, len(packed.numbers) - sum(packed.sizes)])
        self.tokens, self.positions, self._written, tiles, self.last, self._pages = sections
        self._tiles = tiles.view(-1, 3)

    @classmethod
    def upload(cls, batch: list[Work], layout: KernelLayout) -> Self:
        numbers, sizes = pack(batch, layout)
        return cls(PackedStep(numbers.to(layout.store.device), sizes), layout)

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """Takes and returns tensors of [tokens, heads, head size]."""
        keys, values = self._layout.store[layer]
        keys.index_copy_(0, self._written, key)
        values.index_copy_(0, self._written, value)
        return attend_in_place(
            self._layout, layer, query, self.positions, self._tiles, self._pages, scale, window
        )
