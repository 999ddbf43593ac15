"""The sizes that the attention kernel works in, for one model on one device."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

SMALLEST_DOT = 16
SPAN_BYTES = 2**14
ROOMY_SHARED_BYTES = 200 * 1024
"""Hopper and its successors have this much shared memory for a program."""


class Tiling(NamedTuple):
    """How one launch of the kernel divides its work."""

    queries: int
    """The most tokens in a tile."""
    span: int
    """Keys that a program takes at a time."""
    least_keys: int
    """A tile's keys are not split into pieces shorter than this."""
    programs: int
    """As many as the device runs at once."""
    warps: int = 4
    stages: int = 2


@dataclass(frozen=True)
class KernelLayout:
    """What every step of one model has in common."""

    store: Tensor
    """[layers, 2, slots, key heads, head size]"""
    block_size: int
    heads: int
    sinks: int = 0

    @cached_property
    def key_heads(self) -> int:
        return self.store.shape[3]

    @cached_property
    def group(self) -> int:
        return self.heads // self.key_heads

    @cached_property
    def width(self) -> int:
        """The head size, rounded up to one that Triton can hold."""
        return int(max(next_power_of_2(self.store.shape[4]), SMALLEST_DOT))

    @cached_property
    def tilings(self) -> tuple[Tiling, Tiling]:
        """For tiles of one token, which wait on memory, and of many, which wait on arithmetic."""
        if not self.store.is_cuda:  # The interpreter runs programs in turn. Small sizes test more.
            return Tiling(1, 32, 32, 8), Tiling(max(32 // self.group, 1), 32, 32, 8)
        device: Any = torch.cuda.get_device_properties(self.store.device)
        cores = device.multi_processor_count
        roomy = device.shared_memory_per_block_optin >= ROOMY_SHARED_BYTES
        stages = 2 if not roomy else 5 if (self.width, self.store.itemsize) == (128, 2) else 3
        span = min(max(SPAN_BYTES // (self.width * self.store.itemsize), SMALLEST_DOT), 64)
        return (
            Tiling(1, span, 128, 4 * cores, 4, 2),
            Tiling(max(2 * span // self.group, 1), span, 256, cores, 8, stages),
        )

    def constants(self, tiling: Tiling) -> dict[str, int]:
        """The sizes that the kernel is compiled for."""
        return {
            "HEADS": self.heads,
            "GROUP": self.group,
            "SIZE": self.store.shape[4],
            "WIDTH": self.width,
            "PAGE": self.block_size,
            "ROWS": max(next_power_of_2(tiling.queries * self.group), SMALLEST_DOT),
            "SPAN": tiling.span,
        }
