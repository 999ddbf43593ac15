"""Traffic that changes over a run."""

from itertools import islice
from random import Random

import pytest

from benchmark.workloads.registry import make_workload
from benchmark.workloads.shapes import SHAPES, TimeWarp
from prefixgate.cli import main


@pytest.mark.parametrize("shape", SHAPES)
def test_arrivals_follow_the_shape(shape):
    times = list(map(TimeWarp(shape, 320), (n / 100 for n in range(32_000))))
    assert times == sorted(times)
    for second in (12, 35, 158, 301):
        arrived = sum(second <= time < second + 1 for time in times)
        assert arrived == pytest.approx(100 * SHAPES[shape]((second + 0.5) / 320), abs=1.5)


@pytest.mark.parametrize("spec", ["hot-prefix:", "documents:count=1,", "chat:systems=1,"])
def test_topics_change(spec):
    sessions = islice(make_workload(spec + "change_every=3").sessions(Random(0)), 6)
    keys = [session.turns[0].prompt[0].key for session in sessions]
    assert keys == [keys[0]] * 3 + [keys[3]] * 3 and keys[0] != keys[3]


def test_a_shape_needs_a_rate_and_a_duration(capsys):
    assert main(["simulate", "--workload", "agents", "--shape", "ramp"])
    assert "--shape ramp needs a --rate and a --duration" in capsys.readouterr().err
