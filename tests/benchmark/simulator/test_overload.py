"""The default policy past the knee, on a small simulated fleet."""

import pytest

from benchmark.simulator.conditions import Setup
from benchmark.simulator.experiment import Arm
from benchmark.simulator.simulation import Simulation
from benchmark.workloads.model import Load
from benchmark.workloads.registry import make_workload
from router.policies import POLICIES


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(
    ("workload", "load", "duration"),
    [("documents:count=75", Load(rate=12), 200), ("agents", Load(concurrency=30), 1000)],
)
def test_goodput_holds_up_where_the_baselines_collapses(workload, load, duration, streamed):
    setup = Setup(workers=2, duration=duration, warmup=duration / 3, streamed=streamed)
    ours, *theirs = (
        Arm(workload, policy, load, setup).run().summary.goodput
        for policy in ("prefix", "sglang-shipped", "dynamo-tuned", "llm-d-b")
    )
    assert ours > 1.5 * max(theirs)


def test_three_gateways_see_one_demand_and_keep_most_of_the_goodput():
    def run(gateways):
        setup = Setup(workers=2, duration=150, warmup=50, gateways=gateways)
        workload = make_workload("documents:count=75")
        simulation = Simulation(workload, POLICIES["prefix"], Load(rate=12), setup, 0)
        pressure, seen = simulation.gateways.pools[0].context.pressure, []
        simulation.clock.call_at(100, lambda: seen.append(pressure.overloaded))
        return simulation.summary().goodput, seen

    (one, alone), (three, shared) = run(1), run(3)
    assert alone == shared == [True] and three > 0.75 * one
