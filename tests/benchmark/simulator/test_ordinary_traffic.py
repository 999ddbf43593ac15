"""The default policy beside the simple ones, at loads that a simple one serves well."""

import json
import shlex
from itertools import count

import msgspec
import pytest

from benchmark.simulator.conditions import Incident, Setup
from benchmark.simulator.experiment import Arm
from benchmark.simulator.scenarios import draw_scenario
from benchmark.simulator.search import RIVALS, Result, Score, try_scenario
from benchmark.simulator.simulation import Simulation
from benchmark.workloads.model import Load, Part, Session, Turn, Workload
from benchmark.workloads.registry import make_workload
from prefixgate.cli import main
from router.policies import POLICIES
from worker.runners.emulated.profiles import PROFILES
from worker.runners.emulated.timing import Profile


def simulate(workload, load, setup, policy="prefix"):
    return Simulation(workload, POLICIES[policy], load, setup, 0)


def assert_holds_its_own(workload, load, setup):
    summaries = {n: simulate(workload, load, setup, n).summary() for n in ("prefix", *RIVALS)}
    assert Result(None, {n: Score.of(s) for n, s in summaries.items()}).loss("prefix") is None
    assert not summaries["prefix"].failures
    return summaries["prefix"]


def timed(requests):
    """A workload of (second, parts, output tokens), for a rate of 1."""
    sessions = [Session([Turn(parts, output)], at) for at, parts, output in sorted(requests)]
    return Workload("timed", lambda _: iter(sessions), count=len(sessions))


def test_a_long_prefix_that_turns_hot_spreads():
    def ask(number):
        return [Part("system", 0, 61_440), Part("user", number, 2048)]

    requests = [(0, ask(1), 1)] + [(30 + n / 8, ask(2 + n), 1) for n in range(8 * 180)]
    setup = Setup(workers=4, duration=200, warmup=60)
    assert assert_holds_its_own(timed(requests), Load(rate=1), setup).ttft.mean < 0.3


def test_a_ramp_on_slow_gpus_is_served_in_time():
    workload = make_workload("hot-prefix:shared=12288,own=512,output=200")
    setup = Setup(profile=PROFILES["a10g-8b-estimate"], duration=400, warmup=100)
    assert assert_holds_its_own(workload, Load(rate=3.7, shape="ramp"), setup).attainment > 0.9


def test_a_hot_prefix_that_changes_spreads_each_time():
    workload = make_workload("hot-prefix:shared=16384,own=2048,output=20,change_every=1500")
    profile = Profile(
        step=15e-3,
        context_token=35e-9,
        prefill_token=65e-6,
        attention=1.04e-9,
        cache_tokens=500_000,
    )
    setup = Setup(profile=profile, duration=140, warmup=20)
    assert assert_holds_its_own(workload, Load(rate=32), setup).end_to_end.mean < 2


def test_prompts_that_fill_a_cache_are_served_among_light_chat():
    keys = count()
    chats = [(n / 2, [Part("user", next(keys), 800)], 300) for n in range(800)]
    long = [(20.1 + 5 * n, [Part("user", next(keys), 123_000)], 100) for n in range(10)]
    setup = Setup(workers=2, profile=Profile(cache_tokens=131_072), duration=390, warmup=0)
    assert_holds_its_own(timed(chats + long), Load(rate=1), setup)


@pytest.mark.parametrize("streamed", [True, False])
def test_a_prefix_too_long_for_the_ttft_target_uses_every_worker(streamed):
    workload = make_workload("hot-prefix:shared=30000,own=500,output=50")
    setup = Setup(
        workers=4, profile=Profile().faster(0.1), duration=200, streamed=streamed, warmup=50
    )
    assert_holds_its_own(workload, Load(rate=3.5), setup)


def test_a_burst_of_first_tokens_does_not_make_a_worker_look_fast():
    workload = make_workload("hot-prefix:shared=7427,own=92,output=1")
    setup = Setup(workers=6, profile=PROFILES["a10g-8b-estimate"], duration=30, warmup=15)
    assert simulate(workload, Load(rate=100), setup).summary().end_to_end.mean < 0.2


def test_a_fleet_that_just_keeps_up_refuses_nothing():
    summary = draw_scenario(38).arm("prefix").run().summary
    assert not summary.failures and summary.end_to_end.mean < 15


def test_just_past_the_knee_agents_wait_less_than_under_sglangs_rule():
    setup = Setup(workers=4, duration=2400, warmup=600)
    ours, theirs = (
        Arm("agents", policy, Load(concurrency=30), setup).run().summary
        for policy in ("prefix", "sglang-shipped")
    )
    assert theirs.attainment < 0.9 and ours.goodput > theirs.goodput
    assert ours.ttft.mean < theirs.ttft.mean and ours.ttft.p99 < 1.15 * theirs.ttft.p99


def test_at_the_knee_flatter_documents_are_served_as_well_as_on_an_exact_view():
    def summary(policy, exact):
        setup = Setup(workers=4, duration=400, warmup=150, exact_view=exact)
        return Arm("documents:count=150,exponent=0.8", policy, Load(rate=8), setup).run().summary

    ours, theirs = summary("prefix", False), summary("llm-d-a", True)
    assert 0.8 < theirs.attainment < 0.97 and ours.goodput > 0.98 * theirs.goodput


def share_of(simulation, worker, since):
    served = [record.worker for record in simulation.run() if record.due > since]
    return served.count(worker) / len(served)


def test_a_new_worker_fills():
    setup = Setup(workers=3, duration=120, incidents=(Incident("join", 60),))
    assert share_of(simulate(make_workload("hot-prefix"), Load(rate=15), setup), "w3", 80) > 0.2


def test_a_slow_worker_gets_less_and_gets_it_back_when_it_recovers():
    def share(*incidents):
        setup = Setup(workers=4, duration=300, incidents=incidents)
        return share_of(simulate(make_workload("no-sharing"), Load(rate=8), setup), "w0", 220)

    slow = Incident("slow", 30)
    assert share(slow) < 0.1 and share(slow, Incident("recover", 120)) > 0.15


def test_an_engines_limit_on_running_requests_is_found():
    setup = Setup(workers=2, profile=Profile(max_running=8), duration=60)
    simulation = simulate(make_workload("no-sharing"), Load(rate=10), setup)
    simulation.driver.start()
    simulation.clock.run(50)
    assert all(8 <= target.slots.value <= 9 for target in simulation.gateways.pools[0].targets)


@pytest.mark.parametrize("seed", range(2008, 2016))
def test_a_random_scenario_is_not_lost(seed):
    result = try_scenario(["prefix"], seed)
    assert result.loss("prefix") is None, result.scenario.command(["prefix", *RIVALS])


@pytest.mark.parametrize("seed", [1011, 1101, 1237])
def test_a_scenarios_command_repeats_it(seed, tmp_path):
    scenario, out = draw_scenario(seed), tmp_path / "out.json"
    assert main([*shlex.split(scenario.command(["lmetric"]))[1:], "--json", str(out)]) == 0
    repeated = json.loads(out.read_text())["runs"][0]["summary"]
    assert repeated == json.loads(msgspec.json.encode(scenario.arm("lmetric").run().summary))
