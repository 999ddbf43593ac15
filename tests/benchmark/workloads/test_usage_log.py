import json
from random import Random

import pytest

from benchmark.workloads.model import WorkloadError
from benchmark.workloads.registry import make_workload
from prefixgate.cli import main
from tests.mocks import chat, gateway
from tests.records import logged, record, write_log
from tests.router.callers import emulated
from tests.support import MODEL


async def test_a_replay_of_a_gateways_log_has_the_hits_that_the_gateway_had(tmp_path):
    usage = {"folder": str(tmp_path), "block_hashes": True}
    async with emulated() as url, gateway(url, tokenizer=MODEL, usage=usage) as front:
        for number in range(3):
            texts = [f"Chat {number} begins. " * 30]
            for _ in range(3):
                reply = await front.post(chat(*texts, max_tokens=100, ignore_eos=True))
                texts += [reply.json()["choices"][0]["message"]["content"], "Go on."]
    records = logged(tmp_path)
    hits = sum(one["cached_tokens"] for one in records) / sum(
        one["prompt_tokens"] for one in records
    )
    flags = ["--policy=prefix", "--workers=1", "--seeds=1", "--jobs=1", "--rate=0.2"]
    main(["simulate", f"--workload=usage:path={tmp_path}", *flags, f"--json={tmp_path}/out"])
    summary = json.loads((tmp_path / "out").read_text())["runs"][0]["summary"]
    assert summary["hit_rate"] == pytest.approx(hits, abs=0.01)


def traced(at, blocks=b"12345678", **fields):
    return record(at, **{"block_size": 4, "blocks": blocks, "prompt_tokens": 5} | fields)


def turns(tmp_path, records, options=""):
    workload = make_workload(f"usage:path={write_log(tmp_path / 'log', records)}{options}")
    return workload, [session.turns[0] for session in workload.sessions(Random(0))]


def test_refused_demand_is_replayed_and_bad_requests_and_batches_are_not(tmp_path):
    workload, found = turns(
        tmp_path,
        [
            traced(20, prompt_tokens=13, output_tokens=7),
            traced(0, outcome="rejected", error="queue_full", worker=None),
            traced(1, outcome="rejected", error="http_400"),
            traced(10, outcome="cancelled", worker=None),
            traced(2, batch=True),
            traced(3, model="other"),
        ],
        ",model=m",
    )
    assert [(turn.prompt.tokens, turn.output_tokens) for turn in found] == [(5, 7), (5, 7), (13, 7)]
    assert (
        len(found[2].prompt.hashes) == 24 and found[2].prompt.hashes[:8] == found[0].prompt.hashes
    )
    assert (workload.block_size, workload.default_load.rate) == (4, 2 / 20)


@pytest.mark.parametrize(
    ("records", "options", "cause"),
    [
        ([record(prompt_tokens=5)], "", "set usage.block_hashes"),
        ([traced(0), traced(1, model="other")], "", "several models"),
        ([traced(0), traced(1, block_size=2)], "", "block_size changes"),
        ([traced(0)], ",since=2027-02-01", "no request to replay"),
        ([traced(0)], ",since=01/02/2027", "should be an age"),
    ],
)
def test_a_log_that_cannot_be_replayed_says_why(records, options, cause, tmp_path):
    with pytest.raises(WorkloadError, match=cause):
        turns(tmp_path, records, options)
