"""Whether the fleet is past its knee, judged by the share of requests that miss their targets."""

from router.scheduling.job import BACKGROUND, Job, Placement
from router.scheduling.settings import QueueSettings

ON = 0.25
OFF = 0.09
"""Apart, since the measures that pressure turns on also lower the share."""
WINDOW_REQUESTS = 100
WINDOW_SECONDS = 5.0


class Pressure:
    def __init__(self, settings: QueueSettings) -> None:
        self.on = False
        self.misses = 0.0
        self._settings = settings
        self._updated = 0.0
        self._counted: set[Job] = set()

    @property
    def protecting(self) -> bool:
        """Whether to hold requests for the cache's sake.

        It ends before pressure does, so that those who were held drain at a steady pace.
        """
        return self.on and self.misses > OFF

    def late(self, job: Job, now: float) -> None:
        """A held request has missed already. Waiting for its end would delay the news."""
        if job not in self._counted and job.priority != BACKGROUND:
            self._counted.add(job)
            self._record(True, now)

    def served(self, job: Job, placement: Placement, output: int, now: float) -> None:
        if job in self._counted or job.priority == BACKGROUND:
            return
        ttft, decoding = self._settings.ttft, self._settings.tpot * max(output - 1, 1)
        if (first := placement.first_token) is None:
            self._record(now - job.arrived > ttft + decoding, now)
        else:
            self._record(first - job.arrived > ttft or now - first > decoding, now)

    def forget(self, job: Job) -> None:
        self._counted.discard(job)

    def relax(self) -> None:
        """Nothing is being held."""
        self.on &= self.misses > OFF

    def _record(self, missed: bool, now: float) -> None:
        # The share is taken over the longer of the two windows.
        weight = min(1 / WINDOW_REQUESTS, (now - self._updated) / WINDOW_SECONDS)
        self.misses += weight * (missed - self.misses)
        self._updated = now
        self.on |= self.misses > ON
