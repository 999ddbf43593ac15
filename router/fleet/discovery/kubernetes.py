"""Follows a Kubernetes Service's pods, by listing and then watching its EndpointSlices."""

import asyncio
import logging
import os

import yaml
from lightkube import AsyncClient, KubeConfig
from lightkube.core.client import LabelSelector
from lightkube.resources.discovery_v1 import EndpointSlice

from router.fleet.discovery.slices import read_slices
from router.fleet.discovery.source import Source
from router.fleet.roster import Roster
from router.settings.workers import ServiceSettings

log = logging.getLogger(__name__)

WATCH_SECONDS = 60
"""Then all is listed again, which mends a watch that died without a word."""
PAUSE = 0.5
"""After a watch fails, so that one which always fails does not hammer the API server."""


class ServiceSource(Source):
    """The pods of one Kubernetes Service."""

    def __init__(self, settings: ServiceSettings, roster: Roster, interval: float) -> None:
        parts = [settings.namespace, settings.service, settings.port]
        super().__init__("service " + "/".join(filter(None, parts)), roster, interval)
        self._settings = settings
        self._client: AsyncClient | None = None
        self._slices: dict[str | None, EndpointSlice] = {}
        self._version = ""

    async def list_all(self) -> None:
        self._client = self._client or await asyncio.to_thread(_connect)
        listing = self._client.list(
            EndpointSlice, namespace=self._settings.namespace, labels=self._selector()
        )
        self._slices = {_name(part): part async for part in listing}
        self._version = listing.resourceVersion
        self._publish()

    async def follow(self) -> None:
        assert self._client is not None
        changes = self._client.watch(
            EndpointSlice,
            namespace=self._settings.namespace,
            labels=self._selector(),
            resource_version=self._version,
        )
        try:
            async with asyncio.timeout(WATCH_SECONDS):
                async for kind, part in changes:
                    if kind == "DELETED":
                        self._slices.pop(_name(part), None)
                    else:
                        self._slices[_name(part)] = part
                    self._publish()
        except TimeoutError:
            pass
        except Exception as error:  # A 410 or any other: only a full list shows what was missed.
            log.info("The watch of %s ended, so it is listed again: %r", self.name, error)
            await asyncio.sleep(PAUSE)

    async def close(self) -> None:
        if self._client:
            await self._client.close()

    def _selector(self) -> LabelSelector:
        return {"kubernetes.io/service-name": self._settings.service}

    def _publish(self) -> None:
        self.roster.set_source(self.name, *read_slices(self._settings, self._slices.values()))
        if not self._slices:  # Even a Service with no pods has one.
            raise LookupError("it has no EndpointSlice, so check its name and namespace")


def _connect() -> AsyncClient:
    """A file named in KUBECONFIG wins over a pod's service account."""
    file = os.environ.get("KUBECONFIG")
    try:
        return AsyncClient(KubeConfig.from_file(file) if file else None)
    except yaml.YAMLError:  # Its message would quote the file, which holds credentials.
        raise ValueError(f"{file or 'the kubeconfig'} is not valid YAML") from None


def _name(part: EndpointSlice) -> str | None:
    return part.metadata.name if part.metadata else None
