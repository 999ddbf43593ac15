"""Discovery against an API server that misbehaves on request. tests/deploy uses a real one."""

import asyncio
import json
import time

import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import TestServer
from lightkube.resources.discovery_v1 import EndpointSlice

from router.fleet.discovery import watched
from router.fleet.discovery.slices import read_slices
from router.settings.workers import ServiceSettings
from tests.mocks import DONE, MockWorker, chat, gateway
from tests.router.callers import LONG
from tests.router.fleet.test_membership import hold_streams, in_service
from tests.support import eventually


def endpoint(pod, address="127.0.0.1", zone=None, **conditions):
    target = {"kind": "Pod", "name": pod}
    return {"addresses": [address], "targetRef": target, "zone": zone, "conditions": conditions}


def part(name, endpoints, port=8000, family="IPv4", **fields):
    metadata = {"name": name, "resourceVersion": "2"}
    ports = [{"name": "http", "port": port}]
    return {
        "metadata": metadata,
        "addressType": family,
        "endpoints": endpoints,
        "ports": ports,
    } | fields


class ApiServer:
    def __init__(self):
        self.slices, self.watches, self.lists, self.broken = {}, [], 0, False
        self.opened, self.hangs_up = 0, False

    def put(self, pod, worker, **conditions):
        self.slices[pod] = part(pod, [endpoint(pod, **conditions)], worker.port)
        self.tell("MODIFIED", self.slices[pod])
        return f"{pod}:{worker.port}"

    def tell(self, kind, content):
        for watch in self.watches:
            watch.put_nowait({"type": kind, "object": content})

    async def answer(self, request):
        assert request.query["labelSelector"] == "kubernetes.io/service-name=llm"
        if self.broken:
            return web.json_response({"code": 403, "message": "it is forbidden"}, status=403)
        if "watch" not in request.query:
            self.lists += 1
            items = list(self.slices.values())
            return web.json_response({"metadata": {"resourceVersion": "1"}, "items": items})
        response, events = web.StreamResponse(), asyncio.Queue()
        await response.prepare(request)
        self.watches[:] = [events]
        self.opened += 1
        while not self.hangs_up:
            await response.write(json.dumps(await events.get()).encode() + b"\n")
        return response


