import csv
import gzip
import json
import subprocess
import sys
from random import Random

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefixgate.cli import main
from router.accounting.statistics import Statistics
from router.accounting.token_times import token_seconds
from tests.mocks import MockWorker, chat, gateway, usage
from tests.records import record, write_log

FAST = {"worker": "a", "labels": {"gpu": "h100", "provider": "acme"}, "hourly_cost": 180.0}
SLOW = {"worker": "b", "labels": {"gpu": "l4", "provider": "=cmd|x"}, "hourly_cost": 1.0}
RECORDS = [
    record(
        0,
        **FAST,
        tenant="x",
        prompt_tokens=900,
        cached_tokens=0,
        output_tokens=100,
        ttft=0.5,
        duration=10,
    ),
    record(
        1770,
        **FAST,
        tenant="y",
        prompt_tokens=900,
        cached_tokens=720,
        predicted_tokens=900,
        output_tokens=100,
        ttft=0.1,
        duration=30,
        prefill_saved=2,
    ),
    record(0, **SLOW, tenant="y", prompt_tokens=500, predicted_tokens=100, duration=7200),
    record(5, **SLOW, tenant="y", prompt_tokens=9999, outcome="rejected"),
    record(86400, worker=None, tenant="y", prompt_tokens=9999, outcome="error"),
]


@pytest.fixture
def log(tmp_path):
    return write_log(tmp_path / "usage-1.jsonl", RECORDS)


@pytest.fixture
def stats(capsys):
    def stats(*arguments, status=0):
        assert main(["stats", *map(str, arguments)]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return stats


def test_the_table_compares_gpus_and_providers(log, stats):
    lines = stats(log, "--by", "gpu, Provider").splitlines()[1:]
    assert [line.split()[:-3] for line in lines] == [
        line.split()
        for line in (
            "h100 acme   2 0 1,800 200 40.0% 50.0% 0.100 0.500 2.0 0.01 2.00",
            "l4   =cmd|x 2 1   500   0     - 20.0%     -     -   - 2.00 2.00",
            "-    -      1 1     0   0     -     -     -     -   - 0.00    -",
            "all         5 2 2,300 200 40.0% 43.5% 0.100 0.500 2.0 2.01 4.00",
        )
    ]


def test_json_shares_a_worker_out_by_time_and_csv_holds_no_formula(log, stats):
    groups = json.loads(stats(log, "--by", "tenant", "--json"))["groups"]
    assert [(g["by"], g["cost"]) for g in groups] == [
        ({"tenant": "x"}, 0.5),
        ({"tenant": "y"}, 3.5),
    ]
    rows = list(csv.DictReader(stats(log, "--by=provider", "--format=csv").splitlines()))
    assert [(row["provider"], row["hit_rate"]) for row in rows] == [
        ("'=cmd|x", ""),
        ("acme", "0.4"),
        ("", ""),
    ]


def test_times_are_grouped_and_cut_in_utc(log, stats):
    def requests(*flags):
        groups = json.loads(stats(log, "--json", *flags))["groups"]
        return {next(iter(group["by"].values())): group["requests"] for group in groups}

    assert requests("--by=day") == {"2027-01-04": 4, "2027-01-05": 1}
    assert requests("--by=hour", "--until=2027-01-05") == {"2027-01-04T12:00Z": 4}
    assert requests("--since=2027-01-04T13:10+01:00") == {"m": 2}
    assert requests("--until=36500d") == {}


def test_a_log_counts_once_however_it_was_saved(log, stats, tmp_path, caplog):
    clean, text = stats(log), log.read_text()
    assert stats(log, tmp_path) == clean
    (packed := tmp_path / "log.gz").write_bytes(gzip.compress(log.read_bytes()))
    (saved := tmp_path / "saved.txt").write_text("\ufeff" + text.replace("\n", "\r\n\n"))
    assert stats(packed) == stats(saved) == clean and not caplog.text

    lines = ["INFO Listening", *text.splitlines(), text[:40]]
    piped = "\n".join(f"[pod/gateway-1/gateway] {line}" for line in lines)
    command = [sys.executable, "-m", "prefixgate", "stats", "-"]
    result = subprocess.run(command, input=piped, text=True, capture_output=True)
    assert result.stdout == clean
    assert "left out 2 lines that are not records (line 1" in result.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"prompt": "hi"}\n', "one usage record a line, in UTF-8 (line 1: Object missing"),
        (b'{"format": 2}\n', "is in format 2"),
        ("{}".encode("utf-16"), "in UTF-8"),
        (None, "No such file"),
    ],
)
def test_a_bad_log_is_refused_with_its_cause(content, cause, tmp_path, stats):
    if content:
        (tmp_path / "log").write_bytes(content)
    assert cause in stats(tmp_path / "log", status=1)


