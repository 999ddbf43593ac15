"""Workers that join and leave: by a reload, by DNS and by the admin's overrides."""

import asyncio
import socket
import time

import pytest
from aiohttp import web

from router.fleet.discovery import dns
from router.fleet.roster import SPREAD, Override, Roster
from router.settings.gateway import Settings
from router.settings.workers import WorkerSettings
from tests.mocks import DONE, MockWorker, chat, gateway
from tests.router.callers import ADMIN, ADMIN_KEY, LONG, emulated
from tests.support import eventually, free_port


def in_service(front):
    return {name for name, worker in front.gateway.fleet.workers.items() if not worker.problem}


def reload(front, *workers):
    entries = [WorkerSettings(url=worker.url) for worker in workers]
    front.gateway.reload(Settings(**dict(front.gateway.settings) | {"workers": entries}))


async def add(front, **fields):
    return await front.http.post("/admin/workers", json=fields, headers=ADMIN)


async def drain(front, name):
    return await front.http.delete(f"/admin/workers/{name}", headers=ADMIN)


async def hold_streams(front, worker, count):
    worker.gate.clear()
    expected = worker.active + count
    streams = asyncio.gather(*(front.post(chat("hi", stream=True)) for _ in range(count)))
    await eventually(lambda: worker.active == expected)
    return streams


@pytest.mark.parametrize("by_admin", [False, True])
async def test_a_draining_worker_finishes_its_streams_and_gets_no_more(by_admin):
    async with MockWorker() as a, MockWorker() as b, gateway(a, admin_key=ADMIN_KEY) as front:
        streams = await hold_streams(front, a, 3)
        if by_admin:
            assert (await add(front, url=b.url)).status_code == 202
            assert (await drain(front, a.name)).status_code == 202
        else:
            reload(front, b)
        await eventually(lambda: in_service(front) == {b.name})
        assert {await front.worker_for(chat("hi")) for _ in range(8)} == {b.name}
        assert front.gateway.fleet.workers[a.name].problem == "draining"
        a.gate.set()
        assert all(reply.content.endswith(DONE) for reply in await streams)
        await eventually(lambda: a.name not in front.gateway.fleet.workers)
        assert list(front.gateway.scheduler.targets) == [b.name]


async def test_a_worker_that_rejoins_with_streams_open_keeps_a_true_load():
    async with MockWorker() as worker, gateway(worker) as front:
        before = await hold_streams(front, worker, 5)
        reload(front)
        refused = await front.post(chat("hi"))
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "no_worker")
        reload(front, worker)
        after = await hold_streams(front, worker, 1)
        assert front.load() == 6
        worker.gate.set()
        assert all(reply.content.endswith(DONE) for reply in await before + await after)
        await eventually(front.is_idle)


async def test_dns_drops_what_it_no_longer_lists_and_a_failure_keeps_the_list(monkeypatch, caplog):
    async def look_up(url):
        asked.append(url)
        if isinstance(answer, Exception):
            raise answer
        return [(socket.AF_INET, host) for host in answer] + [(socket.AF_INET6, "::1")]

    async def two_more_look_ups():
        enough = len(asked) + 2
        await eventually(lambda: len(asked) > enough)

    async def serve_on(host):
        await web.TCPSite(worker._runner, host, worker.port).start()
        return f"{host}:{worker.port}"

    monkeypatch.setattr(dns, "look_up", look_up)
    asked, answer = [], ["127.0.0.1", "127.0.0.2"]
    async with MockWorker() as worker:
        second = await serve_on("127.0.0.2")
        discovery = {"dns": [f"http://workers.test:{worker.port}"], "interval": 0.02}
        async with gateway(discovery=discovery) as front:
            assert in_service(front) == {worker.name, second}
            for answer in (socket.gaierror("no answer"), UnicodeError()):  # noqa: B007
                await two_more_look_ups()
                assert in_service(front) == {worker.name, second}
            answer = ["127.0.0.2"]
            await eventually(lambda: list(front.gateway.fleet.workers) == [second])
            assert await front.worker_for(chat("hi")) == second
    assert caplog.text.count("Cannot list") == 1


