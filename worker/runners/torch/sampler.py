"""From logits to tokens, for a whole batch at once and with one transfer to the host.

Each row has its own random number, and no operation mixes rows, so a seeded row gets the
same token whatever else is in the batch.
"""

import numpy as np
import torch
from torch import Tensor

from worker.engine.sampling import Draw, Sampling
from worker.engine.step import Sample

GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature could overflow.
LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


def sample(logits: Tensor, draws: list[Draw]) -> list[Sample]:
    """A token for each row. Logprobs are the model's own, before penalties and temperature."""
    if not draws:
        return []
    adjusted = _adjust(logits, draws) if any(map(_is_adjusted, draws)) else logits
    tokens = _choose(adjusted, draws)
    if all(draw.sampling.alternatives is None for draw in draws):
        return [Sample(token) for token in tokens.tolist()]
    return _with_logprobs(logits, tokens, [draw.sampling.alternatives for draw in draws])


def _is_adjusted(draw: Draw) -> bool:
    return bool(draw.shifts or draw.seen or draw.mask)


def _adjust(logits: Tensor, draws: list[Draw]) -> Tensor:
    logits = logits.to(torch.float32, copy=True)
    _penalise_repeats(logits, draws)
    shifts = [(row, *shift) for row, draw in enumerate(draws) for shift in draw.shifts.items()]
    if shifts:
        rows, tokens, amounts = map(list, zip(*shifts, strict=True))
        logits[rows, tokens] += logits.new_tensor(amounts)
    _obey_grammars(logits, draws)
    return logits


def _penalise_repeats(logits: Tensor, draws: list[Draw]) -> None:
    known = {row: np.unique(draw.seen) for row, draw in enumerate(draws) if draw.seen}
    if not known:
        return
    places = [np.repeat(list(known), [len(each) for each in known.values()])]
    places.append(np.concatenate(list(known.values())))
    rows, tokens = torch.as_tensor(np.stack(places), dtype=torch.long, device=logits.device)
    penalties = [draw.sampling.repetition_penalty for draw in draws]
    seen, penalty = logits[rows, tokens], logits.new_tensor(penalties)[rows]
    logits[rows, tokens] = torch.where(seen > 0, seen / penalty, seen * penalty)


def _obey_grammars(logits: Tensor, draws: list[Draw]) -> None:
    masks = {row: draw.mask for row, draw in enumerate(draws) if draw.mask}
    if not masks:
        return
    packed = torch.frombuffer(bytearray().join(masks.values()), dtype=torch.uint8)
    places = torch.arange(8, dtype=torch.uint8, device=logits.device)
    bits = (packed.to(logits.device)[:, None] >> places) & 1
    forbidden = bits.view(len(masks), -1)[:, : logits.shape[1]] == 0
    logits[list(masks)] = logits[list(masks)].masked_fill_(forbidden, -torch.inf)


def _choose(logits: Tensor, draws: list[Draw]) -> Tensor:
    rows = [row for row, draw in enumerate(draws) if draw.sampling.temperature >= GREEDY_BELOW]
    if len(rows) == len(draws):
        return _draw(logits, draws)
    tokens = logits.argmax(1)
    if rows:
        tokens[rows] = _draw(logits[rows], [draws[row] for row in rows])
    return tokens


def _draw(logits: Tensor, draws: list[Draw]) -> Tensor:
    cumulative = _weights(logits.float(), [draw.sampling for draw in draws]).cumsum(1)
    # A draw in (0, 1] never lands on a token of no weight. The clamp is for logits gone NaN.
    uniform = cumulative.new_tensor([[draw.uniform] for draw in draws])
    tokens = torch.searchsorted(cumulative, uniform * cumulative[:, -1:])
    return tokens[:, 0].clamp(max=logits.shape[1] - 1)


def _weights(logits: Tensor, asked: list[Sampling]) -> Tensor:
    """Probabilities after top-k, top-p and min-p, in that order. They need not sum to one."""
    weights = (logits / logits.new_tensor([[p.temperature] for p in asked])).softmax(1)
    if rows := [row for row, p in enumerate(asked) if p.top_k > 0 or p.top_p < 1 or p.min_p]:
        limited = weights[rows]
        weights[rows] = limited * (limited >= _least_kept(limited, [asked[row] for row in rows]))
    return weights


def _least_kept(weights: Tensor, asked: list[Sampling]) -> Tensor:
    """A floor for each row. Tokens that tie at it all stay, so their order never matters."""
    vocabulary = weights.shape[1]
    ranked = [
        min(p.top_k, vocabulary) if p.top_k > 0 else vocabulary * (p.top_p < 1) for p in asked
    ]
    best = weights.topk(max(*ranked, 1)).values
    top_k = torch.tensor(ranked, device=weights.device)[:, None]
    top_p, min_p = weights.new_tensor([[p.top_p, p.min_p] for p in asked]).split(1, dim=1)
    cumulative = best.cumsum(1)
    total = cumulative.gather(1, (top_k - 1).clamp(min=0))
    last = (cumulative < top_p * total).sum(1, keepdim=True)
    return torch.maximum(best.gather(1, last) * (top_k > 0), min_p * best[:, :1])


def _with_logprobs(logits: Tensor, tokens: Tensor, wanted: list[int | None]) -> list[Sample]:
    counts = {row: count for row, count in enumerate(wanted) if count is not None}
    rows, width = list(counts), min(max(counts.values()), logits.shape[1])
    logprobs = logits[rows].float().log_softmax(1).clamp(min=LOWEST_LOGPROB)
    top = logprobs.topk(width)
    # One table, for one transfer. float32 is exact for token ids below 2**24.
    table = logprobs.new_zeros(len(wanted), 2 + 2 * width)
    table[:, 0] = tokens
    own = logprobs.gather(1, tokens[rows, None])
    table[rows, 1:] = torch.cat([own, top.indices.float(), top.values], dim=1)
    samples = []
    for (token, logprob, *rest), count in zip(table.tolist(), wanted, strict=True):
        alternatives = list(zip(map(int, rest[:width]), rest[width:], strict=True))
        samples.append(Sample(int(token), logprob, alternatives[: count or 0]))
    return samples