def test_torn_files_spoil_only_their_last_lines(log, stats, tmp_path, caplog):
    clean, line = stats(log), msgspec.json.encode(record(labels={"zone": "Zürich"}))
    (tmp_path / "half.jsonl").write_bytes(line[: line.index(b"rich") - 1])
    (tmp_path / "gone.jsonl").symlink_to("nothing")
    log.with_suffix(".jsonl.gz").write_bytes(gzip.compress(log.read_bytes()))
    assert stats(tmp_path) == clean
    assert "half.jsonl: left out 1 lines" in caplog.text


def test_a_reader_that_leaves_early_gets_no_traceback(tmp_path):
    log = write_log(tmp_path / "log", [record(worker=str(n)) for n in range(3000)])
    line = f"{sys.executable} -m prefixgate stats {log} --by worker | head -1"
    assert subprocess.run(line, shell=True, capture_output=True).stderr == b""


def test_a_misspelt_label_is_pointed_out(log, capsys):
    main(["stats", str(log), "--by", "gpus"])
    assert "'gpus'. There are: gpu, provider, tenant" in capsys.readouterr().err


async def test_with_no_settings_it_finds_what_a_gateway_wrote(stats, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert "no request is on record" in stats(status=1)
    async with MockWorker() as worker:
        worker.usage = usage(1000, 250)
        async with gateway({"url": worker.url, "labels": {"gpu": "h100"}}) as front:
            await front.post(chat("hi"))
    assert stats("--by", "gpu").splitlines()[1].split()[:6] == [
        "h100",
        "1",
        "0",
        "1,000",
        "2",
        "25.0%",
    ]


@settings(max_examples=50)
@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("xy"), *[st.integers(1, 999)] * 2))
)
def test_groups_share_out_exactly_the_cost_of_busy_seconds(requests):
    records = [
        record(at, worker=worker, tenant=tenant, duration=duration, hourly_cost=3600)
        for worker, tenant, at, duration in requests
    ]
    cost = len({(w, second) for w, _, at, took in requests for second in range(at, at + took)})
    groups = Statistics(records, ["tenant"]).by_group().values()
    assert sum(figures.cost for figures in groups) == pytest.approx(cost)


def test_like_workers_differ_by_their_price_whatever_their_hit_rates(tmp_path, stats):
    """Each takes 1 ms for an uncached token, 0.01 ms for a cached one and 20 ms for an output."""
    random, records = Random(0), []
    for worker, price, hit_rate in [("cheap", 3600, 0.95), ("dear", 2.8 * 3600, 0.2)]:
        for number in range(200):
            prompt, output = random.randint(2000, 9000), random.randint(20, 200)
            cached = round(prompt * hit_rate * random.uniform(0.7, 1))
            ttft = (prompt - cached) * 1e-3 + cached * 1e-5 + 0.03
            counts = {"prompt_tokens": prompt, "cached_tokens": cached, "output_tokens": output}
            times = {"ttft": ttft, "duration": ttft + (output - 1) * 0.02}
            records.append(record(20 * number, worker=worker, hourly_cost=price, **counts, **times))
    log = write_log(tmp_path / "log.jsonl", records)
    groups = json.loads(stats(log, "--by=worker", "--json"))["groups"]
    for group, price in zip(groups, (1, 2.8), strict=True):
        costs = [group[f"cost_per_million_{kind}"] for kind in ("cached", "uncached", "output")]
        assert costs == pytest.approx([10 * price, 1000 * price, 20_000 * price], rel=0.02)


@settings(max_examples=50)
@given(st.lists(st.tuples(*[st.integers(0, 30)] * 6), min_size=1, max_size=12))
def test_the_kinds_of_token_share_out_exactly_the_busy_seconds(requests):
    timings = [(at, at + wait, at + wait + rest, *tokens) for at, wait, rest, *tokens in requests]
    seconds = token_seconds(np.array(timings, float))
    busy = {second for sent, _, end, *_ in timings for second in range(sent, end)}
    assert seconds.min() >= -1e-9 and seconds.sum() == pytest.approx(len(busy))
