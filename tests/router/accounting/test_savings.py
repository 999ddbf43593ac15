"""The estimate of prefill time saved, in the records of a live gateway."""

import asyncio

import pytest

from tests.mocks import MockWorker, chat, gateway, usage
from tests.records import logged
from tests.router.callers import LONG, emulated
from tests.support import MODEL, eventually
from worker.runners.emulated.timing import Profile


@pytest.mark.parametrize("policy", ["prefix", "round-robin"])
async def test_the_first_hit_is_priced_by_the_miss_before_it(tmp_path, policy):
    settings = {"usage": {"folder": str(tmp_path)}, "policy": policy, "tokenizer": MODEL}
    async with (
        emulated(profile=Profile(step=0.1, prefill_token=2e-3)) as url,
        gateway({"url": url}, **settings) as front,
    ):

        async def warmed_up():  # Or that probe could share the first request's step.
            return "generated_tokens_total 1" in (await front.http.get(f"{url}/metrics")).text

        await eventually(warmed_up)
        for _ in range(2):
            await front.post(chat(LONG, max_tokens=2))
    _, hit = logged(tmp_path)
    assert 0.7 < hit["prefill_saved"] / (2e-3 * hit["cached_tokens"]) < 1.5


async def test_a_wait_that_the_worker_reports_is_not_priced_as_prefill(tmp_path):
    async def after_a_wait(request, body):
        await asyncio.sleep(0.7)
        return await worker.answer(request, body)

    async with MockWorker(after_a_wait) as worker:
        worker.usage = usage(3000, 2000, output=1) | {"queue_time": 0.6, "prefill_time": 0.1}
        async with gateway(worker, usage={"folder": str(tmp_path)}) as front:
            await front.post(chat(LONG))
    assert logged(tmp_path)[0]["prefill_saved"] == pytest.approx(0.2, rel=0.25)
