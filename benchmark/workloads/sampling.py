"""Random sizes, popularity and order."""

from collections.abc import Sequence
from itertools import accumulate, chain, zip_longest
from random import Random

from benchmark.workloads.options import Order, Popularity


def around(random: Random, mean: float, spread: float = 0.6) -> float:
    """A log-normal with this mean. `spread` is the standard deviation of its logarithm."""
    return mean * random.lognormvariate(-spread * spread / 2, spread)


def size_around(random: Random, mean: float, spread: float = 0.6) -> int:
    return max(round(around(random, mean, spread)), 1)


def cumulative_weights(count: int, popularity: Popularity, exponent: float) -> list[float]:
    """For `Random.choices`. Under Zipf's law the first item is the most popular."""
    power = exponent if popularity == "zipf" else 0.0
    return list(accumulate(rank**-power for rank in range(1, count + 1)))


def arrange[T](
    groups: Sequence[Sequence[T]], order: Order, shuffle: bool, random: Random
) -> list[T]:
    """A1 A2 B1 B2 when grouped, and A1 B1 A2 B2 otherwise, unless that is then shuffled."""
    if order == "grouped":
        return list(chain.from_iterable(groups))
    items = [item for row in zip_longest(*groups) for item in row if item is not None]
    if order == "shuffled" and shuffle:
        random.shuffle(items)
    return items
