"""A workload under a load, and how long a run of it must be to reach a steady state."""

from itertools import accumulate, islice
from random import Random
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmark.simulator.conditions import Setup
from benchmark.simulator.limit import MeanRequest, sample_requests, warm_mean
from benchmark.workloads.looping import looped
from benchmark.workloads.model import Load, Workload

SAMPLED_SESSIONS = 200
LEAST_JUDGED_REQUESTS, LEAST_JUDGED_SECONDS = 1500, 15.0
LEAST_WARMUP = 15.0
SETTLING_WINDOW = 300
"""In requests. Hits have settled once so many add under twice as much to a cache as later ones."""


class Traffic(NamedTuple):
    """An endless workload, its load, and what a sample of it showed."""

    workload: Workload
    load: Load
    seed: int
    request: MeanRequest
    stored: NDArray[np.float64]
    """The tokens in a cache that began empty, after each request, until hits have settled."""
    turn_seconds: float
    """From one of a user's requests to the next, on a fleet with room."""
    ramp_seconds: float
    """From the first session until later turns have brought the load to 95% of its level."""

    @classmethod
    def of(cls, workload: Workload, load: Load, step: float, seed: int) -> Traffic:
        """`step` is a profile's. With a batch, a step takes about twice that."""
        workload = looped(workload)
        request = warm_mean(sample := sample_requests(workload))
        stored = np.cumsum([each.computed + each.output for each in sample], dtype=float)
        added = (stored[SETTLING_WINDOW:] - stored[:-SETTLING_WINDOW]) / SETTLING_WINDOW
        settled = int(np.argmax(added <= 2 * (request.computed + request.output)))
        sessions = islice(workload.sessions(Random(seed)), SAMPLED_SESSIONS)
        turns = [[t.think + 2 * step * (t.output_tokens + 1) for t in s.turns] for s in sessions]
        mean_turn = fmean(seconds for session in turns for seconds in session)
        offsets = [offset for session in turns for offset in accumulate(session)]
        ramp = float(np.percentile(offsets, 95))
        return cls(workload, load, seed, request, stored[:settled], mean_turn, ramp)

    @property
    def rate(self) -> float:
        return self.load.rate or self.load.level / self.turn_seconds

    def schedule(self, setup: Setup) -> tuple[float, float]:
        """The seconds to warm up, and the seconds to judge after that.

        Sessions must come and go, and the caches must fill or their hits settle. The backlog of
        that cold start then needs as long again.
        """
        cache = setup.workers * (setup.profile.cache_tokens + setup.profile.host_tokens)
        filling = int(np.searchsorted(self.stored, cache)) / self.rate
        judged = max(LEAST_JUDGED_REQUESTS / self.rate, LEAST_JUDGED_SECONDS)
        return max(2 * filling + LEAST_WARMUP, self.ramp_seconds), judged
