"""What the chart renders, read by the programs that it is meant for."""

import json
import subprocess

import pytest
import yaml

from prefixgate.cli import parse
from prefixgate.config.load import load_options, load_settings
from tests.deploy.chart import (
    EVERY_OPTION,
    SMALLEST,
    HelmError,
    decoded,
    merged,
    process_of,
    render,
)
from tests.tools import tool
from worker.settings import WorkerOptions

KEYS = ("api-key", "admin-key", "worker-key", "hash-secret", "redis-password")
OWN_SECRETS = {
    "hugging-face": {"token": "hf_example"},
    "my-keys": {key: f"my-{key}" for key in KEYS},
    "my-redis": {"url": "redis://:password@primary"},
}


@pytest.fixture(scope="module")
def objects():
    return render(EVERY_OPTION)


def pod_of(objects, name):
    return objects["Deployment", name]["spec"]["template"]


def process(objects, name):
    def read_secret(name):
        return OWN_SECRETS.get(name) or decoded(objects["Secret", name.removeprefix("prefixgate-")])

    return process_of(pod_of(objects, name)["spec"]["containers"][0], read_secret)


def settings_of(objects, name, folder):
    command, environ = process(objects, name)
    args = parse(command[1:])
    (folder / "config.yaml").write_text(decoded(objects["Secret", "settings"])["config.yaml"])
    return load_settings(str(folder / "config.yaml"), environ, {"host": args.host})


def test_the_gateway_loads_its_settings(objects, tmp_path):
    settings = settings_of(objects, "gateway", tmp_path)
    keys = decoded(objects["Secret", "keys"])
    assert settings.api_key.get_secret_value() == keys["api-key"]
    assert settings.admin_key.get_secret_value() == keys["admin-key"]
    assert settings.worker_api_key.get_secret_value() == keys["worker-key"]
    assert settings.secret.get_secret_value() == keys["hash-secret"]
    assert keys["redis-password"] in settings.redis.url.get_secret_value()

    given = EVERY_OPTION["settings"]
    assert [key.get_secret_value() for key in settings.tenants[0].keys] == given["tenants"][0][
        "keys"
    ]
    assert settings.pins[0].system == given["pins"][0]["system"]
    assert settings.batch.tenant_bytes == given["batch"]["tenant_bytes"]
    assert (settings.usage.output, str(settings.usage.folder)) == ("folder", "/usage")

    large, own, running = settings.discovery.kubernetes
    assert (large.labels, large.hourly_cost) == (
        {"pool": "large", "gpu": "h100", "spot": "no"},
        2.5,
    )
    assert (own.service, own.labels) == ("prefixgate-pool-own", {"pool": "own"})
    assert (running.namespace, running.service, running.port) == ("elsewhere", "sglang", "api")
    assert (running.cache_tokens, running.events_port) == (4_000_000, 6000)
    assert running.api_key.get_secret_value() == "sk-running-example"


def test_one_gateway_owns_the_batches(objects, tmp_path):
    owner, other = (settings_of(objects, name, tmp_path).batch for name in ("batches", "gateway"))
    assert (owner.folder, owner.owner_url) == ("/batches/data", None)
    assert (other.folder, other.owner_url) == (None, "http://prefixgate-batches:8000")
    assert objects["Deployment", "batches"]["spec"]["strategy"] == {"type": "Recreate"}


def test_with_the_users_secrets_every_rendering_is_the_same(tmp_path):
    values = SMALLEST | {
        "existingSecret": "my-keys",
        "redis": {"urlSecret": "my-redis"},
        "settings": {"redis": {"sentinels": ["sentinel:26379"]}},
    }
    objects = render(values)
    assert objects == render(values)
    assert not {name for _, name in objects} & {"keys", "redis"}
    settings = settings_of(objects, "gateway", tmp_path)
    assert settings.api_key.get_secret_value() == "my-api-key"
    assert settings.redis.url.get_secret_value() == OWN_SECRETS["my-redis"]["url"]
    assert (settings.redis.sentinels, settings.usage.output) == (["sentinel:26379"], "stdout")


