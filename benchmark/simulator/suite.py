"""The standard suite: six fixed workloads, each with the knee of the best baseline."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmark.results import Run
from benchmark.simulator.conditions import Setup
from benchmark.simulator.experiment import KNEE_PRECISION, Arm, Experiment, shared_workload
from benchmark.simulator.limit import fleet_limit, mean_request
from benchmark.workloads.model import Load
from router.policies import BASELINES, PULLING_BASELINES

LOAD_FACTORS = (0.5, 1.0, 1.1, 1.25, 2.0)
CONTENDERS = 3
"""Every baseline runs under one seed. This many of the best then run under all."""


@dataclass(frozen=True)
class Case:
    name: str
    spec: str
    knee: Load
    """On the default fleet, as `find_knee` gives it."""
    warmup: float
    duration: float
    data: str | None = None
    """Its file or folder, within the data folder."""

    def arm(self, data: Path | None, setup: Setup) -> Arm:
        spec = self.spec.format(path=data / self.data) if data and self.data else self.spec
        setup = replace(setup, warmup=self.warmup, duration=self.duration)
        return Arm(spec, "prefix", self.knee.times(setup.workers / Setup.workers), setup)


SUITE = (
    Case(
        "agent-sessions",
        "agent-sessions:path={path},max_tokens=125000,max_think=60",
        Load(concurrency=33),
        warmup=1000,
        duration=6000,
        data="agent-sessions",
    ),
    Case("documents", "documents", Load(rate=23.9), warmup=200, duration=500),
    Case("chat", "chat:turns=3,user=500,output=250,think=5", Load(rate=179), 180, 240),
    Case(
        "mooncake",
        "mooncake:path={path},loop=true",
        Load(rate=11.1),
        warmup=300,
        duration=1200,
        data="mooncake/conversation_trace.jsonl",
    ),
    Case("hot-prefix", "hot-prefix", Load(rate=68.1), warmup=70, duration=130),
    Case("no-sharing", "no-sharing", Load(rate=133), warmup=70, duration=130),
)


def baselines(arm: Arm) -> list[Arm]:
    """Every baseline on the gateway's view, and those that read caches on the exact one too."""
    names = [*BASELINES, *(PULLING_BASELINES if arm.setup.link_bandwidth else ())]
    arms = [replace(arm, policy=name) for name in names]
    blind = ("round-robin", "least-load", "power-of-two", "consistent-hash", "sglang-shipped")
    exact = replace(arm.setup, exact_view=True)
    return arms + [replace(a, setup=exact) for a in arms if a.policy not in blind]


def contenders(experiment: Experiment, arm: Arm) -> list[Arm]:
    """The baselines with the most goodput at the arm's load, best first."""
    arms = baselines(arm)
    merit = dict(zip(arms, map(_merit, experiment.run(arms, seeds=1)), strict=True))
    return sorted(arms, key=merit.__getitem__, reverse=True)[:CONTENDERS]


def find_knee(experiment: Experiment, arm: Arm) -> tuple[Arm, Load] | None:
    """The baseline whose knee is highest, and that knee."""
    first = experiment.knee(contenders(experiment, arm)[0])
    best = None
    for rival in contenders(experiment, replace(arm, load=first or arm.load)):
        if best is None or experiment.keeps_up(rival, best[1].times(KNEE_PRECISION)):
            knee = experiment.knee(rival)
            if knee and (best is None or knee.level > best[1].level):
                best = rival, knee
    return best


def compare(experiment: Experiment, arm: Arm, policies: Sequence[str]) -> Iterator[list[Run]]:
    """At each load around the arm's own: the best baseline's runs, then each policy's."""
    for factor in LOAD_FACTORS:
        point = replace(arm, load=arm.load.times(factor))
        rivals = [experiment.run([rival]) for rival in contenders(experiment, point)]
        best = max(rivals, key=lambda runs: statistics.fmean(r.summary.goodput for r in runs))
        yield [replace(run, policy="best baseline", chosen=run.policy) for run in best]
        for policy in policies:
            yield experiment.run([replace(point, policy=policy)])


def gpu_limit(arm: Arm) -> float:
    """The most requests a second within the TPOT target, if no prefix were computed twice."""
    request = mean_request(shared_workload(arm.workload, arm.shuffle))
    return fleet_limit(request, arm.setup, arm.setup.slo.tpot)


def _merit(run: Run) -> tuple[float, float]:
    # Below the knee many serve everything in time, and then the shorter tail is the better.
    return run.summary.goodput, -run.summary.ttft.p99 if run.summary.ttft else 0
