from router.scheduling.job import Counts
from tests.router.fleet_model import Desk, prompt


def busy(**queue):
    desk = Desk("dynamo-queue", "A", **queue)
    return desk, desk.submit(prompt(x=9000))


def test_a_full_queue_refuses_with_429():
    desk, _ = busy(max_requests=2, max_bytes=100)
    jobs = [desk.submit(prompt(y=100), size=size) for size in (60, 60, 10, 10)]
    assert [job.refusal and job.refusal.status for job in jobs] == [None, 429, None, 429]
    assert jobs[1].refusal.retry_after


def test_a_request_held_too_long_gets_503():
    desk, _ = busy(timeout=10)
    job = desk.submit(prompt(y=100))
    desk.now = 10
    desk.scheduler.tick()
    assert (job.refusal.status, job.refusal.code) == (503, "queue_timeout")


def test_a_cancelled_request_never_starts_and_priorities_go_first():
    desk, running = busy()
    cancelled = desk.submit(prompt(y=9000), priority=2)
    short, urgent = desk.submit(prompt(z=100)), desk.submit(prompt(w=9000), priority=1)
    desk.scheduler.finish(cancelled, None)
    desk.scheduler.first_token(running)
    assert urgent.placement and short.held and not cancelled.placement


def test_held_requests_are_refused_when_their_last_worker_goes():
    desk, _ = busy()
    job = desk.submit(prompt(y=100))
    job.targets.clear()
    desk.scheduler.fleet_changed()
    assert job.refusal.code == "no_worker"


def test_finishing_twice_changes_nothing():
    desk, job = busy()
    for _ in range(2):
        desk.scheduler.finish(job, Counts(9000, 0, 10))
    load = desk.targets["A"].load
    assert (load.requests, load.prefill, load.context) == (0, 0, 0)


def warm_ten():
    desk = Desk("least-load", "A")
    prompts = [prompt(**{chr(97 + n): 2000}) for n in range(10)]
    for desk.now, each in enumerate(prompts):
        desk.serve(each, cached=0)
    desk.now += 1
    return desk, prompts


def test_two_misses_show_that_everything_older_is_gone():
    desk, prompts = warm_ten()
    desk.serve(prompts[7], cached=0)
    assert desk.held_by("A", prompts[0]) == 2000
    desk.serve(prompts[5], cached=0)
    assert [desk.held_by("A", each) > 0 for each in prompts] == [False] * 5 + [True] * 5


def test_an_unknown_count_or_a_lone_miss_evicts_nothing():
    desk, prompts = warm_ten()
    for index, cached in [(9, None), (8, None), (7, 0), (3, 1900), (6, 0)]:
        desk.serve(prompts[index], cached=cached)
    assert all(desk.held_by("A", each) for each in prompts)
