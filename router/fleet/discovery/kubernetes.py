"""Follows a Kubernetes Service's pods, through its EndpointSlices."""

from lightkube import AsyncClient
from lightkube.resources.discovery_v1 import EndpointSlice

from router.fleet.discovery.slices import read_slices
from router.fleet.discovery.watched import WatchedSource
from router.fleet.roster import Roster
from router.settings.workers import ServiceSettings


class ServiceSource(WatchedSource):
    """The pods of one Kubernetes Service."""

    def __init__(self, settings: ServiceSettings, roster: Roster, interval: float) -> None:
        name = "/".join(filter(None, [settings.namespace, settings.service, settings.port]))
        super().__init__(f"service {name}", roster, interval, EndpointSlice, settings.namespace)
        self._settings = settings

    async def selector(self, client: AsyncClient) -> dict[str, str]:
        return {"kubernetes.io/service-name": self._settings.service}

    def publish(self) -> None:
        self.roster.set_source(self.name, *read_slices(self._settings, self.objects.values()))
        if not self.objects:  # Even a Service with no pods has one.
            raise LookupError("it has no EndpointSlice, so check its name and namespace")
