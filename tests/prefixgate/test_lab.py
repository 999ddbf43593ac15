"""`simulate` and `plan`, as commands."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

from prefixgate.cli import main
from tests.records import record, write_log

SMALL = ["--workload=no-sharing:prompt=8000,output=20", "--workers=2", "--duration=8"]
BLOCKS = 125


@pytest.fixture
def simulate(tmp_path, capsys):
    def simulate(*words):
        assert main(["simulate", "--jobs=2", f"--json={tmp_path}/r.json", *words]) == 0
        return capsys.readouterr().out, json.loads((tmp_path / "r.json").read_text())

    return simulate


@pytest.fixture
def short_log(tmp_path):
    """60 prompts of 8,000 tokens, which one simulated H100 computes at about five a second."""
    fields = {"prompt_tokens": 64 * BLOCKS, "output_tokens": 5, "block_size": 64}
    records = [record(at, blocks=Random(at).randbytes(8 * BLOCKS), **fields) for at in range(60)]
    return f"--workload=usage:path={write_log(tmp_path / 'usage.jsonl', records)}"


def command(folder, *words):
    path = os.pathsep.join([".", str(Path(__file__).parents[2])])
    return subprocess.Popen(
        [sys.executable, "-m", "prefixgate", *words],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def test_a_short_log_is_not_taken_for_a_burst_that_fits(simulate, short_log):
    flags = [short_log, "--workers=2", "--policy=least-load", "--seeds=1"]
    text, _ = simulate(*flags, "--knee", "--rate=8", "--duration=40")
    assert 6 < float(re.search(r"least-load ([\d.]+)/s", text)[1]) < 11.5 and "looped" in text
    summary = simulate(*flags, "--rate=100")[1]["runs"][0]["summary"]
    assert summary["offered_rate"] > 95 and summary["request_rate"] < 12


def test_different_experiments_are_never_one_row(simulate):
    flags = [*SMALL, "--policy", "round-robin", "round-robin", "--seeds=1", "--rate", "8", "8"]
    text, report = simulate(*flags[:-1], "--concurrency", "1", "64")
    assert "seeds" not in text and len(report["runs"]) == 4
    text, report = simulate(*flags, "--cache-tokens", "100000", "200000")
    assert "seeds" not in text
    assert [(run["policy"], run["setup"]["cache"]) for run in report["runs"]] == [
        ("round-robin", 100_000),
        ("round-robin", 200_000),
        ("prefix", "unbounded"),
    ]
    assert "--cache-tokens 100000" in report["command"] and "Profile h100-8b" in text


def test_an_idle_worker_is_in_the_results(simulate):
    _, report = simulate(
        *SMALL, "--workers=8", "--rate=1", "--requests=2", "--seeds=1", "--policy=lmetric"
    )
    assert len(report["runs"][0]["summary"]["requests_by_worker"]) == 8


def test_ctrl_c_keeps_the_finished_runs_beside_a_users_own_benchmark_py(tmp_path):
    for name in ("benchmark", "worker", "router"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('not ours')")
    (tmp_path / "stall.py").write_text(
        "import time\nfrom router.policies import Policy\nclass Stall(Policy):\n"
        "    def choose(self, job, hits):\n"
        "        time.sleep(0.5); print('stalled', flush=True); time.sleep(600)"
    )
    flags = ["--rate=2", "--seeds=1", "--jobs=1", "--json=r.json"]
    process = command(tmp_path, "simulate", *SMALL, *flags, "--policy", "lmetric", "stall.py:Stall")
    assert process.stdout.readline() == "stalled\n"
    os.killpg(process.pid, signal.SIGINT)
    text = process.communicate(timeout=60)[0]
    assert process.returncode == 130 and "Stopped early" in text and "Traceback" not in text
    runs = json.loads((tmp_path / "r.json").read_text())["runs"]
    assert [run["policy"] for run in runs] == ["lmetric"]


def test_a_policys_mistake_ends_a_simulation_with_its_line(tmp_path, capsys):
    (file := tmp_path / "bad.py").write_text(
        "from router.policies import Policy\nclass Bad(Policy):\n"
        "    def choose(self, job, hits): return hits[0]"
    )
    assert main(["simulate", *SMALL, "--rate=2", "--jobs=1", f"--policy={file}:Bad"]) == 1
    assert "bad.py line 3: KeyError" in capsys.readouterr().err


def test_plan_names_the_fewest_workers_and_their_cost(simulate, short_log, capsys):
    flags = ["--rate=18", "--price=2", "--jobs=2", "--seconds=300", "--json"]
    assert main(["plan", short_log, *flags]) == 0
    plan = json.loads(capsys.readouterr().out)
    workers = plan["workers"]
    assert plan["too_short"] and plan["steady"] and plan["cost_per_hour"] == 2 * workers
    tokens_an_hour = 18 * 8005 * 3600
    assert plan["cost_per_million_tokens"] == pytest.approx(2e6 * workers / tokens_an_hour, 0.02)
    others = {other["name"]: other["workers"] for other in plan["alternatives"]}
    assert len(others) == 3 and all(others.values()) and others["with round robin"] >= workers
    flags = ["--rate=18", "--duration=60", "--seeds=1", "--policy=least-load", "--workers"]
    runs = simulate(short_log + ",loop=true", *flags, str(workers), str(workers - 1))[1]["runs"]
    met = {
        run["setup"]["workers"]: run["summary"]["attainment"]
        for run in runs
        if run["policy"] != "prefix"
    }
    assert met[workers] >= 0.9 > met[workers - 1]


def test_plan_says_when_no_fleet_meets_the_slo(capsys):
    assert main(["plan", SMALL[0], "--rate=1", "--slo-ttft=0.05", "--jobs=2"]) == 1
    assert "more workers do not reach the SLO" in capsys.readouterr().out
