"""The default policy's choices, one situation at a time."""

from collections import Counter
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.policies.prefix.pace import Effort, Pace
from router.policies.prefix.reuse import Reuse
from router.scheduling.job import Counts
from router.scheduling.ledger import Gauges
from tests.mocks import MockWorker, chat, gateway
from tests.router.fleet_model import Desk, prompt, unique


def test_a_hot_prefix_spreads_over_the_workers():
    desk = Desk("prefix", "AB", max_wait=0)
    jobs = [desk.submit(prompt(hot=2500, **{f"own{n}": 7000})) for n in range(36)]
    assert min(Counter(job.placement.target.name for job in jobs).values()) >= 16


def test_an_overloaded_holder_rules_out_only_itself():
    desk = Desk("prefix")
    for name in "AB":
        desk.serve(prompt(doc=8000), only=name)
    for name, requests in {"A": 40, "B": 3, "C": 2}.items():
        desk.load(name, requests, context=requests * 9000)
    assert desk.serve(prompt(doc=8000, q=1000)) == "B"


def test_conversations_under_one_system_prompt_spread_out_and_then_stay():
    desk = Desk("prefix")
    for name in "ABC":
        desk.serve(prompt(system=10_000), only=name)
    turns = [
        [desk.serve(prompt(system=10_000, **{f"chat{n}": 300 * turn})) for n in range(20)]
        for turn in range(1, 7)
    ]
    assert turns == [turns[0]] * 6
    assert set(turns[0]) == set("ABC")


def test_a_miss_goes_to_the_idle_worker_however_full_its_cache():
    desk = Desk("prefix", "AB")
    desk.serve(prompt(old=400_000), only="B")
    desk.load("A", 30, context=150_000)
    assert desk.serve(unique(2000)) == "B"


def test_unrelated_prompts_use_every_idle_worker():
    desk = Desk("prefix", "ABCD")
    used = {desk.serve(prompt(opening=100, **{f"own{n}": 2000})) for n in range(100)}
    assert used == set("ABCD")


def test_the_first_worker_to_prove_fast_does_not_keep_all_the_traffic():
    desk, used = Desk("prefix", "ABCD"), Counter()
    for _ in range(100):
        job = desk.submit(unique(2000))
        used[job.placement.target.name] += 1
        desk.now += 0.02
        desk.scheduler.first_token(job)
        desk.now += 0.3
        desk.scheduler.finish(job, Counts(2000, 0, 100))
    assert len(used) == 4 and min(used.values()) >= 10


def test_requests_that_share_a_cold_prefix_wait_for_one_prefill():
    desk = Desk("prefix")
    jobs = [desk.submit(prompt(doc=30_000, **{f"q{n}": 100})) for n in range(4)]
    desk.wait(1.9)
    assert len({job.placement.target for job in jobs}) == 1


def test_a_hit_in_host_memory_beats_a_miss_but_not_a_hit_on_the_device():
    desk = Desk("prefix", cache_tokens=400_000)
    for target in desk.pool:
        target.shelf.lower = 3000
    for name in "AB":
        desk.serve(prompt(doc=50_000), only=name)
    desk.now += 5
    desk.serve(unique(99_000), only="B")
    desk.now += 5
    desk.load("A", 1, context=10_000)
    assert desk.serve(prompt(doc=50_000, q=100)) == "A"
    assert desk.serve(prompt(doc=50_000, r=100), only="BC") == "B"


def test_direct_traffic_is_seen_through_the_gauges():
    desk = Desk("prefix", "AB")
    desk.scheduler.observe(desk.targets["A"], Gauges(running=50, waiting=20, cache_use=0.9))
    assert {desk.serve(unique(2000)) for _ in range(10)} == {"B"}


def saturated(**queue):
    """One worker, whose cache a running request fills."""
    desk = Desk("prefix", "A", cache_tokens=10_000, **queue)
    blocker = desk.submit(unique(9700))
    desk.scheduler.first_token(blocker)
    return desk, blocker


def serve_in_turn(desk, running, count):
    """Finish each request as it starts, and list them. Each fills the cache, so they run alone."""
    order = []
    for _ in range(count):
        waiting = list(desk.scheduler.held)
        desk.wait(0.05)
        desk.scheduler.finish(running, Counts(running.prompt.tokens, 0, 1))
        [running] = [job for job in waiting if job.placement]
        order.append(running)
    return order


def test_the_cheapest_starts_first_but_priority_before_that():
    desk, blocker = saturated()
    long, short = desk.submit(unique(9000)), desk.submit(unique(6000))
    urgent = desk.submit(unique(9500), priority=1)
    assert serve_in_turn(desk, blocker, 3) == [urgent, short, long]


def test_max_wait_zero_holds_nothing():
    desk, _ = saturated(max_wait=0)
    assert desk.submit(unique(9000)).placement


def test_tenants_share_equally_however_many_requests_each_sends():
    desk, blocker = saturated()
    for tenant, count in [("loud", 100), ("quiet", 10)]:
        for _ in range(count):
            desk.submit(unique(6000), tenant=tenant)
    served = Counter(job.tenant for job in serve_in_turn(desk, blocker, 20))
    assert 9 <= served["quiet"] <= 10


def test_a_full_queue_sheds_from_the_tenant_that_fills_it():
    desk, _ = saturated(max_requests=5)
    loud = [desk.submit(unique(6000), tenant="loud") for _ in range(5)]
    quiet = desk.submit(unique(6000), tenant="quiet")
    assert quiet.held
    assert [job.refusal.status for job in loud if job.refusal] == [429]


