"""The Compose file's commands and variables, read by the programs that they start."""

import re

import yaml

from prefixgate.cli import parse
from prefixgate.config.load import load_settings
from tests.tools import ROOT


def services():
    """With defaults filled in, and each required variable set to a value made of its name."""
    text = (ROOT / "deploy/compose.yaml").read_text()
    text = re.sub(r"\$\{(\w+):\?.*?\}", r"value-of-\1", text)
    return yaml.safe_load(re.sub(r"\$\{\w+:-(.*?)\}", r"\1", text))["services"]


def test_the_gateway_has_the_address_and_key_of_the_workers_and_of_redis():
    gateway, worker, redis = map(services().get, ["gateway", "worker", "redis"])
    environ = {name: value for name, value in gateway["environment"].items() if value}
    settings = load_settings(None, environ, {"host": "0.0.0.0"})
    args = parse(["worker", *worker["command"]])

    assert [source.url for source in settings.discovery.dns] == ["http://worker:8100"]
    assert (args.port, args.cache_events) == (None, "true")
    key = worker["environment"]["PREFIXGATE_WORKER_API_KEY"]
    assert settings.worker_api_key.get_secret_value() == key == "value-of-WORKER_KEY"
    password = redis["command"][redis["command"].index("--requirepass") + 1]
    assert settings.redis.url.get_secret_value() == f"redis://:{password}@redis:6379"


def test_only_the_gateway_is_published_and_only_on_loopback():
    ports = {name: service["ports"] for name, service in services().items() if "ports" in service}
    assert ports == {"gateway": ["127.0.0.1:8000:8000"]}
