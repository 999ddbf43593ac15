"""Decides when each turn of a workload is sent, on a real clock or a virtual one."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any, Protocol

from benchmark.results import Record
from benchmark.workloads.model import Load, Session, Turn, Workload
from benchmark.workloads.shapes import TimeWarp

RAMP_SECONDS = 30.0
"""Users of an endless workload join over this long, or a tenth of the run, and not all at once."""


class Timeline(Protocol):
    """What the driver needs of an event loop."""

    def time(self) -> float: ...
    def call_at(self, when: float, callback: Callable[..., object], /, *args: Any) -> object: ...


@dataclass(eq=False, slots=True)
class Conversation:
    """A session in progress."""

    session: Session
    record: Record
    history: Any = None
    """The sender's own: what earlier turns said and were answered."""

    @property
    def turn(self) -> Turn:
        return self.session.turns[self.record.turn]


class Driver:
    """Calls `send` for each turn. The sender fills in its record, and then calls `answered`."""

    def __init__(
        self,
        workload: Workload,
        load: Load,
        seed: int,
        timeline: Timeline,
        send: Callable[[Conversation], None],
        duration: float = float("inf"),
        most_requests: float = float("inf"),
    ) -> None:
        self.records: list[Record] = []
        self.in_flight = 0
        self._workload, self._load, self._timeline, self._send = workload, load, timeline, send
        self._duration, self._most_requests = duration, most_requests
        self._sessions: Iterator[Session] = workload.sessions(Random(f"sessions {seed}"))
        self._arrivals = Random(f"arrivals {seed}")
        self._warp = TimeWarp(load.shape, duration)
        self._ready: deque[Conversation] = deque()
        self._timers = 0
        self._origin = 0.0

    @property
    def done(self) -> bool:
        return not (self.in_flight or self._ready or self._timers)

    def now(self) -> float:
        return self._timeline.time() - self._origin

    def start(self) -> None:
        self._origin = self._timeline.time()
        if self._load.rate:
            self._plan_arrival(0.0)
        elif self._workload.count is not None:
            # All are live at once and take turns: A1 B1 C1 A2 B2 C2.
            for session in self._sessions:
                self._become_due(session, 0, 0.0, None)
        else:
            ramp = min(RAMP_SECONDS, self._duration / 10) if self._workload.mean_turns > 1 else 0
            for _ in range(self._load.concurrency or 0):
                self._later(self._arrivals.uniform(0, ramp), self._next_session)

    def answered(self, conversation: Conversation) -> None:
        """A turn has ended. Its user goes on to the next, even if it failed."""
        self.in_flight -= 1
        session, turn = conversation.session, conversation.record.turn + 1
        if turn < len(session.turns):
            due = self.now() + session.turns[turn].think
            self._later(due, self._become_due, session, turn, due, conversation.history)
        elif not self._load.rate:
            # An instant failure must not let a user go round again without time passing.
            self._later(self.now() + bool(conversation.record.failure), self._next_session)
        self._dispatch()

    def _later(self, when: float, callback: Callable[..., None], *args: Any) -> None:
        if when <= self._duration and len(self.records) < self._most_requests:
            self._timers += 1
            self._timeline.call_at(self._origin + when, self._fire, callback, args)

    def _fire(self, callback: Callable[..., None], args: tuple[Any, ...]) -> None:
        self._timers -= 1
        callback(*args)

    def _plan_arrival(self, previous: float) -> None:
        assert self._load.rate
        if session := next(self._sessions, None):
            if session.start is None:
                rate = self._load.rate / self._workload.mean_turns
                due = previous + self._arrivals.expovariate(rate)
            else:
                due = session.start / self._load.rate
            self._later(self._warp(due), self._arrive, session, due)

    def _arrive(self, session: Session, steady_due: float) -> None:
        self._become_due(session, 0, self._warp(steady_due), None)
        self._plan_arrival(steady_due)

    def _next_session(self) -> None:
        if session := next(self._sessions, None):
            self._become_due(session, 0, self.now(), None)

    def _become_due(self, session: Session, turn: int, due: float, history: Any) -> None:
        conversation = Conversation(session, Record(turn, due), history)
        if not self._load.rate or self._counts(conversation.record):
            self._ready.append(conversation)
            self._dispatch()

    def _counts(self, record: Record) -> bool:
        """Take a request into the run, unless the run has had enough."""
        if record.due > self._duration or len(self.records) >= self._most_requests:
            return False
        self.records.append(record)
        return True

    def _dispatch(self) -> None:
        while self._ready and self.in_flight < (self._load.concurrency or float("inf")):
            conversation = self._ready.popleft()
            record = conversation.record
            record.sent = self.now()
            if not self._load.rate:
                record.due = record.sent  # Without a rate, nothing is due until a user is free.
                if not self._counts(record):
                    continue
            self.in_flight += 1
            self._send(conversation)
