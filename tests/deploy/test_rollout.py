"""The chart's own pods, moved by Kubernetes' own controllers, under streaming load."""

import asyncio
import contextlib
import itertools
import json
import random
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download

from benchmark import envoy
from tests.deploy.chart import merged
from tests.deploy.kubelet import PERIOD, ZONE, Kubelet
from tests.deploy.network import offered_to_pods
from tests.deploy.test_chart_values import PROXIES
from tests.deploy.test_cluster import ANYTHING, define, is_discoverable
from tests.router.test_picker import running_envoy
from tests.support import MODEL, eventually, free_port

# Eight seconds of them. Idle new workers take all new requests, so the old ones' streams must
# outlast both minReadySeconds and the delay before SIGTERM.
TOKENS = 160
TENANT = {"name": "acme", "keys": ["sk-acme-example"]}
VALUES = {
    "gateway": {
        "image": "gateway",
        "replicas": 1,
        "rollout": {"minReadySeconds": 0, "stopDelaySeconds": 2},
    },
    "pools": {
        "a": {
            "image": "worker",
            "servedName": "small",
            "args": ["--emulate", "--speedup=0.14"],
            "labels": {"gpu": "h100"},
            "rollout": {"maxSurge": 2, "minReadySeconds": 3, "stopDelaySeconds": 1},
        }
    },
}


@dataclass
class Stream:
    gateway: str
    worker: str
    began: float
    ended: float


class Release:
    def __init__(self, kubelet, values=VALUES, service="prefixgate-gateway"):
        self.service = service
        self.kubelet, self.namespace, self.http = kubelet, kubelet.namespace, kubelet.http
        self.values, self.streams = values, []

    async def change(self, values):
        """Install or upgrade, and wait until only the new pods are left."""
        self.values = merged(self.values, values)
        await asyncio.to_thread(self.namespace.install, self.values)
        self.keys = self.namespace.secret("prefixgate-keys")
        while not (self._has_settled() and self.gateways()):
            await asyncio.sleep(PERIOD)

    def _has_settled(self):
        wanted = 0
        for deployment in self.namespace.list("deployments", "apps"):
            status, replicas = deployment["status"], deployment["spec"]["replicas"]
            if status.get("observedGeneration") != deployment["metadata"]["generation"]:
                return False
            if {status.get("updatedReplicas", 0), status.get("availableReplicas", 0)} != {replicas}:
                return False
            wanted += replicas
        return len(self.namespace.list("pods")) == wanted

    def pods(self, component):
        return {pod["metadata"]["name"] for pod in self.namespace.pods(component)}

    def gateways(self):
        return [at for service, at in self.kubelet.endpoints() if service == self.service]

    async def get(self, path, key):
        url = f"http://{self.gateways()[0]}:8000{path}"
        return await self.http.get(url, headers={"authorization": f"Bearer {key}"})

    async def status(self):
        return (await self.get("/admin/status", self.keys["admin-key"])).json()

    async def workers(self):
        return {worker["name"].removesuffix(":8000") for worker in (await self.status())["workers"]}

    @contextlib.asynccontextmanager
    async def under_load(self):
        async def arrive():
            for number in itertools.count():
                group.create_task(self._stream(number))
                await asyncio.sleep(0.4)

        async with asyncio.TaskGroup() as group:
            arrivals = group.create_task(arrive())
            yield
            arrivals.cancel()

    async def _stream(self, number):
        address = random.choice(self.gateways())
        body = {"model": "small", "prompt": f"{number} is", "max_tokens": TOKENS}
        async with self.http.stream(
            "POST",
            f"http://{address}:8000/v1/completions",
            json=body | {"stream": True, "ignore_eos": True},
            headers={"authorization": f"Bearer {self.keys['api-key']}"},
        ) as response:
            began = time.monotonic()
            text = (await response.aread()).decode()
        assert response.status_code == 200, text
        *_, last, done = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
        assert (json.loads(last)["usage"]["completion_tokens"], done) == (TOKENS, "[DONE]")
        gateway = next(pod.name for pod in self.kubelet.pods.values() if pod.address == address)
        worker = response.headers["x-prefixgate-worker"].removesuffix(":8000")
        self.streams.append(Stream(gateway, worker, began, time.monotonic()))

    def had_a_stream_at_sigterm(self, name):
        moment = self.kubelet.pods[name].signalled_at
        own = [stream for stream in self.streams if name in (stream.gateway, stream.worker)]
        return any(stream.began < moment < stream.ended for stream in own)


@contextlib.asynccontextmanager
async def running_pods(cluster, network, name="rollout"):
    # A new connection for each request, as a Service balances connections.
    limits = httpx.Limits(max_keepalive_connections=0)
    with tempfile.TemporaryDirectory() as folder:
        async with (
            asyncio.timeout(150),
            httpx.AsyncClient(timeout=60, limits=limits, trust_env=False) as http,
            offered_to_pods(cluster.port),
            asyncio.TaskGroup() as group,
        ):
            kubelet = Kubelet(cluster.namespace(name), network, Path(folder), http)
            running = group.create_task(kubelet.run())
            yield kubelet
            running.cancel()


