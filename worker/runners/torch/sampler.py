"""From logits to tokens, for a whole batch at once and without waiting for the device.

Each row has its own random number, and no operation mixes rows, so a seeded row gets the
same token whatever else is in the batch.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from worker.engine.sampling import Draw
from worker.engine.step import Sample
from worker.runners.torch.device import columns, upload
from worker.runners.torch.penalties import Penalties

GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature could overflow.
LOWEST_LOGPROB = -9999.0  # JSON has no infinity.

Floors = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From probabilities, and columns of top-k and top-p, to the least probability that each row keeps.

Tokens that tie at it all stay, so their order never matters. A top-k of 0 is no limit."""


class Drawn:
    """A step's tokens, on their way to the host in one copy."""

    def __init__(self, logits: Tensor, tokens: Tensor, draws: list[Draw]) -> None:
        self.tokens = tokens
        self._wanted = [draw.sampling.alternatives for draw in draws]
        plain = self._wanted.count(None) == len(draws)
        table = tokens if plain else _with_logprobs(logits, tokens, self._wanted)
        self._table = table.to("cpu", non_blocking=True)
        self.arrival = (
            torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None
        )
        """On a GPU, the event to wait for before `read`."""

    def read(self) -> list[Sample]:
        if self._table.dim() == 1:
            return [Sample(token) for token in self._table.tolist()]
        samples = []
        for (token, logprob, *rest), count in zip(self._table.tolist(), self._wanted, strict=True):
            alternatives = zip(map(int, rest[: count or 0]), rest[len(rest) // 2 :], strict=False)
            samples.append(Sample(int(token), logprob, tuple(alternatives)))
        return samples


class Sampler:
    """Draws a token for each row of a step's logits."""

    def __init__(self, penalties: Penalties, floors: Floors) -> None:
        self._penalties, self._floors = penalties, floors

    def sample(self, logits: Tensor, draws: list[Draw]) -> Drawn:
        """Logprobs are the model's own, before penalties and temperature."""
        adjusted = logits
        for needed, adjust in (
            ([draw.sampling.penalizes for draw in draws], self._penalties.applied),
            ([draw.sampling.logit_bias or draw.banned for draw in draws], _biased),
            ([draw.mask for draw in draws], _masked),
        ):
            if any(needed):
                index, some = _subset(draws, needed, logits.device)
                adjusted = adjusted.index_copy(0, index, adjust(adjusted[index], some))
        return Drawn(logits, self._choose(adjusted, draws), draws)

    def _choose(self, logits: Tensor, draws: list[Draw]) -> Tensor:
        random = [draw.sampling.temperature >= GREEDY_BELOW for draw in draws]
        if not any(random):
            return logits.argmax(1)
        if all(random):
            return self._draw(logits, draws)
        index, some = _subset(draws, random, logits.device)
        return logits.argmax(1).index_copy_(0, index, self._draw(logits[index], some))

    def _draw(self, logits: Tensor, draws: list[Draw]) -> Tensor:
        """After temperature come top-k, top-p and min-p, in that order."""
        size, asked = logits.shape[1], [draw.sampling for draw in draws]
        settings = [
            (draw.uniform, p.temperature, p.top_k if 0 < p.top_k < size else 0, p.top_p, p.min_p)
            for draw, p in zip(draws, asked, strict=True)
        ]
        uniform, temperature, top_k, top_p, min_p = columns(settings, logits.device)
        weights = (logits / temperature).softmax(1)
        if any(p.top_k > 0 or p.top_p < 1 for p in asked):
            weights.masked_fill_(weights < self._floors(weights, top_k, top_p), 0)
        if any(p.min_p for p in asked):
            weights.masked_fill_(weights < min_p * weights.amax(1, keepdim=True), 0)
        return _pick(weights, uniform)


def _subset(
    draws: list[Draw], chosen: Sequence[object], device: torch.device
) -> tuple[Tensor, list[Draw]]:
    rows = [row for row, each in enumerate(chosen) if each]
    return upload(np.array(rows), device), [draws[row] for row in rows]


def _biased(logits: Tensor, draws: list[Draw]) -> Tensor:
    size = logits.shape[1]
    shifts: dict[int, float] = {}
    for row, draw in enumerate(draws):
        own = draw.sampling.logit_bias | dict.fromkeys(draw.banned, -np.inf)
        shifts |= {row * size + token: shift for token, shift in own.items()}
    cells = upload(np.array(list(shifts)), logits.device)
    amounts = upload(np.array(list(shifts.values()), np.float32), logits.device)
    return logits.view(-1).index_add_(0, cells, amounts).view_as(logits)


def _masked(logits: Tensor, draws: list[Draw]) -> Tensor:
    packed = np.frombuffer(bytearray().join(draw.mask or b"" for draw in draws), np.uint8)
    places = torch.arange(8, dtype=torch.uint8, device=logits.device)
    bits = (upload(packed, logits.device)[:, None] >> places) & 1
    return logits.masked_fill_(bits.view(len(draws), -1)[:, : logits.shape[1]] == 0, -torch.inf)


def _pick(weights: Tensor, uniform: Tensor) -> Tensor:
    """The token at which each row's running sum reaches `uniform` of its total."""
    # Sums of integers are exact. A GPU rounds those of floats differently from one token to the
    # next, so that a token of no weight could be picked.
    cumulative = (weights * 2**50).long().cumsum(1)
    goal = (uniform.double() * cumulative[:, -1:]).ceil().long()
    # The clamp is for logits gone NaN.
    return torch.searchsorted(cumulative, goal)[:, 0].clamp(max=weights.shape[1] - 1)


def _with_logprobs(logits: Tensor, tokens: Tensor, wanted: list[int | None]) -> Tensor:
    """Rows of: the token, its logprob, the likeliest tokens, and theirs."""
    counts = {row: count for row, count in enumerate(wanted) if count is not None}
    rows = upload(np.array(list(counts)), logits.device)
    logprobs = logits[rows].log_softmax(1).clamp(min=LOWEST_LOGPROB)
    top = logprobs.topk(min(max(counts.values()), logits.shape[1]))
    table = logprobs.new_zeros(len(wanted), 2 + 2 * top.values.shape[1])
    table[:, 0] = tokens  # float32 is exact for token ids below 2**24.
    own = logprobs.gather(1, tokens[rows, None])
    table[:, 1:].index_copy_(0, rows, torch.cat([own, top.indices.float(), top.values], dim=1))
    return table
