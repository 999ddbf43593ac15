"""The kernel and the graphs against the plain path."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from worker.engine.step import Work
from worker.runners.torch.attention import PagedBatch
from worker.runners.torch.checks.shapes import Shape
from worker.runners.torch.gpu.batch import KernelBatch
from worker.runners.torch.gpu.kernel import KernelLayout
from worker.runners.torch.model import PagedModel

ATTENTION_LIMITS = {torch.float32: 1e-4, torch.bfloat16: 0.02}
LOGIT_LIMITS = {torch.float32: 1e-4, torch.bfloat16: 0.1}  # Rounding adds up over the layers.


class Check(NamedTuple):
    name: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # A NaN fails.


def checks(shape: Shape, module: Any) -> Iterator[Check]:
    for dtype in dict.fromkeys((torch.float32, shape.dtype)):
        for name, window in (("attention", None), ("window", shape.prompt_tokens // 3)):
            error = max(_attention_error(shape, batch, dtype, window) for batch in _steps(shape))
            yield Check(f"kernel: {name}, {dtype}", error, ATTENTION_LIMITS[dtype])
    expected = _logits(shape, PagedModel(shape.options(), module, kernel=False))
    for name, eager in (("kernel", True), ("graphs", False)):
        got = _logits(shape, PagedModel(shape.options(eager=eager), module, kernel=True))
        yield Check(f"{name}: logits", _error(got, expected), LOGIT_LIMITS[shape.dtype])


def _steps(shape: Shape) -> list[list[Work]]:
    """Chunks, then chunks beside a decode, then decodes that need padding, then one alone."""
    end = shape.prompt_tokens

    def part(prompt: Work, start: int, stop: int, length: int) -> Work:
        return Work(prompt.tokens[start:stop], start, prompt.pages, stop == length)

    a, b, c = shape.prompts(3)
    return [
        [part(a, 0, end - 3, end - 3), part(b, 0, end // 2, end - 1)],
        [part(a, end - 3, end - 2, end - 2), part(b, end // 2, end - 1, end - 1), part(c, 0, 5, 5)],
        [part(a, end - 2, end - 1, end - 1), part(b, end - 1, end, end), part(c, 5, 6, 6)],
        [part(a, end - 1, end, end)],
    ]


def _logits(shape: Shape, model: PagedModel) -> Tensor:
    model.store.fill_(torch.nan)  # Reading an unwritten slot must show.
    return torch.cat([model.forward(batch) for batch in _steps(shape)])


def _attention_error(
    shape: Shape, batch: list[Work], dtype: torch.dtype, window: int | None
) -> float:
    def noise(*sizes: int) -> Tensor:
        return torch.randn(*sizes, size, dtype=dtype, device=shape.device)

    size, page = shape.hidden // shape.heads, shape.options().block_size
    store = noise(1, 2, 3 * shape.pages_each(page) * page, shape.key_heads)
    tokens = sum(work.end - work.start for work in batch)
    query, (key, value) = noise(tokens, shape.heads), noise(2, tokens, shape.key_heads)
    plain = PagedBatch(batch, store.clone(), page)
    kernel = KernelBatch.upload(batch, KernelLayout(store, page, shape.heads))
    arguments = (0, query, key, value, size**-0.5, window)
    return _error(kernel.attend(*arguments), plain.attend(*arguments))


def _error(got: Tensor, expected: Tensor) -> float:
    """The worst row's distance from what was expected, as a share of that row's length."""
    errors = (got.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    return float(errors.nan_to_num(torch.inf).max())
