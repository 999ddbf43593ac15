"""Which device a worker uses, the defaults that follow from it, and copies to it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from worker.settings import WorkerOptions

GPU_DEFAULTS = {"step_tokens": 2048, "max_running": 256}
Integers = NDArray[np.int64]


def choose_device(name: str | None) -> torch.device:
    kinds = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    if name and name.partition(":")[0] not in kinds:
        raise ValueError(f"There is no device {name!r} here. Available: {', '.join(kinds)}.")
    return torch.device(name or kinds[0])


def with_device_defaults(options: WorkerOptions) -> WorkerOptions:
    """The options' own defaults are for a CPU."""
    if choose_device(options.device).type == "cpu":
        return options
    return options.model_copy(update=GPU_DEFAULTS | options.model_dump(exclude_unset=True))


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Queues the copy. Any other way to a GPU first waits for all the work queued on it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def columns(rows: list[Any], device: torch.device) -> tuple[Tensor, ...]:
    """Each field of `rows` as a float32 column on the device, all in one copy."""
    return upload(np.array(rows, np.float32), device)[:, :, None].unbind(1)
