"""Reads a Service's workers from its EndpointSlices."""

from collections.abc import Iterable

from lightkube.models.discovery_v1 import Endpoint, EndpointConditions, EndpointSlice
from yarl import URL

from router.settings.workers import ServiceSettings, WorkerSettings

FAMILIES = ("IPv4", "IPv6", "FQDN")
"""A dual-stack pod is in two slices. It is called by the first of these that it has."""


def read_slices(
    service: ServiceSettings, slices: Iterable[EndpointSlice]
) -> tuple[list[WorkerSettings], set[str]]:
    """The workers that are not terminating, and the names of those of them that are not ready."""
    workers: dict[str, WorkerSettings] = {}
    ready, terminating = set(), set()
    for part, port in _with_ports(service, slices):
        for endpoint in part.endpoints or ():
            worker = _worker(service, endpoint, port)
            workers.setdefault(worker.known_as, worker)
            # Left out, `ready` and `serving` are true. `ready` alone would not do: a Service
            # with publishNotReadyAddresses sets it for every pod.
            conditions = endpoint.conditions or EndpointConditions()
            if conditions.terminating:
                terminating.add(worker.known_as)
            elif False not in (conditions.ready, conditions.serving):
                ready.add(worker.known_as)
    staying = workers.keys() - terminating
    return [workers[name] for name in sorted(staying)], staying - ready


def _with_ports(
    service: ServiceSettings, slices: Iterable[EndpointSlice]
) -> list[tuple[EndpointSlice, int]]:
    """Pods that lack the Service's target port get a slice without it, and are no workers."""
    parts = sorted((p for p in slices if p.endpoints), key=lambda p: FAMILIES.index(p.addressType))
    ports = [
        {port.name or "": port.port for port in part.ports or () if port.port} for part in parts
    ]
    names = sorted({name for each in ports for name in each})
    wanted = names[0] if service.port is None and len(names) == 1 else service.port
    if parts and wanted not in names:
        known = ", ".join(name or "one with no name" for name in names) or "none"
        raise LookupError(f"`port` must name one of the Service's ports, which are: {known}")
    return [(part, each[wanted]) for part, each in zip(parts, ports, strict=True) if wanted in each]


def _worker(service: ServiceSettings, endpoint: Endpoint, port: int) -> WorkerSettings:
    url = str(URL.build(scheme="http", host=endpoint.addresses[0], port=port))
    zone = {"zone": endpoint.zone} if endpoint.zone else {}
    if not (endpoint.targetRef and (pod := endpoint.targetRef.name)):
        return service.at(url, labels=zone)
    # By its name, a new pod at an old pod's address starts afresh.
    return service.at(url, ".".join(filter(None, [pod, service.namespace])) + f":{port}", zone)