async def test_no_request_fails_while_workers_and_then_gateways_are_replaced(cluster, network):
    tokenizer = snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer*"])
    async with running_pods(cluster, network) as kubelet:
        release = Release(kubelet)
        await release.change({"pools": {"a": {"model": tokenizer}}})
        old_workers, old_gateways = release.pods("pool-a"), release.pods("gateway")

        async with release.under_load():
            new_image = {"pools": {"a": {"image": "worker:2"}}}
            await release.change(new_image | {"settings": {"tenants": [TENANT]}})
            assert release.pods("gateway") == old_gateways
            while (await release.get("/v1/models", TENANT["keys"][0])).status_code != 200:
                await asyncio.sleep(PERIOD)
            new_workers = release.pods("pool-a")
            while await release.workers() != new_workers:
                await asyncio.sleep(PERIOD)

            await release.change({"settings": {"queue": {"timeout": 100}}})
            new_gateways = release.pods("gateway")

        assert not (old_workers & new_workers or old_gateways & new_gateways)
        assert {stream.worker for stream in release.streams} == old_workers | new_workers
        assert {stream.gateway for stream in release.streams} == old_gateways | new_gateways
        assert all(map(release.had_a_stream_at_sigterm, old_gateways))
        assert any(map(release.had_a_stream_at_sigterm, old_workers))
        status = await release.status()
        assert status["redis"] == "connected"
        for worker in status["workers"]:
            assert worker["labels"] == {"pool": "a", "gpu": "h100", "zone": ZONE}
            assert worker["events"] == "followed"


def required(**fields):
    return {"type": "object", "required": list(fields), "properties": fields}


PORT = required(number={"type": "integer"})
INFERENCE_POOL = required(
    spec=required(
        selector=required(matchLabels=ANYTHING),
        targetPorts={"type": "array", "items": PORT},
        endpointPickerRef=required(
            name={"type": "string"}, port=PORT, failureMode={"type": "string"}
        ),
    )
)


def by_header(port, picker):
    """Envoy's other way to follow a picker, which takes any address and only one."""
    config = envoy.config(port, 9002, [])
    to_picker, _ = clusters = config["static_resources"]["clusters"]
    (endpoint,) = to_picker["load_assignment"]["endpoints"][0]["lb_endpoints"]
    endpoint["endpoint"]["address"]["socket_address"]["address"] = picker
    header = {"use_http_header": True, "http_header_name": envoy.DESTINATION}
    kind = {"type": "ORIGINAL_DST", "lb_policy": "CLUSTER_PROVIDED"}
    clusters[1] = {"name": "workers", "original_dst_lb_config": header} | kind
    return config


async def test_the_picker_wakes_a_pool_and_follows_its_rollout_with_the_cache(cluster, network):
    define(cluster, "inference.networking.k8s.io", "v1", "InferencePool", INFERENCE_POOL)
    await eventually(lambda: is_discoverable(cluster, "InferencePool"))
    pool = {
        "model": snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer*"]),
        "replicas": 0,
        "args": ["--emulate", "--link-bandwidth=10"],
        "rollout": {"minReadySeconds": 2, "stopDelaySeconds": 3},
    }
    picker = {"enabled": True, "replicas": 1, "fallbacks": 0}
    values = {"gateway": {"enabled": False}, "picker": picker, "pools": {"a": pool}} | PROXIES
    async with running_pods(cluster, network, "picking") as kubelet:
        release, port = Release(kubelet, merged(VALUES, values), "prefixgate-picker"), free_port()
        await release.change({})

        async def ask(prompt):
            body = {"model": "small", "prompt": prompt, "max_tokens": 8}
            key = {"authorization": f"Bearer {release.keys['api-key']}"}
            response = await kubelet.http.post(
                f"http://127.0.0.1:{port}/v1/completions", json=body, headers=key
            )
            usage = response.raise_for_status().json()["usage"]
            return response.headers["x-prefixgate-worker"].removesuffix(":8000"), usage

        async def is_waiting():
            metrics = (await release.get("/metrics", release.keys["admin-key"])).text
            return 'prefixgate_open_requests{model="small",pool=""} 1' in metrics

        async with running_envoy(by_header(port, release.gateways()[0]), port):
            first = asyncio.create_task(ask(story := "A long story. " * 500))
            await eventually(is_waiting)
            pickers, scale = release.pods("picker"), {"spec": {"replicas": 1}}
            deployment = release.namespace.path("deployments/prefixgate-pool-a", "apps")
            cluster.call("PATCH", f"{deployment}/scale", scale)
            old, _ = await first
            assert {old} == release.pods("pool-a")

            cluster.call(
                "PATCH",
                deployment,
                {"spec": {"template": {"metadata": {"annotations": {"new": "1"}}}}},
            )
            while old in release.pods("pool-a"):
                await ask(f"{time.monotonic()}")
                await asyncio.sleep(PERIOD)
            worker, usage = await ask(story)
            assert {worker} == release.pods("pool-a") == await release.workers()
            assert usage["prefix_cached_tokens"] > 0.9 * usage["prompt_tokens"]
            (described,) = (await release.status())["workers"]
            assert described["labels"] == {"pool": "a", "gpu": "h100"}
            assert release.pods("picker") == pickers
