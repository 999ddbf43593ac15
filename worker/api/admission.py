"""Refuses requests that would only lengthen a queue that is already too long."""

from collections.abc import Iterator
from contextlib import contextmanager

from router.protocol.errors import ApiError
from worker.engine.loop import Engine


class Admission:
    def __init__(self, engine: Engine, max_waiting: int) -> None:
        self._engine, self._max_waiting = engine, max_waiting
        self._preparing = 0

    @contextmanager
    def place(self) -> Iterator[None]:
        """A place in the queue while a request is read, so that a burst cannot slip past."""
        if self._preparing + len(self._engine.scheduler.waiting) >= self._max_waiting:
            message = f"The worker's queue is full, with {self._max_waiting} waiting."
            raise ApiError(503, message, code="queue_full", retry_after=1)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1
