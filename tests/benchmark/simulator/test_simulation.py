import json
from dataclasses import replace

import pytest

from benchmark.simulator.conditions import Incident, Setup
from benchmark.simulator.experiment import Arm
from benchmark.simulator.simulation import NETWORK_DELAY, Simulation
from benchmark.workloads.model import Load, Part, Session, Turn, Workload
from benchmark.workloads.registry import make_workload
from prefixgate.cli import main
from router.policies import POLICIES
from worker.engine.scheduler import Scheduler
from worker.runners.emulated.timing import Profile

SMALL = Setup(workers=2, profile=Profile(cache_tokens=20_000), duration=60, warmup=10)


def records(workload, load, setup=SMALL, policy="lmetric"):
    return Simulation(workload, POLICIES[policy], load, setup, 0).run()


def conversations(count, turns):
    def sessions(random):
        for key in range(count):
            yield Session([Turn([Part("user", key, 6400 + key)], 65)] * turns)

    return Workload("made-up", sessions, turns, count=count)


def test_a_lone_conversation_takes_the_time_that_the_profile_says():
    first, second = records(conversations(1, 2), Load(concurrency=1))
    prefill = 6.5e-3 + 6400 * 19.8e-6 + 6400 * 3200 * 0.83e-9
    assert first.ttft == pytest.approx(NETWORK_DELAY + prefill)
    assert first.tpot == pytest.approx(6.5e-3 + 46e-9 * 6432.5)
    assert (second.prompt_tokens, second.cached_tokens) == (12_865, 6464)


def test_conversations_take_turns():
    sent = records(conversations(3, 2), Load(concurrency=1))
    assert [record.turn for record in sent] == [0, 0, 0, 1, 1, 1]
    assert [record.prompt_tokens for record in sent[:3]] == [6400, 6401, 6402]


def test_skipping_decode_steps_changes_nothing(monkeypatch):
    skipping = records(make_workload("chat"), Load(rate=12))
    monkeypatch.setattr(Scheduler, "_steady_steps", lambda self: 1)
    stepping = records(make_workload("chat"), Load(rate=12))
    assert [r.cached_tokens for r in skipping] == [r.cached_tokens for r in stepping]
    assert [r.ended for r in skipping] == pytest.approx([r.ended for r in stepping])


def test_a_seed_fixes_the_run():
    arm = Arm("chat", "prefix", Load(rate=8), SMALL)
    assert arm.run() == arm.run() != replace(arm, seed=1).run()


def test_hit_rates_rise_from_round_robin_to_affinity_to_an_unbounded_cache():
    setup = replace(SMALL, workers=4)
    arms = [
        Arm("chat", "round-robin", Load(rate=8), setup),
        Arm("chat", "prefix", Load(rate=8), setup),
        Arm("chat", "prefix", Load(rate=8), replace(setup, unbounded=True)),
    ]
    blind, affine, limit = (arm.run().summary.hit_rate for arm in arms)
    assert blind < affine < limit


@pytest.mark.parametrize(
    "condition",
    [
        {"gateways": 3},
        {"direct_share": 0.3},
        {"client_timeout": 0.5},
        {"streamed": False},
        {"exact_view": True},
        {"speeds": (1, 0.25)},
        {"step_noise": 0.3, "order": "prefix"},
        {"incidents": (Incident("fail", 5), Incident("join", 8), Incident("leave", 12))},
    ],
    ids=str,
)
def test_an_overloaded_run_ends_with_every_book_at_zero(condition):
    setup = replace(SMALL, duration=20, **condition)
    simulation = Simulation(make_workload("chat"), POLICIES["prefix"], Load(rate=60), setup, 0)
    sent = simulation.run()
    simulation.clock.run(simulation.clock.now + 5)
    assert {record.failure for record in sent} <= {None, "refused", "timed out", "cut short"}
    for scheduler in simulation.gateways.schedulers:
        assert not scheduler.queued
        for target in scheduler.targets.values():
            assert (target.load.requests, target.load.prefill, target.shelf.claimed) == (0, 0, 0)
    assert all(not w.scheduler.info().used_tokens for w in simulation.workers.values())


def test_the_command_finds_a_knee_for_a_policy_of_ones_own(tmp_path):
    out, policy = tmp_path / "out.json", "tests.documented_policy:Sticky"
    flags = f"--workload no-sharing --workers 1 --duration 40 --seeds 1 --knee --policy {policy}"
    assert main(["simulate", *flags.split(), "--json", str(out)]) == 0
    runs = json.loads(out.read_text())["runs"]
    half, knee, *_, double = (r["summary"] for r in runs if r["setup"]["cache"] != "unbounded")
    assert half["attainment"] >= knee["attainment"] >= 0.9 > double["attainment"]
