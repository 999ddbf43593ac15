"""Looks for scenarios in which a policy loses to a simple one."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

from tqdm import tqdm

from benchmark.results import Summary
from benchmark.simulator.scenarios import Scenario, draw_scenario

RIVALS = ("round-robin", "least-load", "dynamo-tuned", "lmetric", "sglang")
LEAST_GOODPUT = 0.9
MORE_REFUSED = 0.01
MOST_SLOWDOWN = 1.5
NOTICEABLE_SECONDS = 0.2
KEEPING_UP = 0.95


class Score(NamedTuple):
    """What a loss is judged by."""

    goodput: float
    refused: float
    """As a share of the requests."""
    end_to_end: float
    """The mean, of those that were served."""
    sustained: bool
    """Whether it finished requests about as fast as they came, or nearly all in time."""

    @classmethod
    def of(cls, summary: Summary) -> Score:
        unserved = sum(summary.failures.get(cause, 0) for cause in ("refused", "unfinished"))
        refused = unserved / max(summary.requests, 1)
        kept_up = summary.request_rate >= KEEPING_UP * summary.offered_rate
        return cls(
            summary.goodput,
            refused,
            summary.end_to_end.mean if summary.end_to_end else 0.0,
            refused < MORE_REFUSED and (kept_up or summary.attainment >= 0.9),
        )


class Loss(NamedTuple):
    kind: str
    """`refusals`, `goodput` or `latency`."""
    rival: str
    detail: str


class Result(NamedTuple):
    """One scenario, with every policy's score in it."""

    scenario: Scenario
    scores: dict[str, Score]

    def loss(self, policy: str) -> Loss | None:
        """How a policy lost to the best of the other rivals, if it did."""
        own = self.scores[policy]
        rivals = {name: self.scores[name] for name in RIVALS if name != policy}
        sustaining = [name for name, score in rivals.items() if score.sustained]
        for name in sustaining:
            if own.refused > rivals[name].refused + MORE_REFUSED:
                return Loss("refusals", name, f"refused {own.refused:.0%}")
        name = max(rivals, key=lambda name: rivals[name].goodput)
        if own.goodput < LEAST_GOODPUT * (best := rivals[name].goodput):
            return Loss("goodput", name, f"goodput {own.goodput:.3g}/s against {best:.3g}")
        for name in sorted(sustaining, key=lambda name: rivals[name].end_to_end)[:1]:
            best = rivals[name].end_to_end
            if own.end_to_end > max(MOST_SLOWDOWN * best, best + NOTICEABLE_SECONDS):
                return Loss(
                    "latency", name, f"{own.end_to_end:.3g} s end to end against {best:.3g}"
                )
        return None


def try_scenario(policies: Sequence[str], seed: int) -> Result:
    scenario, names = draw_scenario(seed), dict.fromkeys([*policies, *RIVALS])
    return Result(scenario, {name: Score.of(scenario.arm(name).run().summary) for name in names})


def search(pool: Executor, policies: Sequence[str], seeds: range) -> list[Result]:
    results = pool.map(partial(try_scenario, policies), seeds)
    return list(tqdm(results, total=len(seeds), unit="scenario", disable=None, leave=False))


def describe(results: Sequence[Result], policies: Iterable[str]) -> str:
    """Each loss of `policies` with its command, and then every policy's count."""
    lines = []
    for policy in policies:
        for result in results:
            if loss := result.loss(policy):
                lines.append(f"{policy} lost to {loss.rival}: {loss.detail}")
                lines.append(f"  {result.scenario.command([policy, loss.rival])}\n")
    kinds = "refusals", "goodput", "latency"
    width = max(map(len, results[0].scores))
    lines.append(f"Simulated: scenarios lost, of {len(results)}")
    lines.append(f"{'policy':{width}}  {'lost':>5}" + "".join(f"{kind:>10}" for kind in kinds))
    for policy in results[0].scores:
        lost = [loss.kind for result in results if (loss := result.loss(policy))]
        counts = "".join(f"{lost.count(kind):10}" for kind in kinds)
        lines.append(f"{policy:{width}}  {len(lost):5}{counts}")
    return "\n".join(lines)
