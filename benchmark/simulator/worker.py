"""The real worker's cache and scheduler, with steps that take as long as a profile says."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmark.simulator.clock import VirtualClock
from router.scheduling.ledger import Gauges
from worker.cache import PrefixCache
from worker.scheduler import Scheduler, Step
from worker.sequence import Sequence
from worker.tables import PageTables
from worker.tiers import Tiers
from worker.timing import Profile


@dataclass(eq=False, slots=True, kw_only=True)
class Task(Sequence):
    on_first_token: Callable[[], None] | None
    on_end: Callable[[], None]


class SimulatedWorker:
    def __init__(self, name: str, profile: Profile, block_size: int, clock: VirtualClock) -> None:
        self.name, self.profile, self._clock = name, profile, clock
        self.cache = PrefixCache(profile.cache_tokens // block_size)
        lower = profile.host_tokens // block_size, profile.disk_tokens // block_size
        self.tiers = Tiers(self.cache, *lower)
        self.lower_tokens = (max(self.cache.capacity, *lower) - self.cache.capacity) * block_size
        tables = PageTables(self.tiers, block_size)
        self.scheduler = Scheduler(tables, profile.step_tokens, profile.max_running)
        self.longest = min(profile.context_tokens, self.cache.capacity * block_size)
        self._cancelled: list[Task] = []
        self._step: Step | None = None
        self._began = 0.0
        self._repeats = 0

    def gauges(self) -> Gauges:
        scheduler, cache = self.scheduler, self.cache
        use = 1 - cache.available / cache.capacity
        return Gauges(scheduler.running, len(scheduler.waiting), use)

    def submit(self, task: Task) -> None:
        self.scheduler.add(task)
        if self._step is None:
            self._begin()
        elif len(self.scheduler.waiting) == 1:  # Behind others, it could not start any sooner.
            self._interrupt()

    def cancel(self, task: Task) -> None:
        self._cancelled.append(task)
        self._interrupt()

    def _begin(self) -> None:
        while self._cancelled:
            self.scheduler.finish(self._cancelled.pop())
        self._step = None if self.scheduler.idle else self.scheduler.plan()
        if self._step:
            self._began = self._clock.now
            self._run_for(self._step, self._step.repeats)

    def _run_for(self, step: Step, repeats: int) -> None:
        scheduler, profile = self.scheduler, self.profile
        seconds = profile.decode_time(len(scheduler.decoding), scheduler.decode_context, repeats)
        if step.copies:
            seconds += profile.load_time(step.copies, scheduler.block_size)
        for chunk in step.chunks:
            seconds += profile.prefill_time(chunk.start, chunk.end)
        self._repeats = repeats
        self._clock.call_at(self._began + seconds, self._end, step, repeats)

    def _interrupt(self) -> None:
        """Cut a run of decode steps short at the next boundary."""
        if self._step and self._repeats > 1:
            scheduler, elapsed = self.scheduler, self._clock.now - self._began
            done = self.profile.steps_to_reach(
                len(scheduler.decoding), scheduler.decode_context, elapsed
            )
            if done < self._repeats:
                self._run_for(self._step, done)

    def _end(self, step: Step, repeats: int) -> None:
        if step is not self._step or repeats != self._repeats:
            return
        finished = self.scheduler.advance(step, repeats)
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
