"""The real worker's cache and scheduler, with steps that take as long as a profile says."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from benchmark.simulator.clock import VirtualClock
from router.protocol.events import CacheEvent
from worker.engine.scheduler import Schedule, build_scheduler
from worker.kv import events
from worker.kv.sequence import Sequence
from worker.runners.emulated.sizes import apply_profile
from worker.runners.emulated.timing import Profile
from worker.settings import WorkerOptions


@dataclass(eq=False, slots=True, kw_only=True)
class Task(Sequence):
    """A request at a simulated worker."""

    on_first_token: Callable[[], None] | None
    on_end: Callable[[], None]
    on_broken: Callable[[], None] = lambda: None


class SimulatedWorker:
    """Drives the worker's scheduler from a virtual clock, as its engine does from an event loop."""

    def __init__(
        self,
        name: str,
        profile: Profile,
        block_size: int,
        clock: VirtualClock,
        order: Literal["arrival", "prefix"] = "arrival",
        noise: Callable[[], float] = lambda: 1.0,
    ) -> None:
        """`noise` gives a factor on each step's time."""
        options = WorkerOptions(model=name, block_size=block_size, order=order)
        options, profile = apply_profile(options, profile)
        self.slowdown, self.alive = 1.0, True
        self._noise, self._factor = noise, 1.0
        self.name, self.profile, self._clock = name, profile, clock
        self.scheduler = build_scheduler(options, profile.cache_tokens, profile.host_tokens)
        self.longest = min(profile.context_tokens, profile.cache_tokens)
        self.sending_until = self.receiving_until = 0.0
        self.on_failure: dict[object, Callable[[], None]] = {}
        self._step: Schedule | None = None
        self._began = 0.0
        self._repeats = 0
        self._events: list[CacheEvent] = []
        self._subscriber: Callable[[list[CacheEvent]], None] | None = None

    def publish_events(self, subscriber: Callable[[list[CacheEvent]], None]) -> None:
        """From now on, `subscriber` is given each step's cache events as they happen."""
        self._subscriber = subscriber
        events.watch(self.scheduler.tables, self._events.append, lambda *_: ([], ""))

    def submit(self, task: Task) -> None:
        self.scheduler.add(task)
        if self._step is None:
            self._begin()
        elif self.scheduler.by_prefix or len(self.scheduler.waiting) == 1:
            self._interrupt()  # Otherwise it is behind others, and could not start any sooner.

    def wake(self) -> None:
        """There is more for its scheduler to plan."""
        if self._step:
            self._interrupt()
        elif self.alive:
            self._begin()

    def cancel(self, task: Task) -> None:
        self.scheduler.cancel(task)
        self._interrupt()

    def fail(self) -> None:
        """Stop for good, and break the connection of every request."""
        self.alive, self._step, scheduler = False, None, self.scheduler
        for task in (*scheduler.decoding, *scheduler.prefilling, *scheduler.waiting):
            assert isinstance(task, Task)
            scheduler.finish(task)
            task.on_broken()
        for notify in list(self.on_failure.values()):
            notify()

    def _begin(self) -> None:
        self._step = self.scheduler.plan()
        self._send_events()
        if self._step:
            self._began, self._factor = self._clock.now, self.slowdown * self._noise()
            self._run_for(self._step, self._step.shape.repeats)

    def _send_events(self) -> None:
        if self._events and self._subscriber:
            self._subscriber(self._events)
            self._events.clear()

    def _run_for(self, step: Schedule, repeats: int) -> None:
        seconds = self.profile.step_time(step.shape, self.scheduler.block_size, repeats)
        self._repeats = repeats
        self._clock.call_at(self._began + self._factor * seconds, self._end, step, repeats)

    def _interrupt(self) -> None:
        """Cut a run of decode steps short at the next boundary."""
        if self._step and self._repeats > 1:
            shape, elapsed = self._step.shape, (self._clock.now - self._began) / self._factor
            done = self.profile.steps_to_reach(shape.decodes, shape.context, elapsed)
            if done < self._repeats:
                self._run_for(self._step, done)

    def _end(self, step: Schedule, repeats: int) -> None:
        if step is not self._step or repeats != self._repeats:
            return
        finished = self.scheduler.advance(step, repeats)
        self._send_events()
        self._repeats = 0
        for chunk in step.chunks:
            task = chunk.sequence
            assert isinstance(task, Task)
            if task.generated and task.on_first_token:
                notify, task.on_first_token = task.on_first_token, None
                notify()
        for task in finished:
            assert isinstance(task, Task)
            task.on_end()
        self._begin()
