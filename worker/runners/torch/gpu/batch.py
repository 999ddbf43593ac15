"""A step as one row of integers, which reaches the device in one copy."""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from worker.engine.step import Work
from worker.runners.torch.device import Integers
from worker.runners.torch.gpu.kernel import attend_items, merge_parts
from worker.runners.torch.gpu.layout import KernelLayout
from worker.runners.torch.gpu.plan import (
    ITEM_FIELDS,
    WORTH_SHARING,
    expand,
    find_families,
    most_cuts,
    plan_attention,
)
from worker.runners.torch.gpu.tables import DeviceTables

LOG2_E = 1.4426950408889634


class Sections(NamedTuple):
    """The parts of the row. Each list of the last three starts with its length."""

    tokens: Any
    positions: Any
    slots: Any
    """Where each token's keys and values go. Padding writes to the store's last slot."""
    last: Any
    """The tokens that want logits."""
    part_ends: Any
    """Token `t` has the parts from entry `t` to entry `t + 1`."""
    merged: Any
    """The tokens that have parts."""
    single: Any
    tiled: Any


class KernelBatch:
    """The twin of `PagedBatch`, with room for a fixed number of tokens and of logits.

    The device sees only its numbers, at fixed addresses. So one CUDA graph serves every step
    that fits, whatever its mix of chunks and decodes.
    """

    def __init__(
        self, layout: KernelLayout, tables: DeviceTables, tokens: int, logits: int
    ) -> None:
        self.layout, self._tables = layout, tables
        (single, tiled), heads = layout.tilings, layout.key_heads
        works = min(tokens, len(tables.host))
        singles = works + most_cuts(single, heads)
        tiles = works + tokens // tiled.queries + most_cuts(tiled, heads)
        lists = (tokens, tokens, ITEM_FIELDS * singles, ITEM_FIELDS * tiles)
        sizes = [tokens, tokens, tokens, logits, *(1 + size for size in lists)]
        self._bounds = list(pairwise(accumulate(sizes, initial=0)))
        self._most_parts = (
            singles + works + 2 * most_cuts(tiled, heads) * min(tiled.queries, tokens)
        )
        self._numbers = layout.store.new_zeros(sum(sizes), dtype=torch.long)
        self.on_device = self._sections(self._numbers)
        self.on_device.slots.fill_(layout.store.shape[2] - 1)

    def load(self, batch: list[Work], share: bool = True) -> None:
        """Unless `share`, each decode reads all its own keys, as it must under a window."""
        staged = torch.zeros(len(self._numbers), dtype=torch.long, pin_memory=self._numbers.is_cuda)
        self._fill(self._sections(staged.numpy()), batch, share)
        self._numbers.copy_(staged, non_blocking=True)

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
        keys, values = self.layout.store[layer]
        keys.index_copy_(0, self.on_device.slots, key)
        values.index_copy_(0, self.on_device.slots, value)
        return self.read(layer, query.contiguous(), scale, window)

    def read(self, layer: int, query: Tensor, scale: float, window: int | None) -> Tensor:
        """`attend`, once the step's keys and values are stored."""
        layout, step, tables = self.layout, self.on_device, self._tables.device
        (keys, values), (tokens, heads, size) = layout.store[layer], query.shape
        output = torch.empty_like(query)
        parts = query.new_empty((self._most_parts, heads, size), dtype=torch.float32)
        weights = parts.new_empty((self._most_parts, heads))
        # A lone token is in no tile.
        for tiling, items in zip(layout.tilings[:tokens], (step.single, step.tiled), strict=False):
            attend_items[(tiling.programs,)](
                *(query, keys, values, output, parts, weights, tables),
                *(items, step.positions, step.part_ends),
                *(tables.shape[1], scale * LOG2_E, window or 0, layout.sinks),
                **layout.constants(tiling),
                WINDOWED=bool(window),
                num_warps=tiling.warps,
                num_stages=tiling.stages,
            )
        merge_parts[(min(tokens * heads, 4 * layout.tilings[0].programs),)](
            output, parts, weights, step.merged, step.part_ends, heads, size, layout.width
        )
        return output

    def _sections(self, numbers: Tensor | Integers) -> Sections:
        return Sections(*(numbers[start:end] for start, end in self._bounds))

    def _fill(self, step: Sections, batch: list[Work], share: bool) -> None:
        size, tables = self.layout.block_size, self._tables.host
        rows = self._tables.update(batch)
        starts = np.array([work.start for work in batch])
        counts = np.array([len(work.tokens) for work in batch])
        decodes, chunks = np.flatnonzero(counts == 1), np.flatnonzero(counts > 1)
        pages = starts[decodes] // size * share
        family, shared = find_families(tables, rows[decodes], pages, -(-WORTH_SHARING // size))
        by_family = family.argsort(kind="stable")
        order = np.concatenate([decodes[by_family], chunks])

        work, place = expand(counts[order])
        rows, positions = rows[order][work], starts[order][work] + place
        firsts = [batch[each].tokens[0] for each in decodes[by_family].tolist()]
        tokens = np.concatenate([firsts, *(batch[each].tokens for each in chunks)])
        count = len(tokens)
        step.tokens[:count], step.positions[:count] = tokens, positions
        step.slots[:count] = tables[rows, positions // size] * np.int64(size) + positions % size
        step.slots[count:] = self.layout.store.shape[2] - 1
        last = (counts[order].cumsum() - 1)[order.argsort()][[w.yields_token for w in batch]]
        step.last[: len(last)] = last

        groups = np.concatenate([np.bincount(family), counts[chunks]])
        plan = plan_attention(self.layout, groups, rows, positions, shared[by_family] * size)
        step.part_ends[1 : count + 1] = plan.parts.cumsum()
        assert step.part_ends[count] <= self._most_parts
        for section, entries in (
            (step.merged, np.flatnonzero(plan.parts)),
            (step.single, plan.single),
            (step.tiled, plan.tiled),
        ):
            section[0], section[1 : 1 + entries.size] = len(entries), entries.ravel()
