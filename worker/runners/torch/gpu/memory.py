"""How much of a GPU's memory the cache may take."""

from collections.abc import Callable

import torch
from torch import Tensor

SAMPLER_COPIES = 10  # Of the logits: the graphs' own, counts, penalties, and 64-bit running sums.
SLACK = 0.03  # Of all memory, for fragmentation and what the driver keeps for each graph.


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
