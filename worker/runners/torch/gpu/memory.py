"""How much of a GPU's memory the cache may take."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from worker.engine.step import Work
from worker.settings import WorkerOptions

SAMPLER_COPIES = 8  # Of the logits: penalties, a sort with its 64-bit indices, running sums.
SLACK = 0.05  # Of all memory, for fragmentation and what the driver keeps for each graph.


def largest_step(options: WorkerOptions, context: int) -> list[Work]:
    """The most tokens and the most rows of logits that a step can have, all on page 0."""
    length = min(math.ceil(options.step_tokens / options.max_running) + 1, context)
    return [Work([0] * length, 0, [0] * length)] * options.max_running


def free_after(step: Callable[[], Tensor], device: torch.device) -> int:
    """The bytes left once this step, its sampling and the graphs have theirs."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    logits = step().nbytes
    activations = torch.cuda.max_memory_reserved(device) - before
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    # Twice, since the graphs keep a pool of their own, for steps that are no larger.
    return max(free - 2 * activations - SAMPLER_COPIES * logits - int(SLACK * total), 0)
