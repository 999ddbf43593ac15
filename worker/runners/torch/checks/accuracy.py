"""The kernel and the graphs against the plain path."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from worker.engine.step import Work
from worker.runners.torch.attention import PagedBatch
from worker.runners.torch.checks.shapes import Shape
from worker.runners.torch.cpu.floors import floors_by_ranking
from worker.runners.torch.gpu.batch import KernelBatch
from worker.runners.torch.gpu.floors import floors_by_search
from worker.runners.torch.gpu.layout import KernelLayout
from worker.runners.torch.gpu.tables import DeviceTables
from worker.runners.torch.model import PagedModel

ATTENTION_LIMITS = {torch.float32: 1e-4, torch.bfloat16: 0.02}
LOGIT_LIMITS = {torch.float32: 1e-4, torch.bfloat16: 0.1}  # Rounding adds up over the layers.
FLOOR_LIMIT = 1e-3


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
    # Without a GPU no graph is captured, and only the padding to a graph's size is checked.
    for name, eager in (
        ("kernel", True),
        ("graphs" if shape.device == "cuda" else "padded", False),
    ):
        got = _logits(shape, PagedModel(shape.options(eager=eager), module, kernel=True))
        yield Check(f"{name}: logits", _error(got, expected), LOGIT_LIMITS[shape.dtype])
    yield Check("top-k and top-p", _floor_error(expected), FLOOR_LIMIT)


def _steps(shape: Shape) -> list[list[Work]]:
    """Chunks, a chunk beside a decode, decodes of which two share a prefix, and one alone."""
    end, page = shape.prompt_tokens, shape.options().block_size

    def part(prompt: Work, start: int, stop: int, length: int) -> Work:
        return Work(prompt.tokens[start:stop], start, prompt.pages, stop == length)

    a, b, c = shape.prompts(3)
    forked = (end - 3) // page
    fork = Work(c.tokens[:1], forked * page, a.pages[:forked] + c.pages[-1:])
    return [
        [part(a, 0, end - 3, end - 3), part(b, 0, 5, end - 1)],
        [part(a, end - 3, end - 2, end - 2), part(b, 5, end - 1, end - 1), part(c, 0, 5, 5)],
        [part(a, end - 2, end - 1, end - 1), part(b, end - 1, end, end), part(c, 5, 6, 6), fork],
        [part(a, end - 1, end, end)],
    ]


def _floor_error(logits: Tensor) -> float:
    """The most probability that one way keeps and the other drops."""
    weights = (3 * logits[:3]).softmax(1)
    top_k, top_p = weights.new_tensor([[40, 1], [0, 0.9], [100, 0.5]]).split(1, dim=1)
    got, expected = (
        weights >= way(weights, top_k, top_p) for way in (floors_by_search, floors_by_ranking)
    )
    return float((weights * (got != expected)).sum(1).max())


def _logits(shape: Shape, model: PagedModel) -> Tensor:
    model.store.fill_(torch.nan)  # Reading an unwritten slot must show.
    return torch.cat([model.forward(batch).clone() for batch in _steps(shape)])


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
    arguments = (0, query, key, value, size**-0.5, window)
    got = kernel_attention(KernelLayout(store, page, shape.heads), batch, *arguments)
    return _error(got, plain.attend(*arguments))


def lone_batch(layout: KernelLayout, works: list[Work]) -> KernelBatch:
    """A step that follows no other."""
    tables = DeviceTables(len(works), max(len(work.pages) for work in works), layout.store.device)
    batch = KernelBatch(layout, tables, sum(len(work.tokens) for work in works), len(works))
    batch.load(works)
    return batch


def kernel_attention(
    layout: KernelLayout,
    works: list[Work],
    layer: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
) -> Tensor:
    """As `PagedBatch.attend`. The kernel has its own order of tokens, which their slots tell."""
    batch, size = lone_batch(layout, works), layout.block_size
    slots = [w.pages[at // size] * size + at % size for w in works for at in range(w.start, w.end)]
    order = torch.tensor([slots.index(slot) for slot in batch.on_device.slots.tolist()])
    query, key, value = (each[order].to(layout.store.device) for each in (query, key, value))
    return batch.attend(layer, query, key, value, scale, window)[order.argsort()]


def _error(got: Tensor, expected: Tensor) -> float:
    """The worst row's distance from what was expected, as a share of that row's length."""
    errors = (got.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    return float(errors.nan_to_num(torch.inf).max())
