"""The default policy's choices, one situation at a time."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack

from hypothesis import given, settings
from hypothesis import strategies as st

from router.scheduling.job import BACKGROUND, Counts
from router.scheduling.pressure import Demand
from router.scheduling.queue import Front
from router.scheduling.target import Gauges
from tests.mocks import MockWorker, chat, gateway
from tests.router.callers import emulated
from tests.router.fleet_model import Rig, prompt, unique
from worker.runners.emulated.timing import Profile


def test_a_hot_prefix_spreads_over_the_workers():
    rig = Rig("prefix", "AB", max_wait=0)
    jobs = [rig.submit(prompt(hot=2500, **{f"own{n}": 7000})) for n in range(36)]
    assert min(Counter(job.reservation.target.name for job in jobs).values()) >= 16


def test_an_overloaded_holder_rules_out_only_itself():
    rig = Rig("prefix")
    for name in "AB":
        rig.serve(prompt(doc=8000), only=name)
    for name, requests in {"A": 40, "B": 3, "C": 2}.items():
        rig.load(name, requests, context=requests * 9000)
    assert rig.serve(prompt(doc=8000, q=1000)) == "B"


def test_conversations_under_one_system_prompt_spread_out_and_then_stay():
    rig = Rig("prefix")
    for name in "ABC":
        rig.serve(prompt(system=10_000), only=name)
    turns = [
        [rig.serve(prompt(system=10_000, **{f"chat{n}": 300 * turn})) for n in range(20)]
        for turn in range(1, 7)
    ]
    assert turns == [turns[0]] * 6
    assert set(turns[0]) == set("ABC")


def test_a_miss_goes_to_the_idle_worker_however_full_its_cache():
    rig = Rig("prefix", "AB")
    rig.serve(prompt(old=400_000), only="B")
    rig.now, rig.pool.context.learned.output = 300, 200
    rig.load("A", 30, context=150_000)
    assert rig.serve(unique(2000)) == "B"


def test_unrelated_prompts_use_every_idle_worker():
    rig = Rig("prefix", "ABCD")
    used = {rig.serve(prompt(opening=100, **{f"own{n}": 2000})) for n in range(100)}
    assert used == set("ABCD")


def test_the_first_worker_to_prove_fast_does_not_keep_all_the_traffic():
    rig, used = Rig("prefix", "ABCD"), Counter()
    for _ in range(100):
        job = rig.submit(unique(2000))
        used[job.reservation.target.name] += 1
        rig.now += 0.02
        rig.first_token(job)
        rig.now += 0.3
        rig.finish(job, Counts(2000, 0, 100))
    assert len(used) == 4 and min(used.values()) >= 10


def test_requests_that_share_a_cold_prefix_wait_for_one_prefill():
    rig = Rig("prefix")
    jobs = [rig.submit(prompt(doc=30_000, **{f"q{n}": 100})) for n in range(3)]
    rig.wait(1.9)
    assert len({job.reservation.target for job in jobs}) == 1


def test_a_hit_in_host_memory_beats_a_miss_but_not_a_hit_on_the_device():
    rig = Rig("prefix", cache_tokens=400_000)
    for target in rig.pool.targets:
        target.shelf.lower = 3000
    for name in "AB":
        rig.serve(prompt(doc=50_000), only=name)
    rig.now += 5
    rig.serve(unique(99_000), only="B")
    rig.now += 5
    for target in rig.pool.targets:
        rig.scheduler.observe(target, Gauges())
    rig.load("A", 1, context=10_000)
    assert rig.serve(prompt(doc=50_000, q=100)) == "A"
    assert rig.serve(prompt(doc=50_000, r=100), only="BC") == "B"


def test_direct_traffic_is_seen_through_the_gauges():
    rig = Rig("prefix", "AB")
    rig.scheduler.observe(rig.targets["A"], Gauges(running=50, waiting=20, cache_use=0.9))
    assert {rig.serve(unique(2000)) for _ in range(10)} == {"B"}


def saturated(**queue):
    """One worker, whose cache a running request fills."""
    rig = Rig("prefix", "A", cache_tokens=10_000, **queue)
    blocker = rig.submit(unique(9700))
    rig.first_token(blocker)
    return rig, blocker


def serve_in_turn(rig, running, count):
    """Finish each request as it starts, and list them. Each fills the cache, so they run alone."""
    order = []
    for _ in range(count):
        waiting = [sent for sent in rig.sent if sent.waiting]
        rig.wait(0.05)
        rig.finish(running, Counts(running.job.prompt.tokens, 0, 1))
        [running] = [job for job in waiting if job.reservation]
        order.append(running)
    return order


def test_the_cheapest_starts_first_but_priority_before_that():
    rig, blocker = saturated()
    long, short = rig.submit(unique(9000)), rig.submit(unique(6000))
    urgent = rig.submit(unique(9500), priority=1)
    assert serve_in_turn(rig, blocker, 3) == [urgent, short, long]


def test_max_wait_zero_holds_nothing():
    rig, _ = saturated(max_wait=0)
    assert rig.submit(unique(9000)).reservation


def test_a_long_request_is_not_starved_by_a_stream_of_short_ones():
    rig, running = saturated(max_wait=5)
    long = rig.submit(unique(9500))
    while running is not long:
        rig.submit(unique(5000))
        [running] = serve_in_turn(rig, running, 1)
    assert 5 <= rig.now < 6
    assert long.reservation.reason == "overdue"


def thrashing():
    """Three live sessions fill the cache, and another gateway's have been finding theirs gone."""
    rig = Rig("prefix", "A", cache_tokens=125_000)
    for _ in range(40):
        for name in "xyz":
            rig.serve(prompt(**{name: 40_000}))
            rig.now += 3
    rig.load("A", requests=1)
    rig.pool.context.pressure.elsewhere = [Demand(requests=10, evicted=5)]
    return rig


