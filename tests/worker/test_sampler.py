from array import array
from collections import Counter
from random import Random

import pytest
import torch
from torch.overrides import TorchFunctionMode

from worker.engine.sampling import Sampling, next_draw
from worker.runners.torch.sampler import sample

LOGITS = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()


def draw(prompt=(0,), output=(), uniform=0.2, logprobs=None, **fields):
    tokens = array("I", [*prompt, *output])
    return next_draw(Sampling(alternatives=logprobs, **fields), uniform, tokens, len(prompt), {1})


def draws(count, **fields):
    random = Random(0)
    rows = [draw(uniform=1 - random.random(), **fields) for _ in range(count)]
    return [drawn.token for drawn in sample(LOGITS.expand(count, -1), rows)]


@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 10**30}, [1, 4, 2, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"min_p": 0.6}, [0, 4, 0, 3]),
        ({"min_tokens": 1}, [1, 0, 2, 3]),
        ({"logit_bias": {3: -100}}, [1, 4, 2, 0]),
    ],
)
def test_draws_follow_the_distribution(fields, weights):
    counts = Counter(draws(2000, **fields))
    for token, weight in enumerate(weights):
        share = pytest.approx(weight / sum(weights), abs=0.03 if weight else 0)
        assert counts[token] / 2000 == share


@pytest.mark.parametrize(
    ("fields", "chosen"),
    [
        ({"output": [1, 1], "presence_penalty": 0.2}, 1),
        ({"output": [1, 1], "presence_penalty": 0.3}, 3),
        ({"output": [1, 1], "frequency_penalty": 0.2}, 3),
        ({"prompt": [1], "output": [0], "frequency_penalty": 2}, 1),
        ({"prompt": [1], "repetition_penalty": 1.5}, 3),
        ({"prompt": [1, 1], "repetition_penalty": 1.2}, 1),
    ],
)
def test_penalties(fields, chosen):
    assert draws(1, temperature=0, **fields) == [chosen]


MIXED = [
    {"temperature": 0},
    {"logprobs": 3},
    {"top_k": 5, "logprobs": 0},
    {"top_p": 0.8, "temperature": 2},
    {"min_p": 0.05, "repetition_penalty": 1.3},
    {"temperature": 0, "output": [4, 4], "frequency_penalty": 1, "logit_bias": {7: 2}},
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_is_sampled_alike_in_any_batch(dtype):
    for seed in range(20):
        logits = torch.randn(len(MIXED), 300, generator=torch.manual_seed(seed)).to(dtype)
        rows = zip(logits, MIXED, strict=True)
        alone = [sample(row[None], [draw(**fields)])[0] for row, fields in rows]
        assert sample(logits, [draw(**fields) for fields in MIXED]) == alone


def operations(batch):
    names, logits = [], torch.randn(len(batch), 300)

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.append(function.__name__)
            return function(*args, **kwargs or {})

    with Recorder():
        sample(logits, [draw(**fields) for fields in batch])
    return names


def test_work_does_not_grow_with_the_batch_and_one_transfer_ends_it():
    assert operations([{"temperature": 0}] * 8) == ["argmax", "tolist"]
    names = operations(MIXED)
    assert names == operations(MIXED * 4)
    assert [name for name in names if name in ("tolist", "item", "cpu", "__bool__")] == ["tolist"]
