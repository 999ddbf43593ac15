import asyncio
import time

from router.accounting.metrics import AFTERLIFE
from router.settings.gateway import Settings
from tests.mocks import MockWorker, chat, gateway, usage
from tests.router.callers import LONG, emulated
from tests.support import MODEL, eventually, metric, samples
from worker.runners.emulated.timing import Profile


async def scraped(front):
    return samples((await front.http.get("/metrics")).text)


async def test_counts_add_up_and_labels_can_be_joined():
    async with MockWorker() as worker:
        entry = {"url": worker.url, "name": "w", "labels": {"gpu": 'h"100\\'}}
        worker.usage = usage(1000, 250, 7)
        async with gateway(entry) as front:
            for stream in (True, True, False):
                await front.post(chat(LONG, stream=stream))
            found = await scraped(front)
    assert metric(found, "requests_total", model="mock", worker="w", outcome="ok") == 3
    tokens = [metric(found, "tokens_total", kind=kind) for kind in ("prompt", "cached", "output")]
    assert tokens == [3000, 750, 21]
    assert metric(found, "decisions_total", reason="match") == 2
    assert metric(found, "time_to_first_token_seconds_bucket", le="+Inf") == 2
    assert metric(found, "request_duration_seconds_count") == 3
    assert metric(found, "worker_info", worker="w", label_gpu='h"100\\') == 1
    assert metric(found, "open_requests", model="mock") == 0


async def test_the_series_of_departed_workers_go_after_a_while():
    async with MockWorker() as worker, gateway() as front:
        counts, now = front.gateway.accounts.metrics, time.monotonic()
        for number in range(5):
            front.gateway.reload(Settings(workers=[{"url": worker.url, "name": f"pod-{number}"}]))
            await eventually(lambda: front.gateway.fleet.ready)
            await front.post(chat("hi"))
            counts.forget_all_but({"mock", f"pod-{number}"}, now + number * 0.6 * AFTERLIFE)
        found = await scraped(front)
    counted = {s.labels["worker"] for s in found if s.name.endswith("_total") and s.labels}
    assert counted == {"pod-2", "pod-3", "pod-4"}
    assert metric(found, "request_duration_seconds_count") == 5


async def test_queued_work_rises_with_the_queue_and_returns_to_zero():
    async def under_load():
        found = await scraped(front)
        return metric(found, "open_requests") == 12 and found

    slow = Profile().faster(0.002)
    async with emulated(profile=slow) as url, gateway(url, tokenizer=MODEL) as front:
        bodies = [chat(f"Prompt {number}. " + LONG * 10, stream=True) for number in range(12)]
        streams = asyncio.gather(*map(front.post, bodies))
        found = await eventually(under_load)
        assert metric(found, "held_requests") > 0
        assert metric(found, "queued_work_seconds", model="mock") > 1
        streams.cancel()
        await asyncio.wait([streams])
        await eventually(
            lambda: (
                not any(list(pool.open_work()) for pool in front.gateway.scheduler.pools.values())
            )
        )
        assert metric(await scraped(front), "queued_work_seconds", model="mock") == 0
