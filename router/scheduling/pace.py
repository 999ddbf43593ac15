"""How far prefill has lately held up a worker's streams."""

import math

from router.scheduling import tuning

SHORTEST_WINDOW = 2.0
LEAST_SHARE = 0.05
LEAST_SPARE = 0.15
"""Of a worker's time: what decoding and prefill are each taken to get, however busy it is."""


class Pace:
    """One worker's recent prefill, from every gateway, set against the TPOT target."""

    __slots__ = ("_as_of", "_prefill_share", "_window", "stalled_until")

    def __init__(self) -> None:
        self.stalled_until = 0.0
        """When its streams will have made up for the prefill that stalled their decoding."""
        self._prefill_share, self._as_of, self._window = 0.0, 0.0, SHORTEST_WINDOW

    def add(self, prefill: float, step: float, tpot: float, output: float, now: float) -> None:
        """`prefill` seconds have been sent. `output` is the usual length of an answer."""
        spare = max(1 - step / (tuning.TPOT_MARGIN * tpot), LEAST_SPARE)
        self.stalled_until = max(self.stalled_until, now) + prefill / spare
        window = max(output * tpot, SHORTEST_WINDOW)  # A stream feels the mean over its life.
        self._prefill_share = self._share(now) + prefill / window
        self._as_of, self._window = now, window

    def dropped(self, left: float, now: float) -> None:
        """A request has gone without its prefill, and only `left` seconds of any remain."""
        self.stalled_until = min(self.stalled_until, now + left / LEAST_SPARE)

    def decode_share(self, now: float) -> float:
        """Of the worker's time."""
        return max(1 - self._share(now), LEAST_SHARE)

    def _share(self, now: float) -> float:
        return self._prefill_share * math.exp((self._as_of - now) / self._window)