@pytest.fixture
async def api(tmp_path, monkeypatch):
    api, app = ApiServer(), web.Application()
    app.router.add_get("/apis/discovery.k8s.io/v1/namespaces/ours/endpointslices", api.answer)
    async with TestServer(app) as server:
        context = {"cluster": "c", "user": "u", "namespace": "ours"}
        config = {
            "clusters": [{"name": "c", "cluster": {"server": str(server.make_url(""))}}],
            "users": [{"name": "u", "user": {"token": "t"}}],
            "contexts": [{"name": "x", "context": context}],
            "current-context": "x",
        }
        (tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        monkeypatch.setattr(watched, "PAUSE", 0.01)
        yield api


def following(**settings):
    return gateway(discovery={"kubernetes": ["llm"], "interval": 0.02}, **settings)


async def test_a_terminating_pod_finishes_its_streams_though_it_still_passes_probes(api):
    async with MockWorker() as a, MockWorker() as b:
        old = api.put("old", a)
        async with following() as front:
            streams = await hold_streams(front, a, 3)
            await eventually(lambda: api.watches)
            new = api.put("new", b)
            api.put("old", a, ready=True, terminating=True)
            await eventually(lambda: in_service(front) == {new})
            assert {await front.worker_for(chat("hi")) for _ in range(8)} == {new}
            a.gate.set()
            assert all(reply.content.endswith(DONE) for reply in await streams)
            await eventually(lambda: old not in front.gateway.fleet.workers)
            assert api.lists == 1
            for name in ("new", "old"):
                api.tell("DELETED", api.slices.pop(name))
            await eventually(lambda: not front.gateway.fleet.workers)
            assert "check its name" in await eventually(lambda: front.gateway.sources[0].problem)


async def test_an_unready_pod_gets_nothing_and_keeps_its_prefixes(api):
    async with MockWorker() as worker:
        api.put("pod", worker)
        async with following() as front:
            await front.post(chat(LONG))
            await eventually(lambda: api.watches)
            api.put("pod", worker, ready=False)
            await eventually(lambda: not in_service(front))
            assert (await front.post(chat(LONG))).status_code == 503
            api.put("pod", worker, ready=True)
            await eventually(lambda: in_service(front))
            assert (await front.post(chat(LONG))).json()["usage"]["prefix_cached_tokens"] > 0


async def test_a_pod_that_turns_ready_or_moves_is_probed_at_once(api):
    async with MockWorker() as worker:
        pass
    api.put("pod", worker, ready=False)
    async with following(health={"interval": 600}) as front, worker:
        await eventually(lambda: api.watches)
        name = api.put("pod", worker, ready=True)
        await eventually(lambda: in_service(front) == {name})
        await web.TCPSite(worker._runner, "127.0.0.2", worker.port).start()
        api.put("pod", worker, address="127.0.0.2")
        known = front.gateway.fleet.workers[name]
        await eventually(lambda: "127.0.0.2" in known.settings.url and not known.problem)
        await front.worker_for(chat("hi"))
    assert worker.headers[-1]["host"] == f"127.0.0.2:{worker.port}"


@pytest.mark.parametrize("ending", ["410", "silence"])
async def test_a_missed_delete_is_mended_and_an_error_keeps_the_list(api, ending, monkeypatch):
    monkeypatch.setattr(watched, "WATCH_SECONDS", 0.1 if ending == "silence" else 600)

    def end_watch():
        if ending == "410":
            api.tell("ERROR", {"kind": "Status", "code": 410, "message": "too old"})
        api.watches.clear()

    async def problems():
        return (await front.http.get("/admin/status")).json()["problems"]

    async with MockWorker() as a, MockWorker() as b:
        kept, _ = api.put("kept", a), api.put("lost", b)
        async with following() as front:
            await eventually(lambda: api.watches)
            del api.slices["lost"]
            end_watch()
            await eventually(lambda: list(front.gateway.fleet.workers) == [kept] and api.watches)

            api.broken = True
            end_watch()
            assert await eventually(problems) == ["Cannot list service llm: it is forbidden"]
            metrics = (await front.http.get("/metrics")).text
            assert 'prefixgate_dependency_up{dependency="service llm"} 0.0' in metrics
            assert await front.worker_for(chat("hi")) == kept

            api.slices["kept"]["endpoints"], api.broken = None, False
            await eventually(lambda: not in_service(front))
            assert (await front.post(chat("hi"))).json()["error"]["code"] == "no_worker"
            assert not await problems()


async def test_a_gateway_starts_without_its_api_server_and_catches_up(api):
    api.broken = True
    async with MockWorker() as worker, following() as front:
        assert (await front.http.get("/ready")).status_code == 503
        name, api.broken = api.put("pod", worker), False
        await eventually(lambda: in_service(front) == {name})


async def test_a_broken_kubeconfig_is_named_and_not_quoted(api, tmp_path, caplog):
    (tmp_path / "kubeconfig").write_text("user:\n\ttoken: planted-token\n")
    async with following() as front:
        status = (await front.http.get("/admin/status")).text
    assert "kubeconfig is not valid YAML" in status and "planted" not in status + caplog.text


def read(*parts, **settings):
    service = ServiceSettings(service="llm", **settings)
    return read_slices(service, map(EndpointSlice.from_dict, parts))


def test_slices_are_merged_by_pod_and_their_conditions_read_as_kubernetes_means_them():
    workers, unready = read(
        part("six", [endpoint("a", "fd00::1"), endpoint("only-six", "fd00::2")], family="IPv6"),
        part("empty", None, ports=None),
        part("portless", [endpoint("sidecar", "10.0.0.8")], ports=None),
        part("four", [endpoint("a", "10.0.0.1", "east"), {"addresses": ["10.0.0.9"]}]),
        part("published", [endpoint("b", "10.0.0.2", ready=True, serving=False)]),
        part("stale", [endpoint("c", "10.0.0.3")]),
        part("fresh", [endpoint("c", "10.0.0.3", terminating=True)]),
        labels={"gpu": "h100"},
        hourly_cost=2,
    )
    assert {worker.known_as: worker.url for worker in workers} == {
        "10.0.0.9:8000": "http://10.0.0.9:8000",
        "a:8000": "http://10.0.0.1:8000",
        "b:8000": "http://10.0.0.2:8000",
        "only-six:8000": "http://[fd00::2]:8000",
    }
    assert unready == {"b:8000"}
    assert (workers[1].labels, workers[1].hourly_cost) == ({"zone": "east", "gpu": "h100"}, 2)


def test_one_of_several_ports_must_be_named():
    ports = [{"name": "metrics", "port": 9000}, {"name": "http", "port": 8000}]
    several = part("s", [endpoint("a")], ports=ports)
    [worker], _ = read(several, port="http", namespace="theirs")
    assert worker.known_as == "a.theirs:8000"
    with pytest.raises(LookupError, match="http, metrics"):
        read(several)


async def test_a_watch_that_ends_at_once_is_not_reopened_in_a_tight_loop(api, monkeypatch):
    monkeypatch.setattr(watched, "PAUSE", 0.2)
    api.hangs_up = True
    async with MockWorker() as worker:
        api.put("pod", worker)
        began = time.monotonic()
        async with following():
            await eventually(lambda: api.opened >= 4)
        assert api.opened <= 2 + (time.monotonic() - began) / 0.2
