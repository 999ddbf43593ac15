"""Attention as plain matrix products over gathered keys, planned once a step for every layer.

On CPUs torch's fused attention computes in float32, while its matrix products use the bfloat16
units and are three times as fast. Heads that share a key head pose as more queries of that head,
so that the keys are read once.
"""

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from worker.engine.step import Work

QUERY_TILE = 192
"""Queries at once: their scores stay in the processor's cache, and later keys are skipped."""
KEY_MULTIPLE = 64
"""Key counts are rounded up to this, as each new shape of product is compiled."""


@dataclass(frozen=True, slots=True)
class PagedLayout:
    """Token `t` lives in slot `pages[t // block_size] * block_size + t % block_size`."""

    store: Tensor
    """[layers, 2, slots, key heads, head size]"""
    block_size: int
    window: int | None
    sinks: int

    def visible(self, work: Work, skip: int = 0) -> list[range]:
        """The positions, from `skip` on, that any of a work's queries sees."""
        first = work.start - self.window + 1 if self.window else 0
        if first <= self.sinks:
            return [range(skip, work.end)]
        return [range(self.sinks), range(first, work.end)]

    def positions(self, spans: list[range], width: int) -> Tensor:
        """Padded with positions past the end, which every mask hides."""
        padding = width - sum(map(len, spans))
        spans = [*spans[:-1], range(spans[-1].start, spans[-1].stop + padding)]
        return torch.cat([torch.arange(span.start, span.stop) for span in spans])

    def index(self, works: list[Work], positions: Tensor) -> Tensor:
        """Rows of a layer's keys, flattened from [key heads, works, positions]."""
        size, heads = self.block_size, self.store.shape[3]
        # Padding repeats the last real key: an unwritten slot may hold a NaN, which no mask hides.
        positions = positions.minimum(torch.tensor([[work.end - 1] for work in works]))
        tables = [work.pages for work in works]
        widest = max(map(len, tables))
        pages = torch.tensor([table + [0] * (widest - len(table)) for table in tables])
        slots = pages.gather(1, positions // size) * size + positions % size
        rows = slots * heads + torch.arange(heads)[:, None, None]
        return rows.flatten().to(self.store.device)

    def mask(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Added to the scores of positions that broadcast against each other."""
        hidden = keys > queries
        if self.window:
            hidden |= (keys <= queries - self.window) & (keys >= self.sinks)
        return torch.zeros(hidden.shape).masked_fill_(hidden, -torch.inf).to(self.store)


class ChunkRead:
    """Several queries of one sequence."""

    def __init__(self, work: Work, offset: int, layout: PagedLayout) -> None:
        count = work.end - work.start
        self.rows = slice(offset, offset + count)
        spans = layout.visible(work)
        before = sum(map(len, spans)) - count
        keys = layout.positions(spans, _rounded(before + count))
        self._index = layout.index([work], keys[None])
        self._tiles = []
        for start in range(0, count, QUERY_TILE):
            end = min(start + QUERY_TILE, count)
            plain, width = 0 if layout.window else before + start, _rounded(before + end)
            queries = torch.arange(work.start + start, work.start + end)[:, None, None]
            self._tiles.append((start, end, plain, width, layout.mask(queries, keys[plain:width])))

    def attend(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """`query` is [tokens, key heads, heads of each, head size], and so is the result."""
        _, heads, group, size = query.shape
        key = keys.index_select(0, self._index).view(heads, -1, size)
        value = values.index_select(0, self._index).view(heads, -1, size)
        output = torch.empty_like(query)
        for start, end, plain, width, mask in self._tiles:
            tile = query[start:end].transpose(0, 1).reshape(heads, -1, size)
            scores = torch.bmm(tile, key[:, :width].mT)
            scores.view(heads, -1, group, width)[..., plain:].add_(mask)
            mixed = torch.bmm(torch.softmax(scores, -1, out=scores), value[:, :width])
            output[start:end] = mixed.view(heads, -1, group, size).transpose(0, 1)
        return output


class Decoding(NamedTuple):
    """A sequence with one query. The fields are in the order that brings families together."""

    family: int
    """Sequences of one family have the same first `shared` tokens."""
    shared: int
    offset: int
    work: Work


class DecodeRead:
    """One query each of several sequences. A family's shared tokens are read once for all."""

    def __init__(self, members: list[Decoding], layout: PagedLayout) -> None:
        offsets, works = [m.offset for m in members], [m.work for m in members]
        self.rows: slice | Tensor = slice(offsets[0], offsets[-1] + 1)
        if offsets != list(range(offsets[0], offsets[0] + len(offsets))):
            self.rows = torch.tensor(offsets, device=layout.store.device)
        spans = [layout.visible(member.work, member.shared) for member in members]
        width = _rounded(max(sum(map(len, own)) for own in spans))
        keys = torch.stack([layout.positions(own, width) for own in spans])
        self._index = layout.index(works, keys)
        self._mask = layout.mask(torch.tensor([[work.start] for work in works]), keys)[:, None]
        self._families: list[tuple[slice, Tensor | None]] = []
        for _, places in groupby(range(len(members)), lambda place: members[place].family):
            first, *others = places
            shared = torch.arange(members[first].shared)[None]
            index = layout.index([works[first]], shared) if shared.numel() else None
            self._families.append((slice(first, first + 1 + len(others)), index))

    def attend(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        count, heads, group, size = query.shape
        query = query.transpose(0, 1).contiguous()
        key = keys.index_select(0, self._index).view(heads * count, -1, size)
        value = values.index_select(0, self._index).view(heads * count, -1, size)
        weights = torch.bmm(query.view(-1, group, size), key.mT).view(heads, count, group, -1)
        weights += self._mask
        from_shared = []
        for family, index in self._families:
            own = weights[:, family]
            if index is None:
                own.copy_(own.softmax(-1))
                continue
            shared_key = keys.index_select(0, index).view(heads, -1, size)
            shared_value = values.index_select(0, index).view(heads, -1, size)
            scores = torch.bmm(query[:, family].flatten(1, 2), shared_key.mT)
            joint = torch.cat([scores, own.flatten(1, 2)], -1).softmax(-1)
            own.copy_(joint[..., scores.shape[-1] :].view(own.shape))
            from_shared.append((family, torch.bmm(joint[..., : scores.shape[-1]], shared_value)))
        output = torch.bmm(weights.flatten(0, 1), value).view(query.shape)
        for family, part in from_shared:
            output[:, family] += part.view(heads, -1, group, size)
        return output.transpose(0, 1)


def _rounded(keys: int) -> int:
    return -(-keys // KEY_MULTIPLE) * KEY_MULTIPLE
