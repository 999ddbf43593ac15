"""Attention over paged keys and values, for a flat batch with no padding.

Each layer writes the step's keys and values to their slots, and then makes a few reads: one for
each prompt chunk, and one for each group of decoding sequences.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, takewhile
from operator import eq
from typing import Any

import torch
from torch import Tensor

from worker.engine.step import Work
from worker.runners.torch.reads import ChunkRead, DecodeRead, Decoding, PagedLayout

GROUP_SLOTS = 2**15  # Bounds the copy that gathering makes for a group of sequences.
ALONE = -1
WORTH_SHARING = 256  # A shorter common prefix is read faster than it is set apart.


class PagedBatch:
    """Where one step's tokens read and write. Built once, used by every layer."""

    def __init__(self, batch: list[Work], store: Tensor, block_size: int, sinks: int = 0) -> None:
        """`store` is [layers, 2, slots, key heads, head size]."""
        self._batch, self._store, self._block_size, self._sinks = batch, store, block_size, sinks
        self.offsets = [0, *accumulate(work.end - work.start for work in batch)]
        written = [
            work.pages[at // block_size] * block_size + at % block_size
            for work in batch
            for at in range(work.start, work.end)
        ]
        self._written = torch.tensor(written, device=store.device)
        self._reads: dict[int | None, list[ChunkRead | DecodeRead]] = {}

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
        keys, values = self._store[layer].unbind()
        keys.index_copy_(0, self._written, key)
        values.index_copy_(0, self._written, value)
        if window not in self._reads:
            layout = PagedLayout(self._store, self._block_size, window, self._sinks)
            self._reads[window] = list(self._plan(layout))
        reads, (tokens, heads, size) = self._reads[window], key.shape
        grouped = (query * scale).reshape(tokens, heads, -1, size)
        keys, values = keys.view(-1, size), values.view(-1, size)
        if len(reads) == 1 and isinstance(reads[0].rows, slice):
            return reads[0].attend(grouped, keys, values).reshape(query.shape)
        output = grouped.new_empty(grouped.shape)
        for read in reads:
            output[read.rows] = read.attend(grouped[read.rows], keys, values)
        return output.reshape(query.shape)

    def _plan(self, layout: PagedLayout) -> Iterator[ChunkRead | DecodeRead]:
        singles = []
        for member, work in enumerate(self._batch):
            if work.end - work.start > 1:
                yield ChunkRead(work, self.offsets[member], layout)
            else:
                singles.append(member)
        for members in _alike(list(self._decoding(singles, share=not layout.window))):
            yield DecodeRead(members, layout)

    def _decoding(self, singles: list[int], share: bool) -> Iterator[Decoding]:
        """Sequences are of one family if they have the same page some way in."""
        size, families = self._block_size, defaultdict(list)
        depth = -(-WORTH_SHARING // size)
        for member in singles:
            work = self._batch[member]
            deep = share and work.start >= depth * size
            families[work.pages[depth - 1] if deep else ALONE].append(member)
        for family, members in families.items():
            works = [self._batch[member] for member in members]
            shared = size * _common_pages(works, size) if family != ALONE and works[1:] else 0
            for member, work in zip(members, works, strict=True):
                yield Decoding(family if shared else ALONE, shared, self.offsets[member], work)


def _common_pages(works: list[Work], size: int) -> int:
    tables = [work.pages[: work.start // size] for work in works]
    # What the least and the greatest table share, all share.
    pairs = zip(min(tables), max(tables), strict=False)
    return sum(1 for _ in takewhile(lambda pair: eq(*pair), pairs))


def _alike(members: list[Decoding]) -> Iterator[list[Decoding]]:
    """Groups whose unshared parts are of about one length, so that little is padding."""
    together: list[Decoding] = []
    longest = 0
    for member in sorted(members, key=lambda member: member.shared - member.work.end):
        own = member.work.end - member.shared
        if together and (longest > max(2 * own, 128) or longest * len(together) >= GROUP_SLOTS):
            yield sorted(together)
            together = []
        longest = longest if together else own
        together.append(member)
    if together:
        yield sorted(together)


def narrowest(*windows: int | None) -> int | None:
    return min(filter(None, windows), default=None)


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
    window_limit: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """What transformers calls in each layer, with tensors of [1, heads, tokens, head size]."""
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    window = narrowest(sliding_window, window_limit)
    output = paged_batch.attend(module.layer_idx, query, key, value, scaling, window)
    return output[None], None
