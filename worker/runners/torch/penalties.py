"""Repetition, frequency and presence penalties, from counts that stay on the device."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from worker.engine.sampling import Draw
from worker.runners.torch.device import columns, upload
from worker.runners.torch.rows import Rows

IN_PROMPT, IN_ANSWER = 1, 2


class Penalties:
    """Counts each sequence's tokens as they come, so that no step scans its context."""

    def __init__(self, most_rows: int, vocabulary: int, device: torch.device) -> None:
        self._shape, self._device = (most_rows, vocabulary), device
        self._rows = Rows(most_rows)

    @cached_property
    def _counts(self) -> Tensor:
        """`IN_PROMPT` if the prompt has the token, and `IN_ANSWER` for each time the answer has."""
        return torch.empty(self._shape, dtype=torch.int32, device=self._device)

    def applied(self, logits: Tensor, draws: list[Draw]) -> Tensor:
        counts = self._counts[upload(np.array(self._count_new_tokens(draws)), self._device)]
        asked = (draw.sampling for draw in draws)
        weights = [(p.repetition_penalty, p.frequency_penalty, p.presence_penalty) for p in asked]
        repetition, frequency, presence = columns(weights, self._device)
        repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
        in_answer = counts // IN_ANSWER
        logits = torch.where(counts > 0, repeated, logits)
        return logits - frequency * in_answer - presence * (in_answer > 0)

    def _count_new_tokens(self, draws: list[Draw]) -> list[int]:
        """Returns each draw's row."""
        rows, cells = self._rows.assign([draw.tokens for draw in draws]), []
        for row, draw in zip(rows, draws, strict=True):
            if not row.copied:
                prompt = upload(np.array(draw.tokens[: draw.prompt_tokens], np.int64), self._device)
                self._counts[row.number].zero_().index_fill_(0, prompt, IN_PROMPT)
                row.copied = draw.prompt_tokens
            cells += [row.number * self._shape[1] + token for token in draw.tokens[row.copied :]]
        ones = self._counts.new_full([len(cells)], IN_ANSWER)
        self._counts.view(-1).index_add_(0, upload(np.array(cells, np.int64), self._device), ones)
        for row in rows:
            row.copied = len(row.source)
        return [row.number for row in rows]
