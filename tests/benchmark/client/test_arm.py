import asyncio
import json
import time

import pytest
from aiohttp import web

from benchmark.client.arm import Plan, run_arms
from benchmark.client.endpoint import ClientOptions
from benchmark.client.saturation import ClientSaturation
from benchmark.report.model import Report
from benchmark.workloads.model import Load, Part, Session, Turn, Workload, WorkloadError
from prefixgate.cli import main
from prefixgate.serving import raise_open_file_limit
from tests.mocks import DONE, MockWorker, delta, event, open_stream
from tests.support import eventually


def chats(count, turns=1):
    def sessions(_):
        for key in range(count):
            yield Session([Turn([Part("user", key, 1, f"q{turn}")], 2) for turn in range(turns)])

    return Workload("chats", sessions, turns, count=count)


async def bench(worker, plan, **options):
    report = Report("measured", plan.slo, [], [])
    await run_arms({"mock": worker.url}, ClientOptions(**options), [plan], report)
    return report.runs[0].summary, " ".join(report.notes)


@pytest.mark.parametrize("stream", [True, False])
async def test_a_turn_carries_the_real_answer_or_a_made_up_one(stream):
    async def refuse_the_second(request, body):
        if len(body["messages"]) == 3:
            return web.Response(status=429, text="slow down")
        return await worker.answer(request, body)

    async with MockWorker(refuse_the_second) as worker:
        summary, notes = await bench(worker, Plan(chats(1, 3), Load(None, 1)), stream=stream)
    last = worker.bodies[-1]
    first, real, second, invented, third = (message["content"] for message in last["messages"])
    assert (first[-2:], real, second, len(invented.split()), third) == ("q0", "ab", "q1", 2, "q2")
    assert (last["model"], last["max_tokens"], last["ignore_eos"]) == ("mock", 2, True)
    assert summary.failures == {"HTTP 429": 1} and "slow down" in notes
    assert (summary.tpot is not None) == stream


async def test_failed_streams_are_counted_by_cause():
    error = event({"error": {"message": "out of memory"}})
    scripts = [delta("a") + error + DONE] * 10 + [delta("a")] * 4 + [DONE] * 5 + [b"data: {\n\n"]
    scripts += [delta("a") + delta("b", "length") + DONE] * 80

    async def follow_script(request, _):
        response = await open_stream(request)
        await response.write(scripts.pop())
        return response

    async with MockWorker(follow_script) as worker:
        summary, _ = await bench(worker, Plan(chats(100), Load(None, 10)))
    assert summary.failures == {"error event": 10, "cut short": 4, "empty": 5, "malformed": 1}
    assert summary.requests == 100 and summary.attainment <= 0.8


async def test_a_thousand_streams_are_open_at_once():
    raise_open_file_limit()
    async with MockWorker() as worker:
        worker.gate.clear()
        running = asyncio.create_task(bench(worker, Plan(chats(1000), Load(None, 1000))))
        await eventually(lambda: worker.active == 1000)
        worker.gate.set()
        summary, _ = await running
    assert (summary.requests, summary.failures) == (1000, {})


@pytest.mark.parametrize(
    ("text", "option", "cause"),
    [("", "first_token_timeout", "timeout"), ("a", "idle_timeout", "stalled")],
)
async def test_keep_alive_comments_do_not_hold_off_a_timeout(text, option, cause):
    async def hang(request, _):
        response = await open_stream(request)
        await response.write(delta(text))
        while True:
            await response.write(b": alive\n\n")
            await asyncio.sleep(0.01)

    async with MockWorker(hang) as worker:
        summary, _ = await bench(worker, Plan(chats(1), Load(None, 1)), **{option: 0.1})
    assert summary.failures == {cause: 1}


async def test_waiting_in_the_client_is_part_of_latency():
    async def slowly(request, body):
        await asyncio.sleep(0.05)
        return await worker.answer(request, body)

    async with MockWorker(slowly) as worker:
        summary, _ = await bench(worker, Plan(chats(10), Load(1000, 1)))
    assert summary.ttft.p99 > summary.client_wait.p99 > 0.4
    assert summary.offered_rate > 10 * summary.request_rate


async def test_a_bad_record_in_mid_run_ends_it():
    def sessions(random):
        yield from chats(2).sessions(random)
        raise WorkloadError("line 3")

    async with MockWorker() as worker:
        with pytest.raises(WorkloadError, match="line 3"):
            await bench(worker, Plan(Workload("bad", sessions), Load(100)))


async def test_a_blocked_client_says_so():
    saturation = ClientSaturation()
    assert saturation.notes() == []
    watching = asyncio.create_task(saturation.watch())
    await asyncio.sleep(0)
    time.sleep(0.2)
    await eventually(lambda: saturation.lags)
    watching.cancel()
    assert "bottleneck" in saturation.notes()[0]


async def test_the_command_compares_urls_each_from_cold(tmp_path):
    async with MockWorker() as worker:
        flags = f"--url a={worker.url} --url b={worker.url}/v1 --api-key key --workload documents"
        flags += f" --rate 200 --requests 5 --json {tmp_path}/out.json"
        assert await asyncio.to_thread(main, ["bench", *flags.split()]) == 0
    runs = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert [(run["policy"], run["summary"]["requests"]) for run in runs] == [("a", 5), ("b", 5)]
    openings = [body["messages"][0]["content"][:30] for body in worker.bodies]
    assert set(openings[:5]).isdisjoint(openings[5:])
    assert worker.headers[0]["Authorization"] == "Bearer key"


async def test_the_command_explains_a_server_without_a_model(capsys):
    async with MockWorker(model=None) as worker:
        assert await asyncio.to_thread(main, ["bench", "--url", worker.url, "--rate", "1"]) == 1
    assert "name one with --model" in capsys.readouterr().err


async def test_failures_in_the_warm_up_are_not_counted_anywhere():
    async def refuse(request, body):
        return web.Response(status=503)

    async with MockWorker(refuse) as worker:
        summary, notes = await bench(worker, Plan(chats(1000), Load(100), duration=0.6, warmup=0.3))
    assert f"{summary.failures['HTTP 503']} failed" in notes and "warm-up" in notes
    assert summary.failures["HTTP 503"] < len(worker.bodies)


async def test_a_point_with_no_request_is_a_row_and_not_an_error():
    async with MockWorker() as worker:
        summary, notes = await bench(worker, Plan(chats(9), Load(0.001), duration=0.1))
    assert summary.requests == 0 and "no request was due" in notes
