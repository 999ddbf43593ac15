import gzip
import json
from random import Random

import pytest

from benchmark.workloads.model import WorkloadError
from benchmark.workloads.registry import make_workload
from router.tokenizer.blocks import count_blocks, hash_at


def row(timestamp, ids, tokens):
    return {"timestamp": timestamp, "input_length": tokens, "output_length": 5, "hash_ids": ids}


def request(ids, **more):
    return {"in": len(ids) * 64 + 3, "out": 7, "hash_ids": list(ids), **more}


def blocks(turn):
    hashes = turn.prompt.hashes
    return {hash_at(hashes, block) for block in range(count_blocks(hashes))}


@pytest.fixture
def trace(jsonl):
    return jsonl([row(1000, [0, 1, 2], 1100), row(1500, [0, 3], 1024), row(5000, [0, 1], 1024)])


@pytest.fixture
def record(tmp_path):
    def write(name, requests):
        content = json.dumps({"block_size": 64, "requests": requests}).encode()
        (tmp_path / f"{name}.json.gz").write_bytes(gzip.compress(content))
        return f"agent-sessions:path={tmp_path}"

    return write


def test_mooncake_keeps_its_times_and_whole_blocks(draw, trace):
    rate = make_workload(f"mooncake:path={trace}").default_load.rate
    sessions = draw(f"mooncake:path={trace}")
    assert [session.start / rate for session in sessions] == [0, 0.5, 4]
    first, second, third = (blocks(session.turns[0]) for session in sessions)
    assert first == third
    assert (len(first), len(first & second)) == (2, 1)


def test_a_loop_goes_on_under_fresh_hashes(draw, trace):
    sessions = draw(f"mooncake:path={trace},loop=true", 6)
    assert [session.start for session in sessions] == [0, 0.25, 2, 3, 3.25, 5]
    assert not blocks(sessions[0].turns[0]) & blocks(sessions[3].turns[0])


def test_the_seed_chooses_where_a_loop_starts(draw, trace):
    runs = [draw(f"mooncake:path={trace},loop=true", 2, seed, shuffle=True) for seed in range(20)]
    assert {(one.start, two.start) for one, two in runs} == {(0, 0.25), (0, 1.75), (0, 1)}


def test_long_prompts_are_cut(draw, trace):
    turn = draw(f"mooncake:path={trace},max_tokens=600")[0].turns[0]
    assert (turn.prompt.tokens, len(blocks(turn))) == (600, 1)


def test_an_infinite_timestamp_is_named(jsonl):
    path = jsonl([row(0, [0], 512), row(float("inf"), [0], 512)])
    with pytest.raises(WorkloadError, match=r"line 2: .*timestamp"):
        make_workload(f"mooncake:path={path}")


def test_bailian_blocks_match_only_after_the_same_prefix(draw, jsonl):
    path = jsonl([row(0, [1, 2, 9], 48), row(2, [2, 1, 9], 48), row(4, [1, 2, 8], 48)])
    first, swapped, forked = (blocks(one.turns[0]) for one in draw(f"bailian:path={path}"))
    assert (len(first & swapped), len(first & forked)) == (0, 2)
    assert make_workload(f"bailian:path={path}").default_load.rate == 0.5
    with pytest.raises(WorkloadError, match="line 1: 3 hash_ids do not fit 48 tokens"):
        make_workload(f"mooncake:path={path}")


def test_agent_sessions_inline_subagents_and_stop_at_max_tokens(draw, record):
    subagent = {"type": "subagent", "requests": [request([7], think_time=None)]}
    record("empty", [request(range(9))])
    requests = [request([1]), subagent, request([1, 2], think_time=99), request(range(9))]
    once, again = draw(record("kept", [*requests, request([1])]) + ",max_tokens=500", 2)
    seen = [(turn.prompt.tokens, turn.think) for turn in once.turns]
    assert seen == [(67, 0), (67, 0), (131, 60)]
    assert blocks(once.turns[0]) < blocks(once.turns[2])
    assert not blocks(once.turns[0]) & blocks(again.turns[0])


def test_agent_prompts_share_exactly_what_their_ids_share(draw, record):
    random, prompts = Random(0), [[0]]
    for number in range(1, 30):
        kept = prompts[-1][: -random.choice([1, 1, 3, 60])]
        prompts.append(kept + [number * 100 + i for i in range(random.randint(1, 50))])
    turns = draw(record("one", [request(ids) for ids in prompts]), 1)[0].turns
    hashed = [blocks(turn) for turn in turns]
    expected = [len(set(one) & set(other)) for one in prompts for other in prompts]
    assert [len(one & other) for one in hashed for other in hashed] == expected


def test_a_bad_session_is_named(record):
    with pytest.raises(WorkloadError, match=r"bad.json.gz: .*requests\[1\].in"):
        make_workload(record("bad", [request([1]), {"in": "many"}]))
