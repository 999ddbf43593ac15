"""Copies between a GPU and pinned host memory, on a CUDA stream beside the model's."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from router.protocol.events import Tier
from worker.kv.copies import Copy
from worker.runners.torch.device import upload
from worker.runners.torch.stores import Pages, PageStore, Stores
from worker.settings import WorkerOptions


class GpuPages:
    """The device's pages, for the copies that pass through unpinned memory."""

    def __init__(self, pages: Tensor) -> None:
        self._pages = pages

    def read(self, numbers: list[int]) -> Pages:
        return self._pages[numbers].cpu().numpy()

    def write(self, numbers: list[int], pages: Pages) -> None:
        self._pages[numbers] = torch.tensor(pages, device=self._pages.device)


class GpuStores(Stores):
    """Every tier's pages, where the device is a GPU."""

    def __init__(self, device: Tensor, host_pages: int, options: WorkerOptions) -> None:
        super().__init__(device, host_pages, options)
        self._device, self._pinned = device, torch.from_numpy(self._host)
        self._stream = torch.cuda.Stream(device.device)
        self._copying = False
        if host_pages:  # torch's own pinned memory would be rounded up to a power of two.
            self._host.fill(0)
            with torch.cuda.device(device.device):
                address, size = self._pinned.data_ptr(), self._pinned.nbytes
                if int(torch.cuda.cudart().cudaHostRegister(address, size, 0)):
                    message = f"{size / 2**30:.1f} GiB of host memory could not be pinned."
                    raise ValueError(f"{message} Lower --host-cache-tokens, or set it to 0.")

    def begin_step(self, has_copies: bool) -> None:
        """The step waits for the last one's copies, and its copies wait for the last step."""
        model = torch.cuda.current_stream(self._device.device)
        if self._copying:
            model.wait_stream(self._stream)
        if has_copies:
            self._stream.wait_stream(model)
        self._copying = has_copies

    def only_queues(self, copies: list[Copy]) -> bool:
        return all({copy.source, copy.target} == {Tier.DEVICE, Tier.HOST} for copy in copies)

    def copy(self, copies: list[Copy]) -> None:
        with torch.inference_mode(), torch.cuda.stream(self._stream):
            super().copy(copies)

    def close(self) -> None:
        self._stream.synchronize()
        if len(self._pinned):
            torch.cuda.cudart().cudaHostUnregister(self._pinned.data_ptr())
        super().close()

    def _device_store(self, pages: Tensor) -> PageStore:
        return GpuPages(pages)

    def _copy_batch(self, copy: Copy) -> None:
        if not self.only_queues([copy]):
            self._stream.synchronize()  # The CPU is about to touch what queued copies may.
            super()._copy_batch(copy)
        elif copy.source is Tier.DEVICE:
            self._save(*self._by_host_page(copy.target_pages, copy.source_pages))
        else:
            self._load(*self._by_host_page(copy.source_pages, copy.target_pages))

    def _by_host_page(self, host: list[int], device: list[int]) -> tuple[list[int], Tensor]:
        """Sorted, so that neighbours in host memory cross in one transfer."""
        return sorted(host), upload(np.array(device)[np.argsort(host)], self._device.device)

    def _save(self, host: list[int], device: Tensor) -> None:
        gathered = self._device[device].contiguous()  # A page is scattered over the layers.
        for places, pages in _consecutive(host):
            self._pinned[pages].copy_(gathered[places], non_blocking=True)

    def _load(self, host: list[int], device: Tensor) -> None:
        gathered = self._device.new_empty((len(host), *self._device.shape[1:]))
        for places, pages in _consecutive(host):
            gathered[places].copy_(self._pinned[pages], non_blocking=True)
        self._device[device] = gathered


def _consecutive(numbers: list[int]) -> Iterator[tuple[slice, slice]]:
    """Each run of consecutive numbers: its places, and its values."""
    for offset, group in groupby(range(len(numbers)), lambda place: numbers[place] - place):
        places = list(group)
        start, end = places[0], places[-1] + 1
        yield slice(start, end), slice(start + offset, end + offset)
