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

from tests.deploy.chart import merged
from tests.deploy.kubelet import PERIOD, ZONE, Kubelet
from tests.deploy.network import offered_to_pods
from tests.support import MODEL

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
    def __init__(self, kubelet):
        self.kubelet, self.namespace, self.http = kubelet, kubelet.namespace, kubelet.http
        self.values, self.streams = VALUES, []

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
            if not status.get("updatedReplicas") == status.get("availableReplicas") == replicas:
                return False
            wanted += replicas
        return len(self.namespace.list("pods")) == wanted

    def pods(self, component):
        return {pod["metadata"]["name"] for pod in self.namespace.pods(component)}

    def gateways(self):
        return [at for service, at in self.kubelet.endpoints() if service == "prefixgate-gateway"]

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
async def running_pods(cluster, network):
    # A new connection for each request, as a Service balances connections.
    limits = httpx.Limits(max_keepalive_connections=0)
    with tempfile.TemporaryDirectory() as folder:
        async with (
            asyncio.timeout(150),
            httpx.AsyncClient(timeout=60, limits=limits, trust_env=False) as http,
            offered_to_pods(cluster.port),
            asyncio.TaskGroup() as group,
        ):
            kubelet = Kubelet(cluster.namespace("rollout"), network, Path(folder), http)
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
