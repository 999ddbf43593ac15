"""Whether a pool is past its knee, judged by the share of requests that miss their targets."""

ON = 0.25
OFF = 0.09
"""Apart, since the measures that pressure turns on also lower the share."""
WINDOW_REQUESTS = 100
WINDOW_SECONDS = 5.0
QUIET_SECONDS = 60.0
"""After this long with no request at all, earlier misses say nothing of the load."""


class Pressure:
    """A pool's recent share of missed targets, and whether that counts as overload."""

    def __init__(self) -> None:
        self.on = False
        self.misses = 0.0
        self._updated = 0.0

    @property
    def protecting(self) -> bool:
        """Whether to keep requests waiting for the cache's sake.

        It ends before pressure does, so that those who waited drain at a steady pace.
        """
        return self.on and self.misses > OFF

    def record(self, missed: bool, now: float) -> None:
        # The share is taken over the longer of the two windows.
        weight = min(1 / WINDOW_REQUESTS, (now - self._updated) / WINDOW_SECONDS)
        self.misses += weight * (missed - self.misses)
        self._updated = now
        self.on |= self.misses > ON

    def relax(self, now: float) -> None:
        """Called when a request finds the queue empty."""
        if now - self._updated > QUIET_SECONDS:
            self.misses = 0.0
        self.on &= self.misses > OFF
