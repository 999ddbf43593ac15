from array import array
from collections import Counter
from random import Random
from types import SimpleNamespace

import pytest
import torch

from worker.parameters import Parameters
from worker.torch_runner.sampler import sample

LOGITS = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()


def draws(count, prompt=(0,), output=(), **fields):
    generation = SimpleNamespace(
        parameters=Parameters(**fields),
        random=Random(0),
        tokens=array("I", [*prompt, *output]),
        output=list(output),
        output_tokens=len(output),
        stop_tokens={1},
    )
    return [drawn.token for drawn in sample(LOGITS.expand(count, -1), [generation] * count)]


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
