"""Attention over paged keys and values, for a flat batch with no padding.

Token `t` of a sequence lives in slot `pages[t // block_size] * block_size + t % block_size`.
Each layer writes the step's keys and values to their slots, gathers what every query may
see, and calls torch's attention.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from worker.runner import Work

GROUP_SLOTS = 2**15  # Bounds the copy that gathering makes for a group of sequences.


@dataclass(slots=True)
class Group:
    """Sequences with equally many queries, attended to in one call."""

    rows: Tensor
    """[sequences, queries]: places in the flat batch."""
    slots: Tensor
    """[sequences * keys]"""
    mask: Tensor
    """[sequences, 1, queries, keys]: added to the scores."""


class PagedBatch:
    """Where one step's tokens read and write. Built once, used by every layer."""

    def __init__(self, batch: list[Work], store: Tensor, block_size: int) -> None:
        """`store` is [layers, 2, slots, key heads, head size]."""
        self._batch = batch
        self._store = store
        self._block_size = block_size
        self.offsets = [0, *accumulate(work.end - work.start for work in batch)]
        self._written = self._tensor(
            [
                work.generation.pages[at // block_size] * block_size + at % block_size
                for work in batch
                for at in range(work.start, work.end)
            ]
        )
        self._groups: dict[int | None, list[Group]] = {}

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
        keys, values = self._store[layer]
        keys.index_copy_(0, self._written, key)
        values.index_copy_(0, self._written, value)
        if window not in self._groups:
            self._groups[window] = [self._group(members, window) for members in self._partition()]
        output = query.new_empty(query.shape)
        for group in self._groups[window]:
            output[group.rows] = _attend(query[group.rows], keys, values, group, scale)
        return output

    def _partition(self) -> Iterator[list[int]]:
        """A prompt chunk goes alone. Single tokens go together where lengths are alike."""
        batch = self._batch
        together: list[int] = []
        for member in sorted(range(len(batch)), key=lambda member: -batch[member].end):
            work = batch[member]
            if work.end - work.start > 1:
                yield [member]
                continue
            longest = batch[together[0]].end if together else 0
            if longest > max(2 * work.end, 128) or longest * (len(together) + 1) > GROUP_SLOTS:
                yield together
                together = []
            together.append(member)
        if together:
            yield together

    def _group(self, members: list[int], window: int | None) -> Group:
        works = [self._batch[member] for member in members]
        steps = torch.arange(works[0].end - works[0].start, device=self._store.device)
        rows = self._tensor([self.offsets[member] for member in members])[:, None] + steps
        query_at = self._tensor([work.start for work in works])[:, None] + steps
        firsts = [max(work.start - window + 1, 0) if window else 0 for work in works]
        width = max(work.end - first for work, first in zip(works, firsts, strict=True))
        key_at = self._tensor(firsts)[:, None] + torch.arange(width, device=self._store.device)

        hidden = key_at[:, None, :] > query_at[:, :, None]
        if window:
            hidden |= key_at[:, None, :] <= query_at[:, :, None] - window
        mask = self._store.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        # Padding repeats the last real key: an unwritten slot may hold a NaN, which no mask hides.
        slots = self._slots(works, torch.minimum(key_at, query_at[:, -1:]))
        return Group(rows, slots.flatten(), mask[:, None])

    def _slots(self, works: list[Work], positions: Tensor) -> Tensor:
        tables = [work.generation.pages for work in works]
        widest = max(map(len, tables))
        pages = self._tensor([table + [0] * (widest - len(table)) for table in tables])
        size = self._block_size
        return pages.gather(1, positions // size) * size + positions % size

    def _tensor(self, numbers: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(numbers, device=self._store.device)


def _attend(query: Tensor, keys: Tensor, values: Tensor, group: Group, scale: float) -> Tensor:
    sequences, queries, _, head_size = query.shape
    shape = (sequences, -1, *keys.shape[1:])
    key = keys.index_select(0, group.slots).view(shape).transpose(1, 2)
    value = values.index_select(0, group.slots).view(shape).transpose(1, 2)
    if queries == 1:
        # Heads that share a key head pose as its queries, so that the keys are read once.
        folded = query.reshape(sequences, key.shape[1], -1, head_size)
        output = scaled_dot_product_attention(folded, key, value, group.mask, scale=scale)
        return output.reshape(query.shape)
    return scaled_dot_product_attention(
        query.transpose(1, 2), key, value, group.mask, scale=scale, enable_gqa=True
    ).transpose(1, 2)


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    paged_batch: PagedBatch,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """What transformers calls in each layer, with tensors of [1, heads, tokens, head size]."""
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    output = paged_batch.attend(module.layer_idx, query, key, value, scaling, sliding_window)
    return output[None], None
