"""The search for the fewest workers of one kind that sustain a load."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from benchmark.planning.traffic import Traffic
from benchmark.planning.trial import OutOfTime, Trial, try_fleet
from benchmark.simulator.conditions import Setup
from benchmark.simulator.limit import fleet_limit, mean_request, prefill_share

MOST_REQUESTS = 8000
"""In one run. A load that needs more is simulated on a slice of the fleet, or warmed up less."""
LEAST_SLICE = 12
"""In workers, by GPU time. A smaller slice would round too coarsely."""
USUAL_EFFICIENCY = 0.75
"""Of the GPU-time limit. The search starts there."""
LINK_USE = 0.3
"""With split roles there are enough decoders that their links are no busier than this."""
MOST_GROWTH = 8
"""The search gives up at this many times its first guess."""


@dataclass(frozen=True)
class Option:
    """A kind of fleet. Its `setup` has any number of workers."""

    name: str
    setup: Setup
    price: float | None
    """Of a worker for an hour."""
    policy: str = "prefix"
    split: bool = False


class Sizing(NamedTuple):
    """The fewest workers that were seen to sustain the load, if any were."""

    option: Option
    workers: int | None
    prefill_workers: int
    trial: Trial | None
    """Of that fleet, or else of the largest that was tried."""
    scale: float
    """How many times larger the fleet is than the slice that was simulated."""
    steady: bool
    """Whether that run's warm-up was long enough."""
    finished: bool
    """False if time ran out, so that fewer might do."""


def size_fleet(traffic: Traffic, option: Option, target: float, deadline: float) -> Sizing:
    request = traffic.request
    if option.policy == "round-robin":  # Each worker sees every prefix, with only its own cache.
        request = mean_request(traffic.workload, option.setup.profile.cache_tokens)
    one = fleet_limit(request, replace(option.setup, workers=1), option.setup.slo.tpot)
    guess = traffic.rate / (USUAL_EFFICIENCY * one) if one else 1
    needed = traffic.rate * sum(traffic.schedule(replace(option.setup, workers=math.ceil(guess))))
    scale = max(min(needed / MOST_REQUESTS, guess / LEAST_SLICE), 1)
    traffic = traffic._replace(load=traffic.load.times(1 / scale))

    least = 2 if option.split else 1
    workers = first = max(math.ceil(guess / scale), least)
    trials: dict[int, Trial] = {}
    bad, good, finished = least - 1, None, True
    try:
        while good != bad + 1 and workers <= MOST_GROWTH * first:
            setup = _setup(traffic, option, workers)
            trials[workers] = try_fleet(traffic, setup, option.policy, target, deadline)
            bad, good = (bad, workers) if trials[workers].sustains else (workers, good)
            workers = _next(bad, good, least, len(trials))
    except OutOfTime:
        finished = False
    if good is None:
        return Sizing(option, None, 0, trials.get(bad), scale, True, finished)
    setup = _setup(traffic, option, good)
    whole, prefillers = math.ceil(good * scale), math.ceil(setup.prefill_workers * scale)
    steady = setup.warmup >= traffic.schedule(setup)[0]
    return Sizing(option, whole, prefillers, trials[good], scale, steady, finished)


def _next(bad: int, good: int | None, least: int, tried: int) -> int:
    """Steps away from the first guess grow until there is a bound on each side."""
    if good is None:
        return math.ceil(bad * (1 + 0.2 * tried))
    if bad < least:
        return max(math.floor(good / (1 + 0.2 * tried)), least)
    return (bad + good) // 2


def _setup(traffic: Traffic, option: Option, workers: int) -> Setup:
    setup = replace(option.setup, workers=workers)
    if option.split:
        receiving = traffic.rate * traffic.request.computed * setup.profile_of(0).link_token
        by_compute = round(workers * prefill_share(traffic.request, setup.profile))
        prefillers = min(by_compute, workers - math.ceil(receiving / LINK_USE))
        setup = replace(setup, prefill_workers=min(max(prefillers, 1), workers - 1))
    warmup, judged = traffic.schedule(setup)
    most = MOST_REQUESTS / traffic.rate
    # Judged before its ramp has ended, a fleet would seem to sustain a load that it never met.
    warmup = min(warmup, max(most - judged, judged, min(traffic.ramp_seconds, 3 * most)))
    return replace(setup, warmup=warmup, duration=warmup + judged)
