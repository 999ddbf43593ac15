import asyncio

import msgspec
import numpy as np
import pytest
from aiohttp import web

from benchmark.client.fit import TIMES, fit_profile, non_negative_least_squares, predict
from benchmark.client.probes import Decode, Prefill
from prefixgate.cli import main
from tests.mocks import MockWorker, delta, event, open_stream, usage
from worker.runners.emulated.timing import Profile


def test_exact_probes_give_back_the_profile_and_the_overhead():
    truth = Profile(step=0.02, decode_sequence=0.003, prefill_token=1e-3, step_tokens=512)
    prefills = [Prefill(start, start + new, 0) for start in (0, 4000) for new in (50, 900, 3000)]
    decodes = [Decode(batch, batch * length, 0) for batch in (1, 8) for length in (50, 4000)]
    probes = [probe._replace(seconds=predict(truth, probe) + 0.004) for probe in prefills]
    probes += [probe._replace(seconds=predict(truth, probe)) for probe in decodes]
    fit = fit_profile(probes, Profile(step_tokens=512))
    for name in TIMES:
        assert getattr(fit.profile, name) == pytest.approx(getattr(truth, name))
    assert fit.overhead == pytest.approx(0.004) and max(fit.errors["prefill"]) < 1e-6


def test_no_time_is_negative():
    falling = np.array([3.0, 2, 1])
    terms = np.array([[1.0, 1], [1, 2], [1, 3]])
    assert non_negative_least_squares(terms, falling) == pytest.approx([2, 0])


async def test_the_command_stays_inside_the_workers_limits_and_saves_them(tmp_path, capsys):
    limits = {"cache_tokens": 2000, "context_tokens": 600, "max_running": 4}

    async def info(_):
        return web.json_response(limits)

    async def generate(request, body):
        prompt, output = len(body["messages"][0]["content"].split()), body["max_tokens"]
        assert prompt + output <= 600 and worker.active <= 4
        response = await open_stream(request)
        for _ in range(output):
            await asyncio.sleep(0.001)
            await response.write(delta("a"))
        await response.write(delta("", "length") + event({"usage": usage(prompt, 0, output)}))
        return response

    path = tmp_path / "profile.json"
    async with MockWorker(generate, routes={"/info": info}) as worker:
        assert (
            await asyncio.to_thread(main, ["bench", "--url", worker.url, "--fit", str(path)]) == 0
        )
    profile = msgspec.json.decode(path.read_bytes(), type=Profile)
    assert {name: getattr(profile, name) for name in limits} == limits
    assert profile.decode_time(1, 100) > 0
    printed = capsys.readouterr().out
    assert "decode probes" in printed and "does not tell its step_tokens" in printed
