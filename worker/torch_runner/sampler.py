"""From logits to tokens, for a whole batch at once and with one transfer to the host.

Each row has its own source of draws, and no operation mixes rows, so a seeded row gets the
same token whatever else is in the batch.
"""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from worker.generation import Generation, Sample
from worker.parameters import Parameters

GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature could overflow.
LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


def sample(logits: Tensor, generations: list[Generation]) -> list[Sample]:
    """A token for each row. Logprobs are the model's own, before penalties and temperature."""
    if not generations:
        return []
    adjusted = _adjust(logits, generations) if any(map(_is_adjusted, generations)) else logits
    tokens = _choose(adjusted, generations)
    if all(generation.parameters.alternatives is None for generation in generations):
        return [Sample(token) for token in tokens.tolist()]
    return _with_logprobs(logits, tokens, [g.parameters.alternatives for g in generations])


def _is_adjusted(generation: Generation) -> bool:
    parameters = generation.parameters
    return bool(
        generation.guide
        or parameters.logit_bias
        or parameters.frequency_penalty
        or parameters.presence_penalty
        or parameters.repetition_penalty != 1
        or generation.output_tokens < parameters.min_tokens
    )


def _adjust(logits: Tensor, generations: list[Generation]) -> Tensor:
    logits = logits.to(torch.float32, copy=True)
    _penalise_repeats(logits, generations)
    shifts = [
        (row, token, shift)
        for row, generation in enumerate(generations)
        for token, shift in _shifts(generation).items()
    ]
    if shifts:
        rows, tokens, amounts = map(list, zip(*shifts, strict=True))
        logits[rows, tokens] += logits.new_tensor(amounts)
    _obey_grammars(logits, generations)
    return logits


def _penalise_repeats(logits: Tensor, generations: list[Generation]) -> None:
    penalties = [generation.parameters.repetition_penalty for generation in generations]
    known = {row: np.unique(g.tokens) for row, g in enumerate(generations) if penalties[row] != 1}
    if not known:
        return
    places = [np.repeat(list(known), [len(each) for each in known.values()])]
    places.append(np.concatenate(list(known.values())))
    rows, tokens = torch.as_tensor(np.stack(places), dtype=torch.long, device=logits.device)
    seen, penalty = logits[rows, tokens], logits.new_tensor(penalties)[rows]
    logits[rows, tokens] = torch.where(seen > 0, seen / penalty, seen * penalty)


def _shifts(generation: Generation) -> dict[int, float]:
    """What to add to single tokens' logits."""
    parameters = generation.parameters
    shifts = dict(parameters.logit_bias)
    if parameters.frequency_penalty or parameters.presence_penalty:
        for token, count in Counter(generation.output).items():
            penalty = parameters.frequency_penalty * count + parameters.presence_penalty
            shifts[token] = shifts.get(token, 0) - penalty
    if generation.output_tokens < parameters.min_tokens:
        shifts |= dict.fromkeys(generation.stop_tokens, -torch.inf)
    return shifts


def _obey_grammars(logits: Tensor, generations: list[Generation]) -> None:
    masks = {row: g.guide.mask(g.output) for row, g in enumerate(generations) if g.guide}
    if not masks:
        return
    packed = torch.frombuffer(bytearray().join(masks.values()), dtype=torch.uint8)
    places = torch.arange(8, dtype=torch.uint8, device=logits.device)
    bits = (packed.to(logits.device)[:, None] >> places) & 1
    forbidden = bits.view(len(masks), -1)[:, : logits.shape[1]] == 0
    logits[list(masks)] = logits[list(masks)].masked_fill_(forbidden, -torch.inf)


def _choose(logits: Tensor, generations: list[Generation]) -> Tensor:
    rows = [row for row, g in enumerate(generations) if g.parameters.temperature >= GREEDY_BELOW]
    if len(rows) == len(generations):
        return _draw(logits, generations)
    tokens = logits.argmax(1)
    if rows:
        tokens[rows] = _draw(logits[rows], [generations[row] for row in rows])
    return tokens


def _draw(logits: Tensor, generations: list[Generation]) -> Tensor:
    cumulative = _weights(logits.float(), [g.parameters for g in generations]).cumsum(1)
    # A draw in (0, 1] never lands on a token of no weight. The clamp is for logits gone NaN.
    draws = cumulative.new_tensor([[1 - g.random.random()] for g in generations])
    tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:])
    return tokens[:, 0].clamp(max=logits.shape[1] - 1)


def _weights(logits: Tensor, asked: list[Parameters]) -> Tensor:
    """Probabilities after top-k, top-p and min-p, in that order. They need not sum to one."""
    weights = (logits / logits.new_tensor([[p.temperature] for p in asked])).softmax(1)
    if rows := [row for row, p in enumerate(asked) if p.top_k > 0 or p.top_p < 1 or p.min_p]:
        limited = weights[rows]
        weights[rows] = limited * (limited >= _least_kept(limited, [asked[row] for row in rows]))
    return weights


def _least_kept(weights: Tensor, asked: list[Parameters]) -> Tensor:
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
