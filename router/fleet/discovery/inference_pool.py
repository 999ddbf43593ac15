"""Follows the pods of an InferencePool, from the Gateway API Inference Extension."""

import json
from typing import Any

from lightkube import AsyncClient
from lightkube.generic_resource import create_namespaced_resource
from lightkube.resources.core_v1 import Pod
from yarl import URL

from router.fleet.discovery.watched import WatchedSource
from router.fleet.roster import Roster
from router.settings.workers import InferencePoolSettings, Traits, WorkerSettings

INFERENCE_POOL = create_namespaced_resource(
    "inference.networking.k8s.io", "v1", "InferencePool", "inferencepools"
)
TRAITS_ANNOTATION = "prefixgate/traits"
"""A pod's own role, labels and the like, as JSON, since one pool can select unlike pods."""


class PoolSource(WatchedSource):
    """Each ready pod and target port is a worker. The pool itself is read at each listing."""

    def __init__(self, settings: InferencePoolSettings, roster: Roster, interval: float) -> None:
        name = "/".join(filter(None, [settings.namespace, settings.name]))
        super().__init__(f"InferencePool {name}", roster, interval, Pod, settings.namespace)
        self._settings = settings
        self._ports: list[int] = []

    async def selector(self, client: AsyncClient) -> dict[str, str]:
        pool: Any = await client.get(INFERENCE_POOL, self._settings.name, namespace=self.namespace)
        self._ports = [port["number"] for port in pool["spec"]["targetPorts"]]
        return dict(pool["spec"]["selector"]["matchLabels"])

    def publish(self) -> None:
        workers, unready, invalid = list[WorkerSettings](), set[str](), list[str]()
        for name, pod in sorted(self.objects.items()):
            if pod.metadata.deletionTimestamp or not (pod.status and pod.status.podIP):
                continue
            try:
                workers += (own := self._workers_of(pod))
            except ValueError, TypeError:
                invalid.append(name)
                continue
            if ("Ready", "True") not in ((c.type, c.status) for c in pod.status.conditions or ()):
                unready.update(worker.known_as for worker in own)
        self.roster.set_source(self.name, workers, unready)
        if invalid:
            raise LookupError(f"pod {invalid[0]} is left out: its {TRAITS_ANNOTATION} is not valid")

    def _workers_of(self, pod: Any) -> list[WorkerSettings]:
        """Named as a Service's are, so that pickers and gateways on one Redis agree."""
        pool, annotations = self._settings, pod.metadata.annotations or {}
        own = json.loads(annotations.get(TRAITS_ANNOTATION, "{}"))
        traits = Traits(**{field: getattr(pool, field) for field in Traits.model_fields} | own)
        name = ".".join(filter(None, [pod.metadata.name, pool.namespace]))
        host = URL.build(scheme="http", host=pod.status.podIP)
        return [traits.at(str(host.with_port(p)), f"{name}:{p}", pool.labels) for p in self._ports]
