from collections import Counter

import pytest

from router.scheduling.cost import CostModel
from router.scheduling.job import Counts
from router.tokenizer.prompt import Prompt
from tests.router.fleet_model import Rig, prompt, unique

STICKY = "tests.documented_policy:Sticky"


def busy(**queue):
    rig = Rig("dynamo-queue", "A", **queue)
    return rig, rig.submit(prompt(x=9000))


def test_a_full_queue_refuses_with_429():
    rig, _ = busy(max_requests=2, max_bytes=100)
    jobs = [rig.submit(prompt(y=100), size=size) for size in (60, 60, 10, 10)]
    assert [job.refusal and job.refusal.status for job in jobs] == [None, 429, None, 429]
    assert jobs[1].refusal.retry_after


def test_a_request_that_waits_too_long_gets_503():
    rig, _ = busy(timeout=10)
    job = rig.submit(prompt(y=100))
    rig.now = 10
    rig.scheduler.tick()
    assert (job.refusal.status, job.refusal.code) == (503, "queue_timeout")


def test_a_cancelled_request_never_starts_and_priorities_go_first():
    rig, running = busy()
    cancelled = rig.submit(prompt(y=9000), priority=2)
    short, urgent = rig.submit(prompt(z=100)), rig.submit(prompt(w=9000), priority=1)
    rig.finish(cancelled, None)
    rig.first_token(running)
    assert urgent.reservation and short.waiting and not cancelled.reservation


def test_waiting_requests_are_refused_when_their_last_worker_goes():
    rig, _ = busy()
    job = rig.submit(prompt(y=100))
    rig.keep_in_service("")
    assert job.refusal.code == "no_worker"


EVERY_KIND = pytest.mark.parametrize("policy", ["prefix", "dynamo-queue", STICKY])


def blocked(policy, **queue):
    """One worker, which a request fills so that no policy starts another."""
    rig = Rig(policy, "A", cache_tokens=20_000, **queue)
    return rig, rig.submit(unique(19_500))


@EVERY_KIND
def test_a_full_queue_refuses_the_lowest_priority(policy):
    rig, _ = blocked(policy, max_requests=3)
    sent = [rig.submit(unique(6000), priority=priority) for priority in (0, -50, 0, 99)]
    assert [each.refusal and each.refusal.status for each in sent] == [None, 429, None, None]


@EVERY_KIND
def test_a_full_queue_refuses_the_tenant_that_fills_it(policy):
    rig, _ = blocked(policy, max_requests=5)
    loud = [rig.submit(unique(6000), tenant="loud") for _ in range(5)]
    assert rig.submit(unique(6000), tenant="quiet").waiting
    assert [each.refusal.status for each in loud if each.refusal] == [429]


@EVERY_KIND
def test_tenants_share_equally_however_many_requests_each_sends(policy):
    rig, running = blocked(policy)
    for tenant, count in [("loud", 100), ("quiet", 10)]:
        for _ in range(count):
            rig.submit(unique(17_000), tenant=tenant)
    served = Counter()
    for _ in range(20):
        rig.finish(running, None)
        [running] = [each for each in rig.sent if each.reservation in rig.pool.running]
        served[running.job.tenant] += 1
    assert served["quiet"] == 10


@EVERY_KIND
def test_work_that_waits_is_estimated(policy):
    rig, _ = blocked(policy)
    before = sum(each.seconds for each in rig.pool.open_work())
    rig.submit(unique(19_500))
    # The default policy also counts the time for which a request would fill the cache.
    assert (
        1.85
        < sum(each.seconds for each in rig.pool.open_work()) / before
        < (4 if policy == "prefix" else 2.15)
    )


@pytest.mark.parametrize(
    ("again", "tenant", "waited"),
    [(prompt(x=6000), "a", 20), (prompt(x=6000), "b", 0), (Prompt(6000, b""), "a", 0)],
)
def test_only_the_same_tenants_same_prompt_keeps_its_waiting_time(again, tenant, waited):
    rig, _ = blocked("prefix")
    first = rig.submit(again, tenant="a")
    rig.now += 20
    rig.finish(first, None)
    assert rig.now - rig.submit(again, tenant=tenant).entry.since == waited


