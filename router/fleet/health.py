"""Whether a worker should get requests, judged by its probes and by the requests it fails."""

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
        self._failed_requests = 0
        self._resting_until = 0.0

    def probe_passed(self, now: float) -> None:
        self._missed_probes = 0
        if now >= self._resting_until:
            self.problem = None

    def probe_failed(self, cause: str) -> None:
        self._missed_probes += 1
        if self.problem or self._missed_probes >= self._settings.failures:
            self.problem = cause

    def unreachable(self, cause: str) -> None:
        self.problem = cause

    def request_passed(self) -> None:
        self._failed_requests = 0

    def request_failed(self, cause: str, now: float) -> None:
        """Rest a worker that keeps failing. After its rest, one more failure doubles it."""
        if self.problem:
            return
        self._failed_requests += 1
        excess = self._failed_requests - self._settings.failures
        if excess >= 0:
            self.problem = cause
            self._resting_until = now + self._settings.cooldown * min(2**excess, LONGEST_COOLDOWN)
