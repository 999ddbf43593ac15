"""The default policy past the knee, on a small simulated fleet."""

import pytest

from benchmark.simulator.conditions import Setup
from benchmark.simulator.experiment import Arm
from benchmark.workloads.model import Load


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(
    ("workload", "load", "duration"),
    [("documents:count=75", Load(rate=9), 200), ("agents", Load(concurrency=28), 1000)],
)
def test_goodput_holds_up_where_the_baselines_collapses(workload, load, duration, streamed):
    setup = Setup(workers=2, duration=duration, warmup=duration / 3, streamed=streamed)
    ours, *theirs = (
        Arm(workload, policy, load, setup).run().summary.goodput
        for policy in ("prefix", "sglang-shipped", "dynamo-tuned", "llm-d-b")
    )
    assert ours > 1.5 * max(theirs)
