"""Top-k and top-p from the likeliest few tokens, since a nucleus is nearly always small."""

import torch
from torch import Tensor

FIRST_TRY, GROWTH = 128, 16


def floors_by_ranking(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """As `sampler.Floors`. It ranks more tokens until it has enough, so it reads results."""
    size, limited = weights.shape[1], (top_k > 0) | (top_p < 1)
    count = max(int(top_k.max()), FIRST_TRY)
    while True:
        best = weights.topk(min(count, size)).values
        kth = best.gather(1, (top_k.long() - 1).clamp(min=0)) * (top_k > 0)
        goal = top_p * (weights * (weights >= kth)).sum(1, keepdim=True)
        last = (best.cumsum(1) < goal).sum(1, keepdim=True)
        short = (last == best.shape[1]) & (top_k == 0) & limited
        if count >= size or not short.any():
            nucleus = best.gather(1, last.clamp(max=best.shape[1] - 1)) * (top_p < 1)
            return torch.maximum(kth, nucleus)
        count *= GROWTH
