"""How hard a pool is pressed, judged by what arrives and not by how well it is served.

Missed targets would be a poor signal: holding requests causes them, and so would feed itself.
"""

import math
from collections.abc import Sequence
from operator import add
from typing import NamedTuple

from router.scheduling import tuning
from router.scheduling.cost import Effort
from router.scheduling.target import Target

QUIET_SECONDS = 60.0
"""After this long with no request at all, earlier ones say nothing of the load."""
REFRESH_SECONDS = 0.25
HOPELESS_SHARE = 0.9
"""If this many could not be on time on an idle fleet, holding the others helps nobody."""


class Demand(NamedTuple):
    """What arrives at a pool each second."""

    requests: float = 0.0
    hopeless: float = 0.0
    """Those whose prefill alone takes longer than the TTFT target."""
    evicted: float = 0.0
    """Those that continue a session which no worker holds any more."""
    tokens: float = 0.0
    attention: float = 0.0
    steps: float = 0.0
    reads: float = 0.0
    """As in an `Effort`, with each request on the worker that holds most of it."""


class Pressure:
    """A pool's demand through every gateway, set against what its workers can do."""

    def __init__(self, targets: Sequence[Target], block_size: int) -> None:
        self.utilization = 0.0
        """The share of the workers' time that the demand needs. It can be over 1."""
        self.overloaded = False
        """Not every request can be on time, but some can if others wait."""
        self.thrashing = False
        """Live sessions outgrow the caches, and evict each other."""
        self.elsewhere: list[Demand] = []
        """Through each other gateway."""
        self._targets, self._block_size = targets, block_size
        self._sums: Sequence[float] = Demand()
        self._seconds = 1.0
        self._updated = self._refreshed = -math.inf

    def arrived(self, effort: Effort, hopeless: bool, evicted: bool, now: float) -> None:
        gap, self._updated = now - self._updated, now
        if gap > QUIET_SECONDS:
            self._sums, self._seconds, gap = Demand(), 1.0, 0.0
        # The means are taken over the longer of the two windows.
        keep = 1 - min(gap / tuning.WINDOW_SECONDS, 1 / tuning.WINDOW_REQUESTS)
        news = 1, hopeless, evicted, *effort
        self._sums = [keep * total + new for total, new in zip(self._sums, news, strict=True)]
        self._seconds = keep * self._seconds + gap

    def found_evicted(self) -> None:
        """Called for an arrival that only its whole prompt has shown to be `evicted`."""
        self._sums = list(map(add, self._sums, Demand(evicted=1), strict=True))

    def recomputed(self, effort: Effort) -> None:
        """Called when a request starts on a worker that holds less of it than another.

        That raises the price of GPU time, or a fleet near capacity would spill more and more.
        """
        self._sums = list(map(add, self._sums, (0, 0, 0, *effort), strict=True))

    def demand(self, now: float) -> Demand:
        """Through this gateway."""
        seconds = self._seconds + now - self._updated
        return Demand(*(total / seconds for total in self._sums))

    def refresh(self, now: float) -> None:
        """Call this before reading it."""
        if now < self._refreshed + REFRESH_SECONDS:
            return
        self._refreshed = now
        total = Demand(*map(sum, zip(self.demand(now), *self.elsewhere, strict=True)))
        targets = self._targets
        locked = sum(target.shelf.claimed for target in targets) * self._block_size
        unshared = min(locked / (sum(target.load.context for target in targets) or math.inf), 1)
        self.utilization = self._share_of(targets, total, unshared)
        if len(decoders := [each for each in targets if each.role != "prefill"]) < len(targets):
            decoding = total._replace(tokens=0, attention=0)  # No prefill worker helps with that.
            self.utilization = max(self.utilization, self._share_of(decoders, decoding, unshared))
        most = tuning.OVERLOAD_ENDS if self.overloaded else tuning.OVERLOAD_BEGINS
        hopeful = total.hopeless < HOPELESS_SHARE * total.requests
        self.overloaded = hopeful and self.utilization > most
        most = tuning.THRASH_ENDS if self.thrashing else tuning.THRASH_BEGINS
        self.thrashing = total.evicted > most * total.requests

    def _share_of(self, targets: Sequence[Target], demand: Demand, unshared: float) -> float:
        alone = [self._time_for(demand, target, unshared) for target in targets]
        return 1 / sum(1 / each for each in alone) if alone and all(alone) else 0.0

    def _time_for(self, demand: Demand, target: Target, unshared: float) -> float:
        """One worker's, in batches as large as its KV cache and its running slots allow.

        `unshared` is the KV cache that running requests lock, as a share of their context.
        """
        cost, cache = target.cost, (target.shelf.device or math.inf) * self._block_size
        steps = max(demand.reads * unshared / cache, demand.steps / target.slots.value)
        prefill = cost.token * demand.tokens + cost.attention * demand.attention
        return prefill + cost.step * steps + cost.read * demand.reads
