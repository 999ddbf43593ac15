"""How the rate of arrivals changes over a run."""

import math
from bisect import bisect
from collections.abc import Callable
from itertools import accumulate

SHAPES: dict[str, Callable[[float], float]] = {
    "steady": lambda done: 1.0,
    "ramp": lambda done: 0.1 + 0.9 * done,
    "quiet-start": lambda done: 0.02 if done < 0.4 else 1.0,
    "bursts": lambda done: 1.0 if 8 * done % 1 >= 0.75 else 0.3,
    "day": lambda done: 0.2 + 0.8 * math.sin(math.pi * done) ** 2,
}
"""The share of the peak rate, by the share of the run that is done."""
SLOTS = 640


class TimeWarp:
    """Turns the times of steady arrivals at the peak rate into those of shaped ones."""

    def __init__(self, shape: str, duration: float) -> None:
        self._steady, self._slot = shape == "steady", duration / SLOTS
        self._rates = [SHAPES[shape]((slot + 0.5) / SLOTS) for slot in range(SLOTS)]
        self._totals = [0.0, *accumulate(self._rates)]

    def __call__(self, seconds: float) -> float:
        if self._steady:
            return seconds
        total = seconds / self._slot
        slot = min(bisect(self._totals, total), SLOTS) - 1
        return (slot + (total - self._totals[slot]) / self._rates[slot]) * self._slot
