"""The pages of each tier, and the copies between them.

Pages travel as tensors of [pages, layers, 2, tokens, key heads, head size].
"""

import tempfile
from pathlib import Path

import torch
from torch import Tensor

from router.protocol.events import Tier
from worker.kv.tiers import Copy
from worker.settings import WorkerOptions

BATCH_BYTES = 32 << 20  # Bounds the memory that pages take on their way.


class MemoryPages:
    def __init__(self, pages: Tensor) -> None:
        self._pages = pages

    def read(self, numbers: list[int]) -> Tensor:
        return self._pages[numbers]

    def write(self, numbers: list[int], pages: Tensor) -> None:
        self._pages[numbers] = pages.to(self._pages.device)


class DiskPages:
    """A file with no name that only its owner can open, so nothing outlives the process."""

    def __init__(self, folder: Path | None, page: Tensor) -> None:
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._page = page

    def read(self, numbers: list[int]) -> Tensor:
        pages = self._page.new_empty((len(numbers), *self._page.shape), device="cpu")
        for number, row in zip(numbers, _rows(pages), strict=True):
            self.file.seek(number * self._page.nbytes)
            if self.file.readinto(row) < self._page.nbytes:
                raise OSError("the disk tier's file has lost a page")
        return pages

    def write(self, numbers: list[int], pages: Tensor) -> None:
        for number, row in zip(numbers, _rows(pages.cpu().contiguous()), strict=True):
            self.file.seek(number * self._page.nbytes)
            self.file.write(row)


def _rows(pages: Tensor) -> list[memoryview]:
    return [row.data for row in pages.flatten(1).view(torch.uint8).numpy()]


class Stores:
    def __init__(self, store: Tensor, options: WorkerOptions) -> None:
        """`store` is the device's: [layers, 2, slots, key heads, head size]."""
        device = store.unflatten(2, (-1, options.block_size)).movedim(2, 0)
        page, host_pages = device[0], options.host_cache_tokens // options.block_size
        self._batch = max(BATCH_BYTES // page.nbytes, 1)
        self._stores: dict[Tier, MemoryPages | DiskPages] = {
            Tier.DEVICE: MemoryPages(device),
            Tier.HOST: MemoryPages(page.new_empty((host_pages, *page.shape), device="cpu")),
        }
        if options.disk_cache_tokens:
            self._stores[Tier.DISK] = DiskPages(options.disk_cache_folder, page)

    @torch.inference_mode()
    def copy(self, copies: list[Copy]) -> None:
        for copy in copies:
            for start in range(0, len(copy.source_pages), self._batch):
                part = slice(start, start + self._batch)
                pages = self._stores[copy.source].read(copy.source_pages[part])
                self._stores[copy.target].write(copy.target_pages[part], pages)

    def close(self) -> None:
        if isinstance(disk := self._stores.get(Tier.DISK), DiskPages):
            disk.file.close()