@EVERY_KIND
def test_a_pinned_request_never_goes_to_a_drained_worker_or_to_another(policy):
    rig = Rig(policy, "AB", cache_tokens=20_000)
    home = {"home": rig.targets["A"], "pinned": True}
    rig.submit(unique(19_500), **home)
    pinned = rig.submit(unique(6000), **home)
    assert pinned.waiting
    rig.keep_in_service("B")
    assert pinned.refusal.code == rig.submit(unique(6000), **home).refusal.code == "no_worker"


@EVERY_KIND
def test_a_tick_looks_at_a_few_requests_however_many_are_pinned(policy, monkeypatch):
    rig, _ = blocked(policy)
    for _ in range(1000):
        rig.submit(unique(6000), home=rig.targets["A"], pinned=True)
    decide, asked = rig.pool.policy.decide, []
    monkeypatch.setattr(rig.pool.policy, "decide", lambda *a: asked.append(a) or decide(*a))
    rig.wait(0.05)
    assert 0 < len(asked) <= 3


def test_one_models_overload_and_speed_are_its_own():
    rig = Rig("prefix", "A", cache_tokens=20_000)
    for _ in range(100):
        sent = rig.submit(unique(6000))
        rig.now += 10
        rig.first_token(sent)
        rig.finish(sent, Counts(6000, 0, 1))
    for _ in range(100):
        rig.submit(unique(500))
        rig.wait(0.05)
    overloaded, other = rig.pool.context, rig.scheduler.pool("other")
    other.set_members({"other": [newcomer := rig.scheduler.add_target("B")]})
    assert overloaded.pressure.overloaded and overloaded.learned.typical.prefill(0, 6000) > 8
    assert not other.context.pressure.overloaded and newcomer.cost == CostModel()
    rig.now += 3600
    rig.submit(unique(100))
    assert not overloaded.pressure.overloaded


def test_finishing_twice_changes_nothing():
    rig, job = busy()
    for _ in range(2):
        rig.finish(job, Counts(9000, 0, 10))
    load = rig.targets["A"].load
    assert (load.requests, load.prefill, load.context) == (0, 0, 0)


def warm_ten():
    rig = Rig("least-load", "A")
    prompts = [prompt(**{chr(97 + n): 2000}) for n in range(10)]
    for rig.now, each in enumerate(prompts):
        rig.serve(each, cached=0)
    rig.now += 1
    return rig, prompts


def test_two_misses_show_that_everything_older_is_gone():
    rig, prompts = warm_ten()
    rig.serve(prompts[7], cached=0)
    assert rig.held_by("A", prompts[0]) == 2000
    rig.serve(prompts[5], cached=0)
    assert [rig.held_by("A", each) > 0 for each in prompts] == [False] * 5 + [True] * 5


def test_a_flush_is_found_even_if_the_oldest_prefixes_return_first():
    rig, prompts = warm_ten()
    stale = 0
    for each in prompts:
        stale += rig.held_by("A", each) > 0
        rig.now += 1
        rig.serve(each, cached=0)
    assert stale == 4 and all(rig.held_by("A", each) for each in prompts)


def test_misses_of_old_prefixes_between_hits_of_newer_ones_are_no_flush():
    rig, prompts = warm_ten()
    for old, newer in zip(prompts[:4], prompts[6:], strict=True):
        rig.serve(old, cached=0)
        rig.serve(newer, cached=1900)
    assert all(rig.held_by("A", each) for each in prompts[4:])


def test_an_unknown_count_or_a_lone_miss_evicts_nothing():
    rig, prompts = warm_ten()
    for index, cached in [(9, None), (8, None), (7, 0), (3, 1900), (6, 0)]:
        rig.serve(prompts[index], cached=cached)
    assert all(rig.held_by("A", each) for each in prompts)