def test_a_pool_overrides_its_defaults_even_with_zero_and_false(objects):
    command, _ = process(objects, "pool-own")
    args = vars(parse(command[1:]))
    flags = {name: args[name] for name in ("model", "cache_tokens", "cache_events")}
    options = load_options(WorkerOptions, flags)
    assert (options.cache_tokens, options.cache_events) == (4096, False)
    strategy = objects["Deployment", "pool-own"]["spec"]["strategy"]
    assert strategy["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}


def test_vllm_publishes_events_where_the_gateway_listens(objects, tmp_path):
    command, environ = process(objects, "pool-large")
    settings = settings_of(objects, "gateway", tmp_path)
    service = settings.discovery.kubernetes[0]
    assert json.loads(command[command.index("--kv-events-config") + 1]) == {
        "enable_kv_cache_events": True,
        "publisher": "zmq",
        "endpoint": f"tcp://*:{service.events_port}",
        "replay_endpoint": f"tcp://*:{service.replay_port}",
    }
    assert environ["VLLM_API_KEY"] == settings.worker_api_key.get_secret_value()
    assert f"--served-model-name={EVERY_OPTION['pools']['large']['servedName']}" in command
    assert "--shutdown-timeout=120" in command


def test_roles_and_a_host_tier_reach_vllm_and_the_gateway(tmp_path):
    vllm = {"engine": "vllm", "image": "vllm", "model": "m"}
    pools = {"p": vllm | {"role": "prefill", "hostCacheGiB": 64}, "d": vllm | {"role": "decode"}}
    objects = render(EVERY_OPTION | {"pools": pools})
    configs = {}
    for name in pools:
        command = pod_of(objects, f"pool-{name}")["spec"]["containers"][0]["command"]
        assert "--long-prefill-token-threshold=2048" in command
        configs[name] = json.loads(command[command.index("--kv-transfer-config") + 1])
        assert configs[name]["kv_load_failure_policy"] == "recompute"
    nixl, offloading = configs["p"]["kv_connector_extra_config"]["connectors"]
    assert (nixl["kv_role"], configs["d"]["kv_role"]) == ("kv_producer", "kv_consumer")
    assert offloading["kv_connector_extra_config"] == {"cpu_bytes_to_use": 64 * 2**30}
    services = settings_of(objects, "gateway", tmp_path).discovery.kubernetes
    told = {(each.role, each.short_prefills_first) for each in services}
    assert told == {("prefill", True), ("decode", True)}


def test_only_events_that_need_a_key_are_on_by_default():
    objects = render(
        EVERY_OPTION
        | {
            "pools": {
                name: {key: value for key, value in pool.items() if key != "cacheEvents"}
                for name, pool in EVERY_OPTION["pools"].items()
            }
        }
    )
    assert "--cache-events=true" in process(objects, "pool-own")[0]
    assert "--kv-events-config" not in process(objects, "pool-large")[0]


@pytest.mark.parametrize("name, seconds", [("gateway", 10 + 300.5), ("pool-large", 5 + 120)])
def test_the_grace_period_outlasts_the_drain(objects, name, seconds):
    assert pod_of(objects, name)["spec"]["terminationGracePeriodSeconds"] > seconds


def test_autoscaling_follows_its_own_release_and_model(objects, tmp_path):
    assert "replicas" not in objects["Deployment", "pool-large"]["spec"]
    job = f"ns/{objects['PodMonitor', 'gateway']['metadata']['name']}"
    model = json.dumps(EVERY_OPTION["pools"]["large"]["servedName"])
    triggers = objects["ScaledObject", "pool-large"]["spec"]["triggers"]
    queries = {each["metadata"]["threshold"]: each["metadata"]["query"] for each in triggers}

    def case(query, series, *answer):
        return {
            "interval": "15s",
            "input_series": [{"series": name, "values": f"{value}+0x12"} for name, value in series],
            "promql_expr_test": [
                {"expr": query, "eval_time": "2m", "exp_samples": [{"value": v} for v in answer]}
            ],
        }

    cases, up = [], f'up{{job="{job}"}}'
    for threshold, metric in [("0.5", "queued_work_seconds"), ("32", "open_requests")]:
        series = f'prefixgate_{metric}{{job="{job}",model={model}'
        own = [(f'{series},pool="large"}}', 3), (f"{series}}}", 4)]  # The second is held.
        others = [
            (f'{series},pool="another"}}', 100),
            (f'prefixgate_{metric}{{job="{job}",model="other"}}', 100),
            (f'prefixgate_{metric}{{job="other",model={model}}}', 100),
        ]
        cases += [
            case(queries[threshold], [(up, 1), *own, *others], 7),
            case(queries[threshold], [(up, 1), *others], 0),
            case(queries[threshold], [(up, 0)]),  # No answer, so KEDA changes nothing.
        ]
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"tests": cases}))
    command = [tool("promtool"), "test", "rules", tmp_path / "test.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def pool(**fields):
    return {"pools": {"a": fields}}


SCALED = {"image": "worker", "model": "m", "autoscaling": {"enabled": True}}
MONITORED = {"monitoring": {"podMonitor": True, "prometheusUrl": "http://prometheus"}}


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"gateway": {"image": ""}}, "gateway.image is missing"),
        ({"gateway": {"replica": 3}}, "replica"),
        ({"pools": {"a": None}}, "there are no workers"),
        ({"pools": {"Big_Pool": {}}}, "Big_Pool"),
        ({"pools": {"a" * 50: {"image": "worker", "model": "m"}}}, "over 63 characters"),
        (pool(model=""), "pools.a.model is missing"),
        (pool(engine="other"), "pools/a/engine"),
        (pool(labels={"tenant": "x"}), "labels.tenant is a reserved name"),
        (pool(podSpec={"volumes": []}), "podSpec.volumes would replace"),
        (pool(labels={"spot": True}), "labels/spot"),
        (pool(service={"name": "vllm"}), "pools.a.image has no effect"),
        (pool(apiKey="sk-example"), "pools.a.apiKey is only for"),
        (pool(**SCALED), "needs monitoring.prometheusUrl"),
        (pool(autoscaling={"enabled": True, "minReplicas": 9}) | MONITORED, "above maxReplicas"),
        ({"picker": {"enabled": True}}, "networkPolicy.proxies is missing"),
        ({"gateway": {"enabled": False}}, "nothing would serve"),
        ({"httpRoute": {"enabled": True}}, "parentRefs is missing"),
        ({"settings": {"tenants": [{"name": "acme"}]}}, "acme has no keys"),
        ({"settings": {"api_key": "sk-example"}}, "use existingSecret"),
        ({"settings": {"redis": {"url": "redis://other"}}}, "use redis.urlSecret"),
        ({"settings": {"redis": {"cluster": True}}}, "need redis.urlSecret"),
        ({"settings": {"tenants": [{"name": "acme", "keys": ["short"]}]}}, "tenants/0/keys"),
    ],
)
def test_bad_values_are_refused_with_their_cause(change, cause):
    with pytest.raises(HelmError, match=cause):
        render(merged(SMALLEST, change))
