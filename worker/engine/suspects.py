"""Finds the request that made a step fail, so that the others in it are still answered."""

from collections import deque

from worker.engine.generation import Generation


class Suspects:
    """The generations of a failed step. Each is run again once the one before has had a token."""

    def __init__(self) -> None:
        self._queue: deque[Generation] = deque()
        self._retried: Generation | None = None
        self._cleared: set[Generation] = set()

    def step_failed(self, generations: list[Generation]) -> None:
        """Queue several to be told apart. Only one that fails by itself is to blame.

        The newest to the batch go first, so the culprit soon runs alone."""
        self._queue.extendleft(sorted(generations, key=lambda each: each not in self._cleared))
        self._cleared.difference_update(generations)
        if self._retried in generations:
            self._retried = None

    def step_passed(self, yielded: list[Generation]) -> None:
        if self._retried:
            self._cleared.update(yielded)

    def next_to_retry(self) -> Generation | None:
        """Call before each step."""
        if self._retried and not (self._retried.done or self._retried in self._cleared):
            return None
        while self._queue and self._queue[0].done:
            self._queue.popleft()
        self._retried = self._queue.popleft() if self._queue else None
        if not self._retried:
            self._cleared.clear()
        return self._retried
