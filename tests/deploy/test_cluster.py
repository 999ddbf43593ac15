"""The chart on a real API server, in namespaces that enforce the `restricted` level."""

import time

import pytest
import yaml

from tests.deploy.chart import CHART, EVERY_OPTION, SMALLEST, merged
from tests.support import eventually

COMPONENT = "app.kubernetes.io/component"
OPERATORS = [
    ("keda.sh", "v1alpha1", "ScaledObject"),
    ("monitoring.coreos.com", "v1", "PodMonitor"),
    ("monitoring.coreos.com", "v1", "PrometheusRule"),
]


ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def define(cluster, group, version, kind, schema=ANYTHING):
    served = {"name": version, "served": True, "storage": True}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": f"{kind.lower()}s"},
        "versions": [served | {"schema": {"openAPIV3Schema": schema}}],
    }
    path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    approval = {"api-approved.kubernetes.io": "unapproved, for a test"}
    metadata = {"name": f"{kind.lower()}s.{group}", "annotations": approval}
    cluster.call("POST", path, {"metadata": metadata, "spec": spec})


def is_discoverable(cluster, kind):
    accept = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
    return f'"{kind}"' in cluster.api.get("/apis", headers={"accept": accept}).text


@pytest.fixture(scope="module")
def full(cluster):
    for operator in OPERATORS:
        define(cluster, *operator)
    while not all(is_discoverable(cluster, kind) for *_, kind in OPERATORS):
        time.sleep(0.05)
    cluster.namespace("elsewhere")
    namespace = cluster.namespace("full")
    namespace.install(EVERY_OPTION)
    return namespace


async def all_pods(namespace):
    """A pod exists only if it passed the namespace's security level."""
    await eventually(lambda: len(namespace.list("pods")) == 6, seconds=60)
    return namespace.list("pods")


def selected(namespace, selector):
    terms = [f"{key}={value}" for key, value in selector["matchLabels"].items()]
    terms += [
        f"{term['key']} {term['operator'].lower()} ({','.join(term['values'])})"
        for term in selector.get("matchExpressions", [])
    ]
    pods = namespace.list("pods", labelSelector=",".join(terms))
    return {pod["metadata"]["labels"][COMPONENT] for pod in pods}


async def test_every_pod_is_admitted_and_only_gateways_get_a_token(full):
    has_token = {
        pod["metadata"]["labels"][COMPONENT]: any("projected" in v for v in pod["spec"]["volumes"])
        for pod in await all_pods(full)
    }
    without = dict.fromkeys(["pool-own", "pool-large", "redis"], False)
    assert has_token == {"gateway": True, "batches": True} | without


async def test_network_policies_admit_only_gateways_and_workers(full):
    await all_pods(full)
    admitted = {}
    for policy in full.list("networkpolicies", "networking.k8s.io"):
        (guarded,) = selected(full, policy["spec"]["podSelector"])
        gateways, *admitted[guarded] = policy["spec"]["ingress"]
        peers = {name for peer in gateways["from"] for name in selected(full, peer["podSelector"])}
        workers = set() if guarded == "redis" else {"pool-own", "pool-large"}
        assert peers == {"gateway", "batches"} | workers
    clients = EVERY_OPTION["networkPolicy"]["workerClients"]
    extra = [{"from": clients, "ports": [{"port": "http", "protocol": "TCP"}]}]
    assert admitted == {"redis": [], "pool-own": extra, "pool-large": extra}


async def test_a_lone_worker_does_not_block_a_drain(full):
    await all_pods(full)
    name = full.pods("pool-own")[0]["metadata"]["name"]
    status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    full.cluster.call("PATCH", full.path(f"pods/{name}/status"), {"status": status})
    path = full.path("poddisruptionbudgets/prefixgate-pool-own", "policy")
    await eventually(lambda: full.cluster.call("GET", path)["status"]["currentHealthy"], seconds=60)
    assert full.cluster.call("GET", path)["status"]["disruptionsAllowed"] == 1


async def test_monitoring_reaches_the_operators_unchanged(full):
    await all_pods(full)
    (monitor,) = full.list("podmonitors", "monitoring.coreos.com")
    assert selected(full, monitor["spec"]["selector"]) == {"gateway", "batches"}
    (rule,) = full.list("prometheusrules", "monitoring.coreos.com")
    assert rule["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    (dashboard,) = full.list("configmaps", labelSelector="grafana_dashboard=1")
    assert list(dashboard["data"].values()) == [(CHART / "files/dashboard.json").read_text()]


@pytest.mark.parametrize("where", ["full", "elsewhere", "default"])
def test_the_service_account_can_only_list_and_watch_slices(full, where):
    def rules(account):
        response = full.cluster.api.post(
            "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews",
            json={"spec": {"namespace": where}},
            headers={"impersonate-user": f"system:serviceaccount:full:{account}"},
        )
        status = response.json()["status"]
        return status["resourceRules"] + status["nonResourceRules"]

    everyones = rules("default")
    granted = [rule for rule in rules("prefixgate-gateway") if rule not in everyones]
    slices = {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"]}
    assert granted == ([] if where == "default" else [slices | {"verbs": ["list", "watch"]}])


def test_keys_survive_an_upgrade_and_batches_an_uninstall(full):
    namespace, values = (
        full.cluster.namespace("upgraded"),
        SMALLEST | {"batches": {"enabled": True}},
    )
    namespace.install(values)
    keys = namespace.secret("prefixgate-keys")
    assert len({*keys.values(), *full.secret("prefixgate-keys").values()}) == 10
    namespace.install(merged(values, {"gateway": {"replicas": 3}}))
    assert namespace.secret("prefixgate-keys") == keys

    namespace.uninstall()
    assert not namespace.list("deployments", "apps")
    (claim,) = namespace.list("persistentvolumeclaims")
    assert "deletionTimestamp" not in claim["metadata"]
