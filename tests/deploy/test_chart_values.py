"""The values that a platform team sets."""

import json

import yaml

from router.apis import CODECS
from tests.deploy.chart import SMALLEST, decoded, merged, render
from tests.deploy.test_chart import MONITORED, SCALED, pod_of

PROXIES = {"networkPolicy": {"proxies": [{"podSelector": {"matchLabels": {"app": "envoy"}}}]}}
WITH_PICKER = SMALLEST | PROXIES | {"picker": {"enabled": True}}


def settings(objects, name="config.yaml"):
    return yaml.safe_load(decoded(objects["Secret", "settings"])[name])


def test_labels_contexts_and_spreading_reach_the_pods():
    gateway = {
        "podLabels": {"sidecar.istio.io/inject": "true"},
        "envFrom": [{"secretRef": {"name": "more"}}],
        "podSecurityContext": {"runAsUser": 7},
        "securityContext": {"readOnlyRootFilesystem": False},
        "autoscaling": {"enabled": True},
    }
    values = {"commonLabels": {"team": "ml"}, "podSecurityContext": {"fsGroup": None}}
    objects = render(merged(WITH_PICKER, values | {"gateway": gateway}))
    assert all(each["metadata"]["labels"]["team"] == "ml" for each in objects.values())
    pod = pod_of(objects, "gateway")
    assert pod["metadata"]["labels"].items() >= (gateway["podLabels"] | {"team": "ml"}).items()
    context, (container,) = pod["spec"]["securityContext"], pod["spec"]["containers"]
    assert (context["runAsUser"], context["runAsGroup"], "fsGroup" in context) == (7, 10001, False)
    assert container["envFrom"] == gateway["envFrom"]
    assert container["securityContext"]["readOnlyRootFilesystem"] is False
    assert len(pod_of(objects, "picker")["spec"]["topologySpreadConstraints"]) == 2
    assert "replicas" not in objects["Deployment", "gateway"]["spec"]
    assert objects["HorizontalPodAutoscaler", "gateway"]["spec"]["maxReplicas"] == 10


def test_ones_own_service_account_is_the_one_that_is_bound():
    for given in (
        {"serviceAccount": {"name": "mine"}},
        {"podSpec": {"serviceAccountName": "mine"}},
    ):
        objects = render(merged(SMALLEST, {"gateway": given}))
        assert pod_of(objects, "gateway")["spec"]["serviceAccountName"] == "mine"
        (subject,) = objects["RoleBinding", "ns:prefixgate-gateway"]["subjects"]
        assert subject["name"] == "mine" and ("ServiceAccount", "gateway") not in objects


def test_routes_cover_the_api_and_leave_out_the_admin():
    route = {"httpRoute": {"enabled": True, "parentRefs": [{"name": "mine"}]}}
    ingress = {"ingress": {"enabled": True, "host": "llm.example.com"}}
    for values, kind in ((SMALLEST, None), (WITH_PICKER, "InferencePool")):
        objects = render(values | route | ingress)
        (rule,) = objects["HTTPRoute", "gateway"]["spec"]["rules"]
        assert (rule["backendRefs"][0].get("kind"), rule["timeouts"]) == (kind, {"request": "0s"})
        prefixes = tuple(match["path"]["value"] for match in rule["matches"])
        assert all(path.startswith(prefixes) for path in CODECS)
        assert not any(path.startswith(prefixes) for path in ("/admin", "/metrics"))
        paths = objects["Ingress", "gateway"]["spec"]["rules"][0]["http"]["paths"]
        assert tuple(each["path"] for each in paths) == prefixes


def test_sglangs_roles_have_their_flags_and_declare_their_ports():
    sglang = {"engine": "sglang", "role": "prefill", "cacheEvents": True}
    objects = render(merged(SMALLEST, {"pools": {"a": sglang}}))
    (container,) = pod_of(objects, "pool-a")["spec"]["containers"]
    assert "--disaggregation-mode=prefill" in container["command"]
    assert json.loads(container["command"][-1])["publisher"] == "zmq"
    ports = {each["name"]: each["port"] for each in objects["Service", "pool-a"]["spec"]["ports"]}
    assert ports == {"http": 8000, "kv-events": 5557, "kv-replay": 5657, "kv-transfer": 8998}


def test_two_pools_of_one_model_share_what_is_held_and_may_go_to_zero():
    to_zero = merged(SCALED, {"autoscaling": {"minReplicas": 0}})
    values = {
        "pools": {"a": SCALED, "b": to_zero},
        "settings": {"models": [{"name": "m", "aliases": ["n"]}]},
    }
    objects = render(merged(SMALLEST | MONITORED, values))
    for name in "ab":
        query = objects["ScaledObject", f"pool-{name}"]["spec"]["triggers"][0]["metadata"]["query"]
        assert f'pool="{name}"' in query and 'pool=""}) / 2' in query
    assert settings(objects)["models"] == [{"name": "m", "aliases": ["n"], "scales_to_zero": True}]


def test_an_admin_port_is_scraped_and_is_in_no_service():
    objects = render(merged(SMALLEST | MONITORED, {"gateway": {"adminPort": 9000}}))
    assert settings(objects)["admin_port"] == 9000
    assert [each["name"] for each in objects["Service", "gateway"]["spec"]["ports"]] == ["http"]
    (endpoint,) = objects["PodMonitor", "gateway"]["spec"]["podMetricsEndpoints"]
    assert endpoint["port"] == "admin"
