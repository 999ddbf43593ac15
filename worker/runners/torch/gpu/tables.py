"""The running sequences' page tables, kept on the device from step to step."""

import numpy as np
import torch

from worker.engine.step import Work
from worker.runners.torch.device import Integers, upload
from worker.runners.torch.rows import Rows


class DeviceTables:
    """A row of pages for each sequence, with a twin on the host for planning."""

    def __init__(self, sequences: int, pages: int, device: torch.device) -> None:
        self.host = np.zeros((sequences, pages), np.int32)
        self.device = torch.zeros((sequences, pages), dtype=torch.int32, device=device)
        self._rows = Rows(sequences)

    def update(self, batch: list[Work]) -> Integers:
        """Copy the entries that are new. Returns each work's row."""
        rows, width = self._rows.assign([work.pages for work in batch]), self.host.shape[1]
        grown = [
            (row, row.source[row.copied : width]) for row in rows if len(row.source) > row.copied
        ]
        cells: list[int] = []
        pages: list[int] = []
        for row, new in grown:
            first = row.number * width + row.copied
            cells += range(first, first + len(new))
            pages += new
        if cells:
            changes = np.array([cells, pages])
            self.host.put(*changes)
            on_device = upload(changes, self.device.device)
            self.device.view(-1).index_copy_(0, on_device[0], on_device[1].int())
        for row, new in grown:
            row.copied += len(new)
        return np.array([row.number for row in rows])