async def test_a_real_name_is_resolved():
    async with MockWorker() as worker:
        async with gateway(discovery={"dns": [f"http://localhost:{worker.port}"]}) as front:
            assert await front.worker_for(chat("hi")) == worker.name


async def test_a_drain_outlasts_reloads_and_adding_restores_the_configured_worker():
    async with MockWorker() as worker:
        entry = {"url": worker.url, "name": "gpu", "api_key": "its-own-key"}
        async with gateway(entry, admin_key=ADMIN_KEY) as front:
            await drain(front, "gpu")
            await eventually(lambda: not front.gateway.fleet.workers)
            front.gateway.reload(front.gateway.settings)
            assert (await front.post(chat("hi"))).status_code == 503
            assert (await front.http.get("/ready")).status_code == 503
            overrides = await front.http.get("/admin/workers", headers=ADMIN)
            assert overrides.json() == {"added": {}, "drained": ["gpu"]}
            assert (await add(front, url=f"{worker.url}/other", name="gpu")).status_code == 409
            assert (await add(front, url=worker.url, name="gpu")).status_code == 202
            await eventually(lambda: in_service(front))
            assert await front.worker_for(chat("hi")) == "gpu"
    assert worker.headers[-1]["authorization"] == "Bearer its-own-key"


async def test_a_drain_is_forgotten_once_no_source_lists_its_worker():
    async with MockWorker() as worker, gateway() as front:
        now, listing = time.time(), [WorkerSettings(url=worker.url)]
        roster = Roster(front.gateway.fleet, lambda: now)
        roster.set_source("dns", listing)
        roster.drain(worker.name)
        rumour = dict(roster.overrides)
        now += 2 * SPREAD
        roster.forget_spent()
        assert roster.drained == {worker.name}
        roster.set_source("dns", [])
        roster.forget_spent()
        roster.merge(rumour)
        assert not roster.overrides
        roster.set_source("dns", listing)
        await eventually(lambda: in_service(front) == {worker.name})


async def test_the_latest_order_wins_whichever_is_heard_last():
    async with MockWorker() as worker, gateway() as front:
        roster, now = front.gateway.roster, time.time()
        roster.merge({"w": Override(now + 100, worker.url)})
        roster.merge({"w": Override(now, drain=True)})
        assert roster.added == {"w": worker.url}
        roster.drain("w")
        assert (roster.added, roster.drained) == ({}, {"w"})


async def test_a_bad_order_is_refused_and_leaves_no_trace():
    async with gateway(admin_key=ADMIN_KEY) as front:
        url = f"http://127.0.0.1:{free_port()}"
        for fields, param in [
            ({}, "url"),
            ({"url": 3}, "url"),
            ({"url": url.replace("http", "ftp")}, "url"),
            ({"url": url.replace("//", "//user:password@")}, "url"),
            ({"url": f"{url}/a b"}, "name"),
            ({"url": url, "name": "a b"}, "name"),
            ({"url": url, "api_key": "a-key"}, "api_key"),
        ]:
            reply = await add(front, **fields)
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
        assert (await drain(front, "absent")).status_code == 404
        assert not front.gateway.roster.overrides


async def test_missed_probes_take_a_worker_out_but_keep_its_prefixes():
    async def health(request):
        seen.append(bool(in_service(front)) if script else None)
        return web.Response(status=script.pop(0) if script else 200)

    script, seen = [], []
    async with MockWorker(routes={"/health": health}) as worker, gateway(worker) as front:
        await front.post(chat(LONG))
        script += [500, 500, 200, 500, 500, 500, 200]
        await eventually(lambda: not script and in_service(front))
        assert [state for state in seen if state is not None] == [True] * 6 + [False]
        assert (await front.post(chat(LONG))).json()["usage"]["prefix_cached_tokens"] > 0


async def test_a_worker_that_needs_a_key_says_so_until_it_is_given():
    async with emulated(api_key="the-workers-key") as url, gateway(url) as front:
        [worker] = (await front.http.get("/admin/status")).json()["workers"]
        assert "api_key" in worker["problem"]
        front.gateway.reload(Settings(workers=[{"url": url, "api_key": "the-workers-key"}]))
        await eventually(lambda: in_service(front))
        assert (await front.post(chat("hi", max_tokens=1))).status_code == 200
