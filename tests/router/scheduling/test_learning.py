"""What a pool learns from its traffic, beside what simulated workers really take."""

from random import Random

import pytest

from benchmark.simulator.conditions import Setup
from benchmark.simulator.simulation import Simulation
from benchmark.workloads.model import Load
from benchmark.workloads.registry import make_workload
from router.policies import POLICIES
from router.scheduling.cost import CostEstimator, CostModel, Effort, SpeedSample
from router.scheduling.reuse import Reuse
from tests.router.fleet_model import prompt
from worker.runners.emulated.timing import Profile


def teach(estimator, slowness, samples):
    true = CostModel(27e-6 * slowness, 1e-9 * slowness, 7e-3 * slowness, 47e-9 * slowness)
    draw = Random(0)
    for _ in range(samples):
        tokens, context = draw.randrange(100, 80_000), draw.randrange(400_000)
        estimator.learn(SpeedSample(Effort.of_prefill(0, tokens), true.prefill(0, tokens)))
        estimator.learn(
            SpeedSample(Effort(0, 0, 100, 100 * context), 100 * true.step_time(context))
        )
    return true


@pytest.mark.parametrize("slowness", [0.2, 1, 100])
def test_a_workers_speed_is_learned_whatever_it_is_and_followed_as_it_changes(slowness):
    estimator = CostEstimator()
    for factor, samples in [(1, 10), (4, 100)]:
        true, learned = teach(estimator, slowness * factor, samples), estimator.model
        assert learned.prefill(0, 30_000) == pytest.approx(true.prefill(0, 30_000), rel=0.1)
        assert learned.step_time(200_000) == pytest.approx(true.step_time(200_000), rel=0.1)


def test_one_fluke_barely_moves_the_estimate():
    estimator = CostEstimator()
    true = teach(estimator, 1, 50)
    estimator.learn(SpeedSample(Effort.of_prefill(0, 10_000), 1e-4))  # A hit that nobody foresaw.
    estimator.learn(SpeedSample(Effort.of_prefill(0, 10_000), 600))
    assert estimator.known_prefill(10_000) == pytest.approx(true.prefill(0, 10_000), rel=0.1)


def test_a_short_prefill_does_not_price_a_long_hit():
    estimator = CostEstimator()
    estimator.learn(SpeedSample(Effort(20, 200, 1), 0.01))
    assert estimator.known_prefill(50_000) == 0


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(("speed", "policy"), [(0.1, "prefix"), (3, "prefix"), (1, "lmetric")])
@pytest.mark.parametrize(
    ("workload", "rate", "hit"),
    [
        ("chat", 2, 1000),
        ("chat", 12, 1000),
        ("agents", 0.5, 30_000),
        ("agents", 3, 30_000),
        ("documents", 0.3, 24_000),
        ("documents", 1.5, 24_000),
    ],
)
def test_prefill_is_priced_near_the_truth(workload, rate, hit, speed, policy, streamed):
    profile = Profile().faster(speed)
    setup = Setup(workers=2, profile=profile, duration=200 / speed, streamed=streamed)
    load = Load(rate=rate * speed)
    simulation = Simulation(make_workload(workload), POLICIES[policy], load, setup, 1)
    simulation.run()
    busiest = max(simulation.gateways.pools[0].targets, key=lambda t: t.estimator.samples)
    learned = busiest.estimator.known_prefill(hit)
    # Light traffic of short unstreamed prompts says too little, and then nothing is claimed.
    if learned or streamed or (workload, rate) != ("chat", 2):
        assert 0.8 < learned / profile.prefill_time(0, hit) < 1.45


def test_reuse_times_are_learned():
    reuse = Reuse()
    for second in range(1, 1000):
        reuse.asked(prompt(**{f"s{second}": 1000}).hashes, second)
        if second > 20 and second % 2:  # Half of them come back, once, after 20 s.
            reuse.asked(prompt(**{f"s{second - 20}": 1000}).hashes, second)
    assert reuse.chance(5) == pytest.approx(1 / 3, abs=0.05)
    assert reuse.chance(40) == 0
