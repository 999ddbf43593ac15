"""Tiers, links and roles under the default policy."""

from dataclasses import replace

import pytest

from benchmark.simulator.conditions import Incident, Setup
from benchmark.workloads.model import Load
from benchmark.workloads.registry import make_workload
from tests.benchmark.simulator.test_ordinary_traffic import simulate
from tests.worker.support import audit
from worker.runners.emulated.timing import Profile

OURS = Setup(workers=4, profile=Profile(step_tokens=2048), order="prefix", duration=240, warmup=60)
SESSIONS = make_workload("chat:turns=12,system=100,user=4000,output=100,think=8")


def computed(setup, load=Load(concurrency=20)):  # noqa: B008
    simulation = simulate(SESSIONS, load, setup)
    records = [record for record in simulation.run() if record.due < setup.duration]
    for worker in simulation.workers.values():
        audit(worker.scheduler)
        assert not worker.scheduler.transfers.open
    lost = [record for record in records if record.failure]
    assert len(lost) <= sum(kind == "fail" for kind, _ in setup.incidents) * 20
    return sum(r.prompt_tokens - r.cached_tokens for r in records if not r.failure)


def test_replacing_every_worker_recomputes_little_where_there_are_links():
    rollout = replace(OURS, incidents=tuple(Incident("replace", 80 + 30 * n) for n in range(4)))
    undisturbed = computed(OURS)
    without, over_links = computed(rollout), computed(replace(rollout, link_bandwidth=25))
    assert over_links - undisturbed < (without - undisturbed) / 5


def test_a_slow_link_is_tried_and_then_left_alone():
    def pulled(bandwidth):
        setup = replace(OURS, link_bandwidth=bandwidth)
        simulation = simulate(SESSIONS, Load(concurrency=70), setup)
        simulation.run()
        return sum(w.scheduler.transfers.received_pages for w in simulation.workers.values())

    assert 0 < pulled(0.5) < pulled(25) / 10


@pytest.mark.parametrize("incidents", [(), (Incident("fail", 100),)])
def test_prefill_workers_spare_the_decoders_long_prompts(incidents):
    setup = replace(OURS, link_bandwidth=25, prefill_workers=2, incidents=incidents)
    simulation = simulate(make_workload("documents:count=5000,exponent=0"), Load(rate=1), setup)
    assert not simulation.summary().failures.keys() - {"cut short"}
    prefilled = [worker.scheduler.prefilled_tokens for worker in simulation.workers.values()]
    assert sum(prefilled[2:]) < sum(prefilled[:2]) / 5


def test_warm_requests_no_longer_wait_for_long_prefills():
    def warm_p99(setup):
        summary = simulate(make_workload("documents:count=150"), Load(rate=9), setup).summary()
        return summary.warm_ttft.p99

    assert warm_p99(OURS) < warm_p99(replace(OURS, order="arrival", profile=Profile())) / 3


def test_a_cold_start_with_roles_does_not_flood_a_link_of_unknown_speed():
    documents = make_workload("documents:count=2,document=28000,question=300,output=11")
    setup = replace(OURS, workers=12, prefill_workers=4, link_bandwidth=2, duration=20, warmup=10)
    assert simulate(documents, Load(100), setup).summary().ttft.p99 < 2
