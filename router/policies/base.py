"""What a routing policy is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from random import Random
from typing import Any

from router.scheduling.job import Job
from router.scheduling.ledger import Target

Hits = dict[Target, int]
"""Every worker that could take a request, with the prompt tokens that it has cached."""


class Policy(ABC):
    def __init__(self, random: Random) -> None:
        self.random = random

    @abstractmethod
    def choose(self, job: Job, hits: Hits) -> Target:
        """The worker for a request."""

    def cheapest(self, targets: Iterable[Target], cost: Callable[[Target], Any]) -> Target:
        """The target of least cost. Ties are drawn by lot, so that they do not herd."""
        costs = {target: cost(target) for target in targets}
        least = min(costs.values())
        return self.random.choice([target for target in costs if costs[target] == least])
