"""A clock that jumps from one event to the next."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any


class VirtualClock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = count()

    def time(self) -> float:
        return self.now

    def call_at(self, when: float, callback: Callable[..., object], /, *args: Any) -> None:
        heappush(self._events, (max(when, self.now), next(self._order), callback, args))

    def call_later(self, delay: float, callback: Callable[..., object], /, *args: Any) -> None:
        heappush(self._events, (self.now + delay, next(self._order), callback, args))

    def run(self, until: float) -> None:
        events = self._events
        while events and events[0][0] <= until:
            self.now, _, callback, args = heappop(events)
            callback(*args)
        self.now = until