def test_under_pressure_a_cold_request_waits_while_live_sessions_go_on():
    rig = thrashing()
    cold = rig.submit(unique(60_000))
    for _ in range(8):
        for name in "xyz":
            assert rig.held_by("A", prompt(**{name: 40_000})) == 40_000
            rig.serve(prompt(**{name: 40_000}))
            rig.wait(2)
    assert cold.waiting
    rig.wait(2.1)
    assert cold.reservation.reason == "overdue"


def test_a_client_that_times_out_and_retries_keeps_its_place():
    rig, cold = thrashing(), unique(60_000)
    first = rig.submit(cold)
    rig.now += 45
    rig.finish(first, None)
    assert rig.now - rig.submit(cold).entry.since == 45


def test_an_idle_fleet_holds_nothing_even_under_pressure():
    rig = thrashing()
    rig.load("A", requests=-1)
    assert rig.submit(unique(60_000)).reservation


def test_those_waiting_for_a_worker_that_leaves_go_elsewhere():
    rig = Rig("prefix", "AB")
    rig.submit(prompt(doc=100_000), home=rig.targets["A"])
    job = rig.submit(prompt(doc=100_000, q=100))
    assert job.waiting
    rig.keep_in_service("B")
    rig.wait(1)
    assert job.reservation.target.name == "B"


@settings(max_examples=150)
@given(st.data())
def test_every_request_is_decided_and_nothing_is_left_behind(data):
    rig, jobs = Rig("prefix", "AB", cache_tokens=30_000, max_wait=3, max_requests=6), []
    demands = [Demand(), Demand(requests=10, evicted=10, tokens=1e6)]
    rig.pool.context.pressure.elsewhere = [data.draw(st.sampled_from(demands))]
    for _ in range(data.draw(st.integers(1, 40))):
        action = data.draw(st.sampled_from(["submit", "submit", "wait", "first", "end", "cancel"]))
        job = data.draw(st.sampled_from(jobs)) if jobs else None
        if action == "submit":
            sizes = data.draw(st.dictionaries(st.sampled_from("abc"), st.integers(1, 14_000)))
            tenant, priority = data.draw(st.sampled_from("tu")), data.draw(st.integers(0, 1))
            jobs.append(rig.submit(prompt(**sizes), tenant=tenant, priority=priority))
        elif action == "wait":
            rig.wait(data.draw(st.sampled_from([0.1, 2])))
        elif job and action == "first" and job.reservation in rig.pool.running:
            rig.first_token(job)
        elif job:
            rig.finish(job, Counts(job.job.prompt.tokens, 0, 9) if action == "end" else None)
    for _ in range(50):
        for job in jobs:
            if job.reservation:
                rig.finish(job, None)
        rig.wait(0.1)
    assert not rig.pool.queue and not rig.pool.queue.bytes and not rig.pool.running
    assert all(not rig.pool.queue.work(each, late=True) for each in (None, *rig.pool.targets))
    assert not any(job.refusal and job.refusal.status == 503 for job in jobs)


def test_a_late_request_gives_way_to_a_cheaper_one_at_another_gateway():
    rig = Rig("prefix", "A")
    rig.load("A", requests=1)
    rig.pool.queue.elsewhere = [Front(0, "", {"A": (True, 0.1)})]
    late = rig.submit(unique(60_000))
    assert late.waiting and rig.submit(unique(1000)).reservation
    rig.finish(rig.sent[-1], None)
    assert rig.submit(unique(60_000), tenant="another").reservation
    rig.finish(rig.sent[-1], None)
    rig.pool.queue.elsewhere = []
    rig.wait(0.05)
    assert late.reservation


def test_a_batch_is_no_demand():
    rig = Rig("prefix", "A")
    for _ in range(200):
        rig.submit(unique(6000), priority=BACKGROUND)
        rig.wait(0.05)
    assert not rig.pool.context.pressure.utilization


async def test_a_long_shared_prefix_uses_every_slow_worker():
    shared = "word " * 3000
    slow = Profile(step=2e-3, prefill_token=2e-4, context_token=2e-6)
    async with AsyncExitStack() as stack:
        urls = [await stack.enter_async_context(emulated(profile=slow)) for _ in range(4)]
        front = await stack.enter_async_context(gateway(*urls, queue={"ttft": 0.2, "tpot": 0.01}))

        async def ask(number):
            await asyncio.sleep(number / 25)
            body = chat(f"{shared}{number} {'more ' * 100}", max_tokens=10)
            return await front.worker_for(body)

        used = Counter(await asyncio.gather(*map(ask, range(100))))
    assert len(used) == 4 and min(used.values()) >= 10


async def test_each_decision_is_explained_in_a_header():
    async with MockWorker() as worker, gateway(worker) as front:
        routes = [(await front.post(chat("word " * 400))).headers for _ in range(2)]
    cold, warm = (headers["x-prefixgate-route"] for headers in routes)
    assert cold.startswith("cold; best=0; chosen=0; held=0.")
    assert warm.startswith("match; best=496; chosen=496; held=0.")
