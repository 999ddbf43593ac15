"""Stands in for the kubelet and cluster DNS: runs a namespace's pods as local processes.

It honours a pod's command, environment, Secret volumes, service account, readiness probe, preStop
sleep and grace period. It ignores the image and the security context, and restarts nothing.
"""

import asyncio
import contextlib
import os
import shutil
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import httpx

from tests.deploy.chart import process_of
from tests.deploy.network import HOST

PERIOD = 0.2
NODE, ZONE = "node", "zone-a"
# The pod's own /run and /etc/hosts, which `ip netns exec` keeps from the host.
MOUNT = 'mount --bind run /run && mount --bind ../hosts /etc/hosts && exec "$@"'


class Kubelet:
    def __init__(self, namespace, network, folder, http):
        self.namespace, self.network, self.folder, self.http = namespace, network, folder, http
        self.pods = {}
        if not namespace.cluster.call("GET", "/api/v1/nodes")["items"]:
            namespace.cluster.create("/api/v1/nodes", NODE, {"topology.kubernetes.io/zone": ZONE})

    async def run(self):
        async with asyncio.TaskGroup() as group:
            while True:
                self._write_hosts()
                for manifest in self.namespace.list("pods"):
                    name = manifest["metadata"]["name"]
                    if name not in self.pods:
                        self.pods[name] = Pod(self, manifest)
                        group.create_task(self.pods[name].run())
                    self.pods[name].deleted = "deletionTimestamp" in manifest["metadata"]
                await asyncio.sleep(PERIOD)

    def endpoints(self):
        """The ready addresses of each Service."""
        return [
            (part["metadata"]["labels"]["kubernetes.io/service-name"], endpoint["addresses"][0])
            for part in self.namespace.list("endpointslices", "discovery.k8s.io")
            for endpoint in part["endpoints"] or []
            if endpoint["conditions"]["ready"]
        ]

    def _write_hosts(self):
        hosts = self.folder / "hosts"
        text = "".join(f"{address} {service}\n" for service, address in self.endpoints())
        # In place, and never shorter: pods have this very file mounted, and may be reading it.
        with open(os.open(hosts, os.O_WRONLY | os.O_CREAT), "w") as file:
            file.write(text.ljust(4096))


class Pod:
    def __init__(self, kubelet, manifest):
        self.name, self._spec = manifest["metadata"]["name"], manifest["spec"]
        (self._container,) = self._spec["containers"]
        self._http, self._namespace = kubelet.http, kubelet.namespace
        self._cluster, self._path = self._namespace.cluster, self._namespace.path("pods")
        self.address, self._enter = kubelet.network.add_pod()
        self._root = kubelet.folder / self.address.rpartition(".")[2]
        self.deleted, self.signalled_at = False, None

    async def run(self):
        self._cluster.create(f"{self._path}/{self.name}/binding", self.name, target={"name": NODE})
        process = await self._start()
        try:
            await self._watch_over(process)
            async with asyncio.timeout(self._spec["terminationGracePeriodSeconds"]):
                if lifecycle := self._container.get("lifecycle"):
                    await asyncio.sleep(lifecycle["preStop"]["sleep"]["seconds"])
                self.signalled_at = time.monotonic()
                process.terminate()
                await process.wait()
            self._cluster.call("DELETE", f"{self._path}/{self.name}", gracePeriodSeconds=0)
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _start(self):
        (self._root / "run").mkdir(parents=True)
        self._write_volumes()
        command, environ = process_of(self._container, self._namespace.secret)
        environ = {name: self._local(value) for name, value in environ.items()} | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "KUBERNETES_SERVICE_HOST": HOST,
            "KUBERNETES_SERVICE_PORT": str(self._cluster.port),
        }
        command = [*self._enter, "sh", "-c", MOUNT, "sh", *map(self._local, command)]
        return await asyncio.create_subprocess_exec(*command, cwd=self._root, env=environ)

    def _local(self, text):
        """Move a path that lies on a volume into the pod's folder."""
        flag, equals, path = text.rpartition("=")
        mounts = [mount["mountPath"] for mount in self._container["volumeMounts"]]
        # /tmp stays the host's, where the test's model may be.
        on_volume = any(Path(path).is_relative_to(mount) for mount in mounts if mount != "/tmp")
        return f"{flag}{equals}{self._root}{path}" if on_volume else text

    def _write_volumes(self):
        volumes = {volume["name"]: volume for volume in self._spec["volumes"]}
        for mount in self._container["volumeMounts"]:
            volume = volumes[mount["name"]]
            # /var/run is a link to /run.
            folder = self._root / mount["mountPath"].removeprefix("/var").lstrip("/")
            if "secret" in volume:
                folder.mkdir(parents=True, exist_ok=True)
                for name, text in self._namespace.secret(volume["secret"]["secretName"]).items():
                    (folder / ".new").write_text(text)
                    (folder / ".new").replace(folder / name)
            elif not folder.exists():
                folder.mkdir(parents=True)
                if "projected" in volume:
                    self._write_service_account(folder)

    def _write_service_account(self, folder):
        path = self._namespace.path(f"serviceaccounts/{self._spec['serviceAccountName']}/token")
        (folder / "token").write_text(self._cluster.call("POST", path, {})["status"]["token"])
        (folder / "namespace").write_text(self._namespace.name)
        shutil.copy(self._cluster.certificate, folder / "ca.crt")

    async def _watch_over(self, process):
        reported = None
        while not self.deleted:
            assert process.returncode is None, f"{self.name} ended by itself"
            self._write_volumes()
            if (ready := await self._is_ready()) != reported:
                self._report(reported := ready)
            await asyncio.sleep(PERIOD)

    async def _is_ready(self):
        probe = self._container["readinessProbe"]
        action = probe.get("httpGet") or probe["tcpSocket"]
        ports = {port["name"]: port["containerPort"] for port in self._container["ports"]}
        port = ports[action["port"]]
        with contextlib.suppress(OSError, httpx.TransportError):
            if path := action.get("path"):
                return (await self._http.get(f"http://{self.address}:{port}{path}")).is_success
            _, connection = await asyncio.open_connection(self.address, port)
            connection.close()
            return True
        return False

    def _report(self, ready):
        now = f"{datetime.now(UTC):%FT%TZ}"
        condition = {"type": "Ready", "status": str(ready), "lastTransitionTime": now}
        status = {"phase": "Running", "podIP": self.address, "conditions": [condition]}
        self._cluster.call("PATCH", f"{self._path}/{self.name}/status", {"status": status})
