"""Paged attention against its definition, and the fused CPU pass in bfloat16."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import MODEL
from worker.engine.step import Work
from worker.runners.torch.attention import PagedBatch
from worker.runners.torch.model import PagedModel
from worker.settings import WorkerOptions

PAGE = 16


@pytest.mark.parametrize(("window", "sinks"), [(None, 0), (100, 0), (100, 5)])
def test_families_loners_and_chunks_in_one_step(window, sinks):
    torch.manual_seed(0)
    store = torch.randn(1, 2, 400 * PAGE, 2, 8)
    free = iter(torch.randperm(400).tolist())
    one, two = ([next(free) for _ in range(count)] for count in (20, 30))
    shapes = [(one, 330, 1), (two, 500, 1), ([], 40, 1), (one[:18], 900, 1), (two, 481, 1)]
    shapes += [(one, 320, 450), (one, 345, 1), ([], 700, 1), ([], 0, 3)]
    batch = []
    for shared, start, count in shapes:
        pages = shared + [next(free) for _ in range(-(-(start + count) // PAGE) - len(shared))]
        batch.append(Work([0] * count, start, pages))
    paged = PagedBatch(batch, store, PAGE, sinks)
    query, key, value = (torch.randn(paged.offsets[-1], heads, 8) for heads in (6, 2, 2))
    output = paged.attend(0, query, key, value, 0.3, window)

    places = [(work.pages, at) for work in batch for at in range(work.start, work.end)]
    for row, (pages, at) in enumerate(places):
        seen = [p for p in range(at + 1) if not window or p < sinks or p > at - window]
        slots = [pages[p // PAGE] * PAGE + p % PAGE for p in seen]
        keys, values = store[0][:, slots].repeat_interleave(3, 2)
        weights = (torch.einsum("hd,khd->hk", query[row], keys) * 0.3).softmax(-1)
        torch.testing.assert_close(output[row], torch.einsum("hk,khd->hd", weights, values))


def test_bfloat16_is_about_as_accurate_as_in_transformers():
    text = "The tide rose over the sand, and the gulls went inland to the fields. " * 12
    tokens = AutoTokenizer.from_pretrained(MODEL).encode(text)
    ends = range(20, len(tokens), 10)
    ours = PagedModel(WorkerOptions(model=MODEL, device="cpu", dtype="bfloat16", cache_tokens=512))
    with torch.inference_mode():
        exact, theirs = (
            AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)(torch.tensor([tokens]))
            .logits[0, [end - 1 for end in ends]]
            .float()
            for dtype in (torch.float32, torch.bfloat16)
        )
        rows = []
        for start, end in zip([0, *ends], ends, strict=False):
            rows.append(ours.forward([Work(tokens[start:end], start, list(range(32)))]))
    our_error, their_error = (
        (logits.log_softmax(-1) - exact.log_softmax(-1)).abs().mean()
        for logits in (torch.cat(rows), theirs)
    )
    assert our_error < 2 * their_error
