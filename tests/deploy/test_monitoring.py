"""The metrics, the alert rules and the dashboard, checked by promtool and against each other."""

import json
import re
import subprocess

import pytest
import yaml

from tests.mocks import MockWorker, chat, gateway
from tests.support import samples
from tests.tools import ROOT, tool

DEPLOY = ROOT / "deploy"
ALERTS, DASHBOARD = (
    DEPLOY / "helm/prefixgate/files" / n for n in ("alerts.yaml", "dashboard.json")
)
VARIABLES = {"$__rate_interval": "1m", "$job": ".*", "$model": ".*", "$label": "gpu"}


def promtool(*arguments, text=None):
    result = subprocess.run(
        [tool("promtool"), *arguments], input=text, text=True, capture_output=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
async def exposition():
    async with MockWorker() as worker:
        async with gateway({"url": worker.url, "labels": {"gpu": "h100"}}) as front:
            await front.post(chat("hi", stream=True))
            return (await front.http.get("/metrics")).text


def dashboard_queries():
    text = DASHBOARD.read_text()
    for name, value in VARIABLES.items():
        text = text.replace(name, value)
    return [target["expr"] for panel in json.loads(text)["panels"] for target in panel["targets"]]


def test_every_query_in_deploy_names_a_metric_that_exists(exposition):
    exported = {sample.name for sample in samples(exposition)}
    assert all(re.search(r"prefixgate_\w+", query) for query in dashboard_queries())
    for file in (DEPLOY / "helm").rglob("*.*"):
        assert set(re.findall(r"prefixgate_\w+", file.read_text())) <= exported, file


def test_the_docs_list_every_metric(exposition):
    listed = re.findall(r"(?m)^\| `(\w+)`", (ROOT / "docs/monitoring.md").read_text())
    assert set(re.findall(r"# TYPE prefixgate_(\w+)", exposition)) <= set(listed)


def test_promtool_passes_the_metrics_the_rules_and_the_dashboard(exposition, tmp_path):
    promtool("check", "metrics", text=exposition)
    rules = [{"record": f"q{n}", "expr": query} for n, query in enumerate(dashboard_queries())]
    (tmp_path / "queries").write_text(yaml.safe_dump({"groups": [{"name": "g", "rules": rules}]}))
    promtool("check", "rules", ALERTS, tmp_path / "queries")


WELL = {
    "ready{}": "1x60",
    'model_workers{model="m"}': "2x60",
    'worker_up{worker="w"}': "1x60",
    'requests_total{model="m",outcome="ok"}': "0+100x60",
    'requests_total{model="m",outcome="error"}': "0+1x60",
    'held_seconds_bucket{model="m",le="2.0"}': "0+99x60",
    'held_seconds_count{model="m"}': "0+100x60",
    'tokens_total{model="m",kind="prompt"}': "0+1000x60",
    'tokens_total{model="m",kind="predicted"}': "0+800x60",
    'tokens_total{model="m",kind="cached"}': "0+750x60",
    'routing_doubts_total{model="m",why="token_mismatch"}': "0+1x60",
    'dependency_up{dependency="redis"}': "1x60",
    "usage_dropped_total{}": "0x60",
}
FAULTS = {
    "NoWorkers": {"ready{}": "0x60"},
    "ModelDown": {'model_workers{model="m"}': "0x60"},
    "Errors": {'requests_total{model="m",outcome="error"}': "0+10x60"},
    "WorkerDown": {'worker_up{worker="w"}': "0x60"},
    "Overloaded": {'held_seconds_bucket{model="m",le="2.0"}': "0+50x60"},
    "HitsBelowPrediction": {'tokens_total{model="m",kind="cached"}': "0+300x60"},
    "RoutingDoubts": {'routing_doubts_total{model="m",why="token_mismatch"}': "0+50x60"},
    "DependencyDown": {'dependency_up{dependency="redis"}': "0x60"},
    "UsageDropped": {"usage_dropped_total{}": "0+1x60"},
}


def test_each_fault_fires_its_own_alert_and_a_well_fleet_none(tmp_path):
    def case(changes, *alerts):
        series = [{"series": f"prefixgate_{s}", "values": v} for s, v in (WELL | changes).items()]
        firing = [{"labels": f'{{alertname="Prefixgate{name}"}}', "value": 1} for name in alerts]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        check = {"expr": query, "eval_time": "45m", "exp_samples": firing}
        return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}

    [group] = yaml.safe_load(ALERTS.read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == {f"Prefixgate{name}" for name in FAULTS}
    cases = [case({}), *(case(changes, name) for name, changes in FAULTS.items())]
    (tmp_path / "test").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": cases}))
    promtool("test", "rules", tmp_path / "test")
