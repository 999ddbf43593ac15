"""Many runs, on every core: sweeps, and the search for a policy's knee."""

import functools
import multiprocessing
import statistics
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass, field, replace

from tqdm import tqdm

from benchmark.results import Run
from benchmark.simulator.conditions import Setup
from benchmark.simulator.simulation import Simulation
from benchmark.workloads.model import Load
from benchmark.workloads.registry import make_workload
from router.policies import find_policy

KNEE_ATTAINMENT = 0.9
KNEE_PRECISION = 1.03
KNEE_RANGE = 2**10
"""The search gives up this many times above or below where it began."""

shared_workload = functools.cache(make_workload)
"""Processes that are forked after a file is read share it."""


@dataclass(frozen=True)
class Arm:
    """One run, described by names and numbers so that another process can make it."""

    workload: str
    policy: str
    load: Load
    setup: Setup = field(default_factory=Setup)
    seed: int = 0
    shuffle: bool = True

    def run(self) -> Run:
        workload, setup = shared_workload(self.workload, self.shuffle), self.setup
        simulation = Simulation(workload, find_policy(self.policy), self.load, setup, self.seed)
        conditions: dict[str, int | float | str] = {
            "workers": setup.workers,
            "cache": "unbounded" if setup.unbounded else setup.profile.cache_tokens,
        }
        policy = f"{self.policy} (exact)" if setup.exact_view else self.policy
        unit = "requests/s" if self.load.rate else "users"
        summary = simulation.summary()
        return Run(workload.name, policy, self.load.level, unit, self.seed, summary, conditions)


def process_pool(jobs: int | None) -> Executor:
    """Forked, so that a workload's file is read once, and may be a pipe."""
    return ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"))


class Experiment:
    def __init__(self, pool: Executor, seeds: Sequence[int]) -> None:
        self._pool, self._seeds = pool, seeds
        self._results: dict[Arm, Run] = {}
        self.progress = tqdm(total=0, unit="run", disable=None, leave=False)

    def run(self, arms: Iterable[Arm], seeds: int | None = None) -> list[Run]:
        """Each arm under every seed, or under the first few."""
        seeded = [replace(arm, seed=seed) for arm in arms for seed in self._seeds[:seeds]]
        missing = [arm for arm in dict.fromkeys(seeded) if arm not in self._results]
        self.progress.total = len(self._results) + len(missing)
        for arm, run in zip(missing, self._pool.map(Arm.run, missing), strict=True):
            self._results[arm] = run
            self.progress.update()
        return [self._results[arm] for arm in seeded]

    def keeps_up(self, arm: Arm, load: Load) -> bool:
        runs = self.run([replace(arm, load=load)])
        return statistics.fmean(run.summary.attainment for run in runs) >= KNEE_ATTAINMENT

    def knee(self, arm: Arm) -> Load | None:
        """The highest load at which 90% of requests meet the SLO, or None if none is found."""
        good = bad = None
        factor = 1.0
        while good is None or bad is None or bad / good > KNEE_PRECISION:
            if not 1 / KNEE_RANGE <= factor <= KNEE_RANGE:
                return None
            if self.keeps_up(arm, arm.load.times(factor)):
                good = factor
            else:
                bad = factor
            factor = (good * bad) ** 0.5 if good and bad else factor * (1.5 if good else 1 / 1.5)
        return arm.load.times(good)
