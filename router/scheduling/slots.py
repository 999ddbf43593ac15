"""Finds an engine's limit on running requests, which no engine reports, from its gauges."""

import math

EVIDENCE_SECONDS = 2.0
FULL_CACHE = 0.9
"""Above this share in use, requests may be waiting for the KV cache instead."""
LONGEST_TRUST = 30.0


class SlotLimit:
    """The limit shows when requests keep waiting beside the most that have ever run.

    That can also be chance, and a gateway that kept to a wrong limit would never find out. So the
    limit is raised after a while, which is twice as long each time that it has proved right.
    """

    __slots__ = ("_most", "_reached_at", "_trust", "_trusted_until", "value")

    def __init__(self) -> None:
        self.value = self._reached_at = math.inf
        self._most, self._trust, self._trusted_until = 0, 1.0, 0.0

    def observe(self, running: int, waiting: int, cache_use: float, now: float) -> None:
        if running > self._most:
            self._most, self._trust = running, 1.0
            self.value = self._reached_at = math.inf
        reached = running == self._most > 1 and waiting > 0 and cache_use < FULL_CACHE
        self._reached_at = min(self._reached_at, now) if reached else math.inf
        if now - self._reached_at >= EVIDENCE_SECONDS and self.value > running:
            self.value, self._trust = running, min(2 * self._trust, LONGEST_TRUST)
            self._trusted_until = now + self._trust
        elif now > self._trusted_until:
            self.value += 1 + self._most // 10
            self._trusted_until = now + self._trust
