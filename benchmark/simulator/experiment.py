"""Many runs, on every core: sweeps, and the search for a policy's knee."""

import contextlib
import functools
import multiprocessing
import signal
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from typing import Any

from tqdm import tqdm

from benchmark.results import Run
from benchmark.simulator.conditions import Setup
from benchmark.simulator.simulation import Simulation
from benchmark.workloads.looping import looped
from benchmark.workloads.model import Load
from benchmark.workloads.registry import make_workload
from router.policies import find_policy

KNEE_ATTAINMENT = 0.9
KNEE_PRECISION = 1.03
KNEE_RANGE = 2**10
"""The search gives up this many times above or below where it began."""

shared_workload = functools.cache(make_workload)
"""Processes that are forked after a file is read share it."""
_inherited: list[Callable[[Any], Any]] = []


@dataclass(frozen=True)
class Arm:
    """One run, described by names and numbers so that another process can make it."""

    workload: str
    policy: str
    load: Load
    setup: Setup = field(default_factory=Setup)
    seed: int = 0
    shuffle: bool = True
    loop: bool = False

    def run(self) -> Run:
        workload, setup = shared_workload(self.workload, self.shuffle), self.setup
        workload = looped(workload) if self.loop else workload
        simulation = Simulation(workload, find_policy(self.policy), self.load, setup, self.seed)
        conditions: dict[str, int | float | str] = {
            "workers": setup.workers,
            "cache": "unbounded" if setup.unbounded else setup.profile.cache_tokens,
            **self.load.conditions,
        }
        policy = f"{self.policy} (exact)" if setup.exact_view else self.policy
        unit, summary = self.load.unit, simulation.summary()
        return Run(workload.name, policy, self.load.level, unit, self.seed, summary, conditions)


@contextlib.contextmanager
def process_pool(jobs: int | None) -> Iterator[Executor]:
    """Forked, so that a workload's file is read once, and may be a pipe.

    Only this process hears Ctrl-C. That, or an error, ends the runs that are in progress.
    """
    deaf = functools.partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"), deaf) as pool:
        try:
            yield pool
        except BaseException:
            pool.kill_workers()
            raise


def map_forked[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], jobs: int | None
) -> list[Result]:
    """For a function that cannot be pickled, as one that holds a workload. Forks inherit it."""
    _inherited[:] = [function]
    with process_pool(jobs) as pool:
        return list(pool.map(_call_inherited, items))


def _call_inherited(item: object) -> Any:
    return _inherited[0](item)


class Experiment:
    def __init__(self, pool: Executor, seeds: Sequence[int]) -> None:
        self._pool, self._seeds = pool, seeds
        self._asked: dict[Arm, None] = {}
        self._results: dict[Arm, Run] = {}
        self.progress = tqdm(total=0, unit="run", disable=None, leave=False)

    @property
    def finished(self) -> list[Run]:
        """Every run so far, in the order that they were asked for."""
        return [self._results[arm] for arm in self._asked if arm in self._results]

    def run(self, arms: Iterable[Arm], seeds: int | None = None) -> list[Run]:
        """Each different arm under every seed, or under the first few."""
        seeded = dict.fromkeys(replace(a, seed=seed) for a in arms for seed in self._seeds[:seeds])
        self._asked |= seeded
        self.progress.total = len(self._asked)
        futures = {self._pool.submit(arm.run): arm for arm in seeded if arm not in self._results}
        for future in as_completed(futures):
            self._results[futures[future]] = future.result()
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