def test_a_long_request_is_not_starved_by_a_stream_of_short_ones():
    desk, running = saturated(max_wait=5)
    long = desk.submit(unique(9500))
    while running is not long:
        desk.submit(unique(5000))
        [running] = serve_in_turn(desk, running, 1)
    assert 5 <= desk.now < 6
    assert long.placement.reason == "overdue"


def thrashing():
    """Three live sessions fill the cache, and requests have been missing their targets."""
    desk = Desk("prefix", "A", cache_tokens=125_000)
    for _ in range(40):
        for name in "xyz":
            desk.serve(prompt(**{name: 40_000}))
            desk.now += 3
    desk.load("A", requests=1)
    desk.scheduler.policy.pressure.on, desk.scheduler.policy.pressure.misses = True, 0.5
    return desk


def test_under_pressure_a_cold_request_waits_while_live_sessions_go_on():
    desk = thrashing()
    cold = desk.submit(unique(60_000))
    for _ in range(8):
        for name in "xyz":
            assert desk.held_by("A", prompt(**{name: 40_000})) == 40_000
            desk.serve(prompt(**{name: 40_000}))
            desk.wait(2)
    assert cold.held
    desk.wait(2.1)
    assert cold.placement.reason == "overdue"


def test_a_client_that_times_out_and_retries_keeps_its_place():
    desk, cold = thrashing(), unique(60_000)
    first = desk.submit(cold)
    desk.now += 45
    desk.scheduler.finish(first, None)
    assert desk.submit(cold).waited(desk.now) == 45


def test_an_idle_fleet_holds_nothing_even_under_pressure():
    desk = thrashing()
    desk.load("A", requests=-1)
    assert desk.submit(unique(60_000)).placement


def test_those_waiting_for_a_worker_that_leaves_go_elsewhere():
    desk = Desk("prefix", "AB")
    desk.submit(prompt(doc=100_000), only="A")
    job = desk.submit(prompt(doc=100_000, q=100))
    assert job.held
    job.targets.remove(desk.targets["A"])
    desk.wait(1)
    assert job.placement.target.name == "B"


@settings(max_examples=150)
@given(st.data())
def test_every_request_is_decided_and_nothing_is_left_behind(data):
    desk, jobs = Desk("prefix", "AB", cache_tokens=30_000, max_wait=3, max_requests=6), []
    policy = desk.scheduler.policy
    policy.pressure.on, policy.pressure.misses = data.draw(st.sampled_from([(False, 0), (True, 1)]))
    for _ in range(data.draw(st.integers(1, 40))):
        action = data.draw(st.sampled_from(["submit", "submit", "wait", "first", "end", "cancel"]))
        job = data.draw(st.sampled_from(jobs)) if jobs else None
        if action == "submit":
            sizes = data.draw(st.dictionaries(st.sampled_from("abc"), st.integers(1, 14_000)))
            tenant, priority = data.draw(st.sampled_from("tu")), data.draw(st.integers(0, 1))
            jobs.append(desk.submit(prompt(**sizes), tenant=tenant, priority=priority))
        elif action == "wait":
            desk.wait(data.draw(st.sampled_from([0.1, 2])))
        elif job and action == "first" and job.placement and job.placement.first_token is None:
            desk.scheduler.first_token(job)
        elif job:
            desk.scheduler.finish(job, Counts(job.prompt.tokens, 0, 9) if action == "end" else None)
    for _ in range(50):
        for job in jobs:
            if job.placement:
                desk.scheduler.finish(job, None)
        desk.wait(0.1)
    assert not desk.scheduler.held and not policy._held.waiters and not policy._held.rooms()
    assert all(abs(worker.queued) < 1e-6 for worker in policy.model.workers.values())
    assert not any(job.refusal and job.refusal.status == 503 for job in jobs)


@pytest.mark.parametrize("slowness", [0.2, 1, 100])
def test_a_workers_speed_is_learned_whatever_it_is(slowness):
    true = Pace(27e-6 * slowness, 1e-9 * slowness, 7e-3 * slowness, 47e-9 * slowness)
    learned, draw = Pace(), Random(0)
    for _ in range(2000):
        tokens, context = draw.randrange(100, 80_000), draw.randrange(400_000)
        learned.learn(Effort(tokens, tokens**2 / 2, 0, 0), true.prefill(0, tokens))
        learned.learn(Effort(0, 0, 100, 100 * context), 100 * true.step_time(context))
    assert learned.prefill(0, 30_000) == pytest.approx(true.prefill(0, 30_000), rel=0.1)
    assert learned.step_time(200_000) == pytest.approx(true.step_time(200_000), rel=0.1)


def test_reuse_times_are_learned():
    reuse = Reuse()
    for second in range(1, 1000):
        reuse.asked(prompt(**{f"s{second}": 1000}).hashes, second)
        if second > 20 and second % 2:  # Half of them come back, once, after 20 s.
            reuse.asked(prompt(**{f"s{second - 20}": 1000}).hashes, second)
    assert reuse.chance(5) == pytest.approx(1 / 3, abs=0.05)
    assert reuse.chance(40) == 0


async def test_each_decision_is_explained_in_a_header():
    async with MockWorker() as worker, gateway(worker) as front:
        routes = [(await front.post(chat("word " * 400))).headers for _ in range(2)]
    cold, warm = (headers["x-prefixgate-route"] for headers in routes)
    assert cold.startswith("cold; best=0; chosen=0; held=0.")
    assert warm.startswith("match; best=496; chosen=496; held=0.")
