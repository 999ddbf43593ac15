"""Each baseline makes the choices that its published rule makes."""

from collections import Counter

import pytest

from router.policies import POLICIES, find_policy
from router.scheduling.target import Gauges
from tests.mocks import MockWorker, chat, gateway
from tests.router.fleet_model import Rig, prompt

DOCUMENT = prompt(doc=8000)
QUESTION = prompt(doc=8000, q=1000)


def warmed(policy, **options):
    rig = Rig(policy, **options)
    rig.serve(DOCUMENT, only="A")
    return rig


@pytest.mark.parametrize(
    ("policy", "load_on_holder", "stays"),
    [
        ("sglang", {"requests": 64}, True),
        ("sglang", {"requests": 65}, False),
        ("llm-d-b", {"prefill": 18 * 15_928}, True),
        ("llm-d-b", {"prefill": 18 * 15_928 + 1}, False),
        ("dynamo", {"prefill": 7900}, True),
        ("dynamo", {"prefill": 8100}, False),
        ("dynamo-tuned", {"prefill": 15_900}, True),
        ("dynamo-tuned", {"prefill": 16_100}, False),
        ("lmetric", {"requests": 7}, True),
        ("lmetric", {"requests": 9}, False),
        ("least-load", {"requests": 1}, False),
    ],
)
def test_the_load_at_which_a_policy_leaves_the_holder(policy, load_on_holder, stays):
    rig = warmed(policy)
    rig.load("A", **load_on_holder)
    assert (rig.serve(QUESTION) == "A") == stays


def test_sglang_ignores_a_match_of_under_three_tenths():
    rig = warmed("sglang")
    rig.load("A", requests=1)
    assert rig.serve(prompt(doc=8000, q=19_000)) != "A"


def test_sglang_as_shipped_stays_with_a_worker_that_has_evicted():
    rig = warmed("sglang-shipped", cache_tokens=10_000)
    rig.serve(prompt(other=10_000), only="A")
    rig.load("A", requests=5)
    assert rig.held_by("A", QUESTION) == 0
    assert rig.serve(QUESTION) == "A"


def test_llm_d_scores_trade_a_match_against_the_engines_gauges():
    rig = warmed("llm-d-a")
    rig.scheduler.observe(rig.targets["A"], Gauges(waiting=3, cache_use=0.3))
    assert rig.serve(QUESTION) == "A"
    rig.scheduler.observe(rig.targets["A"], Gauges(waiting=3, cache_use=0.6))
    assert rig.serve(prompt(doc=8000, r=1000)) != "A"


def test_dynamo_counts_a_prefix_in_use_once():
    rig = Rig("dynamo", "AB")
    rig.first_token(rig.submit(DOCUMENT, only="A"))
    rig.serve(DOCUMENT, only="B")
    rig.load("B", prefill=100)
    assert rig.serve(QUESTION) == "A"


def test_dynamos_queue_starts_the_shortest_prefill_first():
    rig = Rig("dynamo-queue", "A")
    first, long, short = (
        rig.submit(prompt(**{k: n})) for k, n in {"x": 9000, "y": 30_000, "z": 9500}.items()
    )
    assert long.waiting and short.waiting
    rig.first_token(first)
    assert long.waiting and short.reservation


def test_consistent_hashing_sticks_until_its_bound():
    rig = Rig("consistent-hash")
    assert len({rig.serve(prompt(doc=8000, q=100 * n)) for n in range(10)}) == 1
    spread = Counter(rig.submit(QUESTION).reservation.target.name for _ in range(120))
    assert max(spread.values()) == 51  # It is passed over once it has more than 1.25 * 120 / 3.


def test_power_of_two_never_takes_the_busiest():
    rig = Rig("power-of-two")
    rig.load("A", requests=1)
    assert {rig.serve(QUESTION) for _ in range(50)} == {"B", "C"}


@pytest.mark.parametrize("policy", [*POLICIES, "tests.documented_policy:Sticky"])
async def test_every_policy_serves_in_the_live_gateway(policy):
    async with MockWorker() as a, MockWorker() as b, gateway(a, b, policy=policy) as front:
        for text in ("", "hi", "long " * 2000):
            assert await front.worker_for(chat(text)) in (a.name, b.name)


def test_a_policy_is_found_by_its_entry_point(tmp_path, monkeypatch):
    package = tmp_path / "mine-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (package / "entry_points.txt").write_text(
        "[prefixgate.policies]\nmine=tests.documented_policy:Sticky"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert find_policy("mine").__name__ == "Sticky"


@pytest.mark.parametrize(
    ("name", "words"),
    [("lmetrik", "mean lmetric"), ("absent:X", "cannot load"), ("json:loads", "not a subclass")],
)
def test_a_wrong_policy_is_named(name, words):
    with pytest.raises(ValueError, match=words):
        find_policy(name)
