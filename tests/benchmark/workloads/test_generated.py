from collections import Counter
from statistics import mean

import pytest

from benchmark.workloads.registry import make_workload

NAMES = ["chat", "agents", "documents", "groups", "hot-prefix", "no-sharing"]


def prefixes(sessions):
    return [session.turns[0].prompt[0] for session in sessions]


@pytest.mark.parametrize("name", NAMES)
def test_the_seed_alone_decides_the_traffic(draw, name):
    assert draw(name, 20) == draw(name, 20) != draw(name, 20, seed=2)


@pytest.mark.parametrize("name", NAMES)
def test_mean_turns_is_true(draw, name):
    turns = mean(len(session.turns) for session in draw(name))
    assert turns == pytest.approx(make_workload(name).mean_turns, rel=0.08)


@pytest.mark.parametrize(("name", "count"), [("chat", 16), ("hot-prefix", 1), ("no-sharing", 1000)])
def test_how_many_prefixes_there_are(draw, name, count):
    assert len(set(prefixes(draw(name)))) == count


def test_agents_stop_at_max_tokens(draw):
    def last_prompt(turns):
        said = sum(part.tokens for turn in turns for part in turn.prompt)
        return said + sum(turn.output_tokens for turn in turns[:-1])

    longest = max(last_prompt(session.turns) for session in draw("agents:max_tokens=50000", 100))
    assert 49_000 < longest <= 50_000


def test_documents_follow_their_popularity(draw):
    zipf = Counter(prefixes(draw("documents")))
    uniform = Counter(prefixes(draw("documents:popularity=uniform")))
    assert max(zipf.values()) > 120 > 15 > max(uniform.values())
    assert all(4_000 <= document.tokens <= 48_000 for document in uniform)


@pytest.mark.parametrize(
    ("order", "expected"), [("grouped", "AABB"), ("round-robin", "ABAB"), ("shuffled", "ABAB")]
)
def test_group_order_without_shuffling(draw, order, expected):
    shared = prefixes(draw(f"groups:groups=2,size=2,order={order}"))
    assert "".join("A" if part == shared[0] else "B" for part in shared) == expected
