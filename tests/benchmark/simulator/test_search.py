"""What counts as a loss, and the limit that sets a scenario's load."""

import math

import pytest

from benchmark.simulator.conditions import Setup
from benchmark.simulator.experiment import Arm
from benchmark.simulator.limit import fleet_limit, mean_request
from benchmark.simulator.search import RIVALS, Result, Score
from benchmark.workloads.model import Load
from benchmark.workloads.registry import make_workload
from prefixgate.cli import main

GOOD = Score(goodput=10, refused=0, end_to_end=1, sustained=True)
SWAMPED = GOOD._replace(sustained=False)


@pytest.mark.parametrize(
    ("own", "rival", "kind"),
    [
        ({"goodput": 9.1, "refused": 0.005, "end_to_end": 1.4}, GOOD, None),
        ({"goodput": 8.9}, SWAMPED, "goodput"),
        ({"refused": 0.02}, GOOD, "refusals"),
        ({"end_to_end": 1.6}, GOOD, "latency"),
        ({"end_to_end": 0.25}, GOOD._replace(end_to_end=0.1), None),
        ({"refused": 0.3, "end_to_end": 9}, SWAMPED, None),
    ],
)
def test_a_loss_is_named(own, rival, kind):
    scores = {"mine": GOOD._replace(**own)} | dict.fromkeys(RIVALS, rival)
    loss = Result(None, scores).loss("mine")
    assert (loss and loss.kind) == kind


def test_the_command_lists_losses_and_counts_every_policys(capsys):
    assert main(["simulate", "--search", "1", "--seed", "1081", "--policy", "round-robin"]) == 0
    out = capsys.readouterr().out
    assert "round-robin lost to sglang: goodput" in out and "  prefixgate simulate --work" in out
    assert [line.split()[0] for line in out.splitlines()[-5:]] == list(RIVALS)


def test_a_swamped_fleet_finishes_requests_at_about_its_limit():
    setup = Setup(workers=1, duration=200, warmup=100)
    limit = fleet_limit(mean_request(make_workload("no-sharing")), setup, math.inf)
    swamped = Arm("no-sharing", "round-robin", Load(rate=1.3 * limit), setup).run().summary
    assert swamped.request_rate == pytest.approx(limit, rel=0.1)
