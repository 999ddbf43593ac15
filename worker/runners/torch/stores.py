"""The pages of each tier, and the copies between them.

Pages travel as arrays of [pages, layers and their two halves, 4-byte words]. They are NumPy's,
since a second thread that called torch would start OpenMP threads and slow the model's.
"""

import tempfile
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from router.protocol.events import Tier
from worker.kv.copies import Copy, Piece
from worker.settings import WorkerOptions

BATCH_BYTES = 64 << 20
"""Bounds the memory that pages take on their way. A `Piece` is never larger."""
Pages = NDArray[np.int32]


class PageStore(Protocol):
    """One tier's pages. Both calls block."""

    def read(self, numbers: list[int]) -> Pages: ...

    def write(self, numbers: list[int], pages: Pages) -> None: ...


class MemoryPages:
    def __init__(self, pages: Pages) -> None:
        self._pages = pages

    def read(self, numbers: list[int]) -> Pages:
        return self._pages[numbers]

    def write(self, numbers: list[int], pages: Pages) -> None:
        self._pages[numbers] = pages


class DiskPages:
    """A file with no name that only its owner can open, so nothing outlives the process."""

    def __init__(self, folder: Path | None, page_shape: tuple[int, ...]) -> None:
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._shape = page_shape

    def read(self, numbers: list[int]) -> Pages:
        pages = np.empty((len(numbers), *self._shape), np.int32)
        for number, page in zip(numbers, pages, strict=True):
            self.file.seek(number * page.nbytes)
            if self.file.readinto(page) < page.nbytes:
                raise OSError("the disk tier's file has lost a page")
        return pages

    def write(self, numbers: list[int], pages: Pages) -> None:
        for number, page in zip(numbers, np.ascontiguousarray(pages), strict=True):
            self.file.seek(number * page.nbytes)
            self.file.write(page)
        self.file.flush()  # So that a full disk fails this copy, and not a later one.


def as_pages(store: Tensor, block_size: int) -> Tensor:
    """A view of a model's store, which is [layers, 2, slots, key heads, head size]."""
    paged: Tensor = store.flatten(0, 1).unflatten(1, (-1, block_size)).flatten(2)
    return paged.view(torch.int32).movedim(1, 0)


class Stores:
    """Every tier's pages, where the device is the CPU."""

    def __init__(self, device: Tensor, host_pages: int, options: WorkerOptions) -> None:
        """`device` comes from `as_pages`."""
        shape = tuple(device.shape[1:])
        self._host = np.empty((host_pages, *shape), np.int32)
        self._batch = max(BATCH_BYTES // device[0].nbytes, 1)
        self._stores = {Tier.DEVICE: self._device_store(device), Tier.HOST: MemoryPages(self._host)}
        if options.disk_cache_tokens:
            self._stores[Tier.DISK] = DiskPages(options.disk_cache_folder, shape)

    def begin_step(self, has_copies: bool) -> None:
        """Called before each step is queued, once the last one's `copy` has returned."""

    def only_queues(self, copies: list[Copy]) -> bool:
        """Whether `copy` would return at once."""
        return False

    def copy(self, copies: list[Copy]) -> None:
        for source, source_pages, target, target_pages in copies:
            for start in range(0, len(source_pages), self._batch):
                part = slice(start, start + self._batch)
                self._copy_batch(Copy(source, source_pages[part], target, target_pages[part]))

    def close(self) -> None:
        if isinstance(disk := self._stores.get(Tier.DISK), DiskPages):
            disk.file.close()

    def _device_store(self, pages: Tensor) -> PageStore:
        return MemoryPages(pages.numpy())

    def _copy_batch(self, copy: Copy) -> None:
        source, source_pages, target, target_pages = copy
        if isinstance(source, Piece):
            pages = np.frombuffer(source.data, np.int32).reshape(-1, *self._host.shape[1:])
        else:
            pages = self._stores[source].read(source_pages)
        if isinstance(target, Piece):
            target.data = np.ascontiguousarray(pages).data.cast("B")
        else:
            self._stores[target].write(target_pages, pages)
