"""Whether a worker should get requests, judged by its probes, its failures and its progress."""

from dataclasses import dataclass
from math import inf

from router.settings.workers import HealthSettings

UNPROBED = "not probed yet"
LONGEST_COOLDOWN = 16
"""In multiples of the first."""


class Health:
    """One worker's health. `problem` is None while it should get requests."""

    def __init__(self, settings: HealthSettings) -> None:
        self._settings = settings
        self.problem: str | None = UNPROBED
        self._missed_probes = 0
        self._unwell_since: float | None = None
        self._errors = self._failed_requests = 0
        self._resting_until = 0.0

    def is_dead(self, alive_at: float) -> bool:
        """Whether it fails its probes, and has computed nothing since it began to."""
        given_up = self._missed_probes >= self._settings.failures
        return given_up and self._unwell_since is not None and alive_at < self._unwell_since

    def probe_passed(self, now: float) -> None:
        self._missed_probes, self._unwell_since = 0, None
        if now >= self._resting_until:
            self.problem = None

    def probe_failed(self, cause: str, refused: bool, now: float) -> None:
        """One that `refused` the connection may be shutting down, and finishing its requests."""
        self._missed_probes += 1
        self._unwell_since = None if refused else self._unwell_since or now
        if self.problem or self._missed_probes >= self._settings.failures:
            self.problem = cause

    def unreachable(self, cause: str) -> None:
        self.problem = cause

    def request_passed(self) -> None:
        self._errors = self._failed_requests = 0

    def request_erred(self) -> bool:
        """Count an error that may be the request's own. Have there been too many in a row?"""
        self._errors += 1
        return self._errors >= self._settings.failures

    def request_failed(self, cause: str, now: float) -> None:
        """Rest a worker that keeps failing. After its rest, one more failure doubles it."""
        if self.problem:
            return
        self._failed_requests += 1
        excess = self._failed_requests - self._settings.failures
        if excess >= 0:
            self.problem = cause
            self._resting_until = now + self._settings.cooldown * min(2**excess, LONGEST_COOLDOWN)


@dataclass(slots=True)
class Liveness:
    """When one rank's engine last showed that it computes. Its `/health` cannot tell."""

    alive_at: float = -inf
    """By an answer, by output, or by its own counters."""
    working_at: float = -inf
    """By its counters alone, while it had requests running."""
    counters: object = None
    stuck: bool = False
    patience: float = 1.0
    """In multiples of `health.stall`. It grows where a slow worker was taken for a stuck one."""

    def observe(self, counters: object, running: int, now: float) -> None:
        if self.counters is not None and counters != self.counters:
            self.alive_at = now
            if running:
                self.working_at = now
        self.counters = counters
