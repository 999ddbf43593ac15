"""From logits to tokens."""

import torch
from torch import Tensor

from worker.generation import Generation, Sample
from worker.parameters import Parameters

GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature could overflow.
LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


def sample(logits: Tensor, generations: list[Generation]) -> list[Sample]:
    """A token for each row. Logprobs are the model's own, before penalties and temperature."""
    pairs = list(zip(logits, generations, strict=True))
    if not pairs:
        return []
    tokens = torch.stack([_choose(row, generation) for row, generation in pairs]).tolist()
    return [
        _report(token, row, generation.parameters.alternatives)
        for token, (row, generation) in zip(tokens, pairs, strict=True)
    ]


def _choose(logits: Tensor, generation: Generation) -> Tensor:
    logits = _adjust(logits.clone(), generation)
    if generation.parameters.temperature < GREEDY_BELOW:
        return logits.argmax()
    cumulative = _weights(logits, generation.parameters).cumsum(0)
    # A draw in (0, 1] never lands on a token of no weight. The clamp is for logits gone NaN.
    draw = (1 - generation.random.random()) * cumulative[-1]
    return torch.searchsorted(cumulative, draw).clamp(max=len(logits) - 1)


def _adjust(logits: Tensor, generation: Generation) -> Tensor:
    parameters = generation.parameters
    if (penalty := parameters.repetition_penalty) != 1:
        known = generation.tokens.tolist()
        seen = logits[known]
        logits[known] = torch.where(seen > 0, seen / penalty, seen * penalty)
    if (parameters.frequency_penalty or parameters.presence_penalty) and generation.output_tokens:
        output = torch.tensor(generation.output, device=logits.device)
        tokens, counts = output.unique(return_counts=True)
        logits[tokens] -= parameters.frequency_penalty * counts + parameters.presence_penalty
    if bias := parameters.logit_bias:
        logits[list(bias)] += logits.new_tensor(list(bias.values()))
    if generation.output_tokens < parameters.min_tokens:
        logits[list(generation.stop_tokens)] = -torch.inf
    return logits


def _weights(logits: Tensor, parameters: Parameters) -> Tensor:
    """Probabilities after top-k, top-p and min-p, in that order. They need not sum to one."""
    weights = (logits / parameters.temperature).softmax(0)
    top_k = parameters.top_k if 0 < parameters.top_k < len(weights) else len(weights)
    if top_k < len(weights) or parameters.top_p < 1:
        best, tokens = weights.topk(top_k)
        cumulative = best.cumsum(0)
        best[1:] *= cumulative[:-1] < parameters.top_p * cumulative[-1]
        weights = torch.zeros_like(weights).scatter_(0, tokens, best)
    if parameters.min_p:
        weights *= weights >= parameters.min_p * weights.max()
    return weights


def _report(token: int, logits: Tensor, alternatives: int | None) -> Sample:
    if alternatives is None:
        return Sample(token)
    logprobs = logits.log_softmax(0).clamp(min=LOWEST_LOGPROB)
    values, tokens = logprobs.topk(min(alternatives, len(logprobs)))
    top = list(zip(tokens.tolist(), values.tolist(), strict=True))
    return Sample(token, logprobs[token].item(), top)
