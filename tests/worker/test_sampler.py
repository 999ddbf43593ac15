from array import array
from collections import Counter
from random import Random

import pytest
import torch
from torch.overrides import TorchFunctionMode

pytest.importorskip("triton")

from tests.worker.support import KERNEL_DEVICE
from worker.engine.sampling import Draw, Sampling
from worker.runners.torch.cpu.floors import floors_by_ranking
from worker.runners.torch.gpu.floors import floors_by_search
from worker.runners.torch.penalties import Penalties
from worker.runners.torch.sampler import Sampler

LOGITS = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()
FLOORS = floors_by_search if KERNEL_DEVICE == "cuda" else floors_by_ranking


def new_sampler(rows, size, floors=FLOORS):
    return Sampler(Penalties(rows, size, torch.device(KERNEL_DEVICE)), floors)


def sample(logits, rows, sampler=None):
    drawn = (sampler or new_sampler(*logits.shape)).sample(logits.to(KERNEL_DEVICE), rows)
    if drawn.arrival:
        drawn.arrival.synchronize()
    return drawn.read()


def draw(prompt=(0,), output=(), uniform=0.2, logprobs=None, banned=(), **fields):
    tokens = array("I", [*prompt, *output])
    return Draw(Sampling(alternatives=logprobs, **fields), uniform, tokens, len(prompt), banned)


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
        ({"banned": [1]}, [1, 0, 2, 3]),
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


def test_a_row_is_sampled_alike_in_any_batch():
    for seed in range(20):
        logits = torch.randn(len(MIXED), 300, generator=torch.manual_seed(seed))
        rows = zip(logits, MIXED, strict=True)
        alone = [sample(row[None], [draw(**fields)])[0] for row, fields in rows]
        assert sample(logits, [draw(**fields) for fields in MIXED]) == alone


def test_counts_kept_from_step_to_step_equal_a_fresh_count():
    chance, kept = Random(0), new_sampler(3, 20)
    penalties = {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": 0.4}
    sequences = [draw(chance.choices(range(20), k=5), temperature=0, **penalties) for _ in range(6)]
    for step in range(60):
        rows = chance.sample(sequences[step // 20 :][:4], 3)
        logits = torch.randn(3, 20, generator=torch.manual_seed(step))
        samples = sample(logits, rows, kept)
        assert samples == sample(logits, rows)
        for row, drawn in zip(rows, samples, strict=True):
            row.tokens.append(drawn.token)


@pytest.mark.parametrize("floors", [floors_by_ranking, floors_by_search])
@pytest.mark.parametrize("sharpness", [0.1, 4])
def test_floors_agree_with_a_full_sort(floors, sharpness):
    limits = [(0, 1), (1, 1), (700, 1), (0, 0.95), (0, 0), (50, 0.6), (5, 0.999)]
    weights = (sharpness * torch.randn(len(limits), 5000, generator=torch.manual_seed(0))).softmax(
        1
    )
    top_k, top_p = torch.tensor(limits, device=KERNEL_DEVICE).split(1, dim=1)
    got = floors(weights.to(KERNEL_DEVICE), top_k, top_p).cpu()
    for row, floor, (k, p) in zip(weights, got, limits, strict=True):
        best = row.double().sort(descending=True).values[: k or None]
        expected = len(best) if p == 1 else (best.cumsum(0) < p * best.sum()).sum() + 1
        assert (row >= floor).sum() == expected


def operations(batch):
    names, logits = [], torch.randn(len(batch), 300)

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.append(function.__name__)
            return function(*args, **kwargs or {})

    sampler = new_sampler(*logits.shape, floors=lambda weights, top_k, top_p: top_p * 0)
    rows = [draw(**fields) for fields in batch]
    sample(logits, rows, sampler)
    with Recorder():
        sample(logits, rows, sampler)
    return names


def test_work_does_not_grow_with_the_batch_and_one_transfer_ends_it():
    names = operations(MIXED)
    assert names == operations(MIXED * 4)
    waiting = ("tolist", "item", "cpu", "__bool__", "sort")
    assert [name for name in names if name in waiting] == ["tolist"]
