"""The estimate of prefill time saved, beside what simulated workers would really have taken."""

import asyncio
from collections import defaultdict

import pytest

from benchmark.simulator.conditions import Setup
from benchmark.simulator.simulation import Simulation
from benchmark.workloads.model import Load
from benchmark.workloads.registry import make_workload
from router.accounting.savings import MEMORY, PrefillSpeed
from router.policies.prefix.policy import PrefixPolicy
from tests.mocks import MockWorker, chat, gateway, usage
from tests.records import logged
from tests.router.callers import LONG, emulated
from tests.support import MODEL
from worker.runners.emulated.timing import Profile


@pytest.mark.parametrize("speed", [0.1, 3])
@pytest.mark.parametrize(
    ("workload", "rate"),
    [
        ("chat", 2),
        ("chat", 12),
        ("agents", 0.5),
        ("agents", 3),
        ("documents", 0.3),
        ("documents", 1.5),
    ],
)
def test_the_estimate_is_near_the_truth_at_any_speed_and_load(workload, rate, speed):
    profile, speeds, savings = Profile().faster(speed), defaultdict(PrefillSpeed), []

    class Watched(PrefixPolicy):
        def ended(self, job, placement, counts):
            super().ended(job, placement, counts)
            known = speeds[placement.target]
            known.note(counts.prompt - counts.cached, placement.first_token - placement.started)
            savings.append((known.time_for(counts.cached), profile.prefill_time(0, counts.cached)))

    setup = Setup(workers=2, profile=profile, duration=200 / speed)
    Simulation(make_workload(workload), Watched, Load(rate=rate * speed), setup, 1).run()
    estimated, true = map(sum, zip(*savings, strict=True))
    assert 0.8 < estimated / true < 1.4


def test_a_short_prefill_does_not_price_a_long_hit():
    speed = PrefillSpeed()
    speed.note(20, 0.01)
    assert (speed.time_for(32), speed.time_for(50_000)) == (0.016, 0)
    speed.note(1000, 0.04)
    assert speed.time_for(50_000) == pytest.approx(2)


def test_a_fluke_fades():
    speed = PrefillSpeed()
    speed.note(10_000, 0)
    speed.note(10_000, 0.1)  # A hit that nobody reported.
    for _ in range(MEMORY // 10_000 * 2):
        speed.note(10_000, 0.5)
    assert speed.time_for(10_000) == pytest.approx(0.5)


@pytest.mark.parametrize("policy", ["prefix", "round-robin"])
async def test_the_first_hit_is_priced_by_the_miss_before_it(tmp_path, policy):
    settings = {"usage": {"folder": str(tmp_path)}, "policy": policy, "tokenizer": MODEL}
    async with (
        emulated(profile=Profile(prefill_token=4e-4)) as url,
        gateway({"url": url}, **settings) as front,
    ):
        for _ in range(2):
            await front.post(chat(LONG, max_tokens=2))
    miss, hit = logged(tmp_path)
    computed = miss["prompt_tokens"] - miss["cached_tokens"]
    assert 4e-4 < hit["prefill_saved"] / hit["cached_tokens"] < miss["ttft"] / computed


async def test_a_wait_that_the_worker_reports_is_not_priced_as_prefill(tmp_path):
    async def after_a_wait(request, body):
        await asyncio.sleep(0.06)
        return await worker.answer(request, body)

    async with MockWorker(after_a_wait) as worker:
        worker.usage = usage(3000, 2000) | {"queue_time": 0.05, "prefill_time": 0.01}
        async with gateway(worker, usage={"folder": str(tmp_path)}) as front:
            await front.post(chat(LONG))
    assert logged(tmp_path)[0]["prefill_saved"] == 0.02
