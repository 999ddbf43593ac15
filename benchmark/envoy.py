"""An Envoy configuration for trying the picker without Kubernetes.

python -m benchmark.envoy PORT PICKER_PORT WORKER_PORT... > envoy.json
"""

import json
import sys
from collections.abc import Sequence
from typing import Any

DESTINATION = "x-gateway-destination-endpoint"
SUBSET_HEADER = "x-subset"
"""Stands in for the filter with which a real gateway gives a subset hint."""
LIMITS = ("max_connections", "max_requests", "max_pending_requests", "max_retries")


def config(
    port: int,
    picker: int,
    workers: Sequence[int],
    tls: bool = True,
    mode: str = "FULL_DUPLEX_STREAMED",
) -> dict[str, Any]:
    """Everything is on loopback."""
    retries = {"retry_on": "connect-failure,reset-before-request", "num_retries": 2}
    route = {"cluster": "workers", "timeout": "0s", "retry_policy": retries}
    host = {"name": "all", "domains": ["*"], "routes": [{"match": {"prefix": "/"}, "route": route}]}
    manager = _typed(
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="gateway",
        route_config={"virtual_hosts": [host]},
        http_filters=[_subset_filter(), _ext_proc(mode), _typed("filters.http.router.v3.Router")],
    )
    listener = {"address": _address(port), "filter_chains": [{"filters": [manager]}]}
    clusters = [_picker_cluster(picker, tls), _worker_cluster(workers)]
    return {"static_resources": {"listeners": [listener], "clusters": clusters}}


def _typed(kind: str, **fields: object) -> dict[str, Any]:
    return {
        "name": kind,
        "typed_config": {"@type": f"type.googleapis.com/envoy.extensions.{kind}", **fields},
    }


def _address(port: int) -> dict[str, Any]:
    return {"socket_address": {"address": "127.0.0.1", "port_value": port}}


def _subset_filter() -> dict[str, Any]:
    hint = {"metadata_namespace": "envoy.lb.subset_hint", "key": f"{DESTINATION}-subset"}
    rule = {"header": SUBSET_HEADER, "on_header_present": hint}
    return _typed("filters.http.header_to_metadata.v3.Config", request_rules=[rule])


def _ext_proc(mode: str) -> dict[str, Any]:
    parts = {"header": "SEND", "body": mode, "trailer": "SEND"}
    return _typed(
        "filters.http.ext_proc.v3.ExternalProcessor",
        grpc_service={"envoy_grpc": {"cluster_name": "picker"}},
        processing_mode={
            f"{side}_{part}_mode": how
            for side in ("request", "response")
            for part, how in parts.items()
        },
        metadata_options={
            "forwarding_namespaces": {"untyped": ["envoy.lb", "envoy.lb.subset_hint"]},
            "receiving_namespaces": {"untyped": ["envoy.lb"]},
        },
    )


def _cluster(name: str, ports: Sequence[int]) -> dict[str, Any]:
    endpoints = [{"lb_endpoints": [{"endpoint": {"address": _address(port)}} for port in ports]}]
    return {
        "name": name,
        "load_assignment": {"cluster_name": name, "endpoints": endpoints},
        "circuit_breakers": {"thresholds": [dict.fromkeys(LIMITS, 100_000)]},
    }


def _picker_cluster(port: int, tls: bool) -> dict[str, Any]:
    kind = "upstreams.http.v3.HttpProtocolOptions"
    http2 = _typed(kind, explicit_http_config={"http2_protocol_options": {}})["typed_config"]
    cluster = _cluster("picker", [port])
    cluster["typed_extension_protocol_options"] = {f"envoy.extensions.{kind}": http2}
    if tls:
        context = {"alpn_protocols": ["h2"]}
        cluster["transport_socket"] = _typed(
            "transport_sockets.tls.v3.UpstreamTlsContext", common_tls_context=context
        )
    return cluster


def _worker_cluster(ports: Sequence[int]) -> dict[str, Any]:
    def policy(kind: str, **fields: object) -> dict[str, Any]:
        typed = _typed(f"load_balancing_policies.{kind}", **fields)
        return {"policies": [{"typed_extension_config": typed}]}

    balancing = policy(
        "override_host.v3.OverrideHost",
        override_host_sources=[{"metadata": {"key": "envoy.lb", "path": [{"key": DESTINATION}]}}],
        selected_host_key={"key": "envoy.lb", "path": [{"key": f"{DESTINATION}-served"}]},
        fallback_policy=policy("round_robin.v3.RoundRobin"),
    )
    return _cluster("workers", ports) | {"load_balancing_policy": balancing}


if __name__ == "__main__":
    port, picker, *workers = map(int, sys.argv[1:])
    print(json.dumps(config(port, picker, workers), indent=1))
