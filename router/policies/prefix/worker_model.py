"""One worker, as the policy pictures it: its speed, and the work that it has in hand."""

from dataclasses import dataclass, field
from typing import NamedTuple

from router.policies.prefix.pace import Effort, Pace
from router.policies.prefix.tiers import LOAD_SHARE, Tiers
from router.scheduling.job import Job, Placement
from router.scheduling.ledger import Target

TPOT_MARGIN = 0.8
"""Streams are paced to this share of the target, as they vary around their mean."""
LEAST_GOAL = 4
"""In empty steps. Pacing a worker to a target that it can barely meet would waste it."""
LEAST_DUTY = 0.15
LONGEST_LESSON = 16
"""In steps: a spell of prefill that has not ended by then is learned from anyway."""


class Mark(NamedTuple):
    """The prefill that had been sent to a worker by some moment, and its context then."""

    time: float
    tokens: float
    attention: float
    seconds: float
    context: int


@dataclass(slots=True)
class WorkerModel(Pace):
    typical: Pace = field(default_factory=Pace)
    """The whole fleet's, which every worker's lessons go to as well."""
    tiers: Tiers = field(default_factory=Tiers)
    free_at: float = 0.0
    """When the prefill sent so far should be done."""
    rested_at: float = 0.0
    """When the running streams will have made up for that prefill."""
    queued: float = 0.0
    """Seconds of work that the gateway holds for this worker."""
    foreign_blocks: float = 0.0
    """Cache in use that the tree does not explain: outputs, and direct traffic."""
    foreign_context: int = 0
    foreign_waiting: int = 0
    context: int = 0

    _sent: Mark = Mark(0, 0, 0, 0, 0)  # noqa: RUF009
    _before_last: Mark = Mark(0, 0, 0, 0, 0)  # noqa: RUF009
    _marks: dict[Job, Mark] = field(default_factory=dict)
    """Where each request's next lesson starts."""
    _through: dict[Job, Mark] = field(default_factory=dict)
    """What had been sent once each request was."""
    _pending: set[Job] = field(default_factory=set)
    """Our streams that have shown nothing yet."""
    _spell: Mark | None = None
    """The start of the current spell of unbroken prefill."""
    _spell_length: int = 0
    _last_first_token: float = 0.0

    def backlog(self, now: float) -> float:
        """Seconds until a new prefill would begin."""
        left = self.free_at - now
        if left >= 0:
            return left
        # A first token is overdue. The later it is, the longer it is likely to take.
        return -left / 2 if self._pending else 0.0

    def step_goal(self, tpot: float) -> float:
        return max(TPOT_MARGIN * tpot, LEAST_GOAL * self.step)

    def book(self, cached: int, tokens: int, loaded: int, now: float, tpot: float) -> None:
        """A prefill was sent, by any gateway. `loaded` tokens come from a lower tier."""
        seconds, new, sent = self.prefill(cached, tokens), tokens - cached, self._sent
        seconds += LOAD_SHARE * loaded * self.token
        duty = max(1 - self.step_time(self.context) / self.step_goal(tpot), LEAST_DUTY)
        self.free_at = max(self.free_at, now) + seconds
        self.rested_at = max(self.rested_at, now) + seconds / duty
        attention = sent.attention + new * (tokens + cached) / 2
        self._before_last = sent
        self._sent = Mark(
            now,
            sent.tokens + new + LOAD_SHARE * loaded,
            attention,
            sent.seconds + seconds,
            self.context,
        )

    def started(self, job: Job, placement: Placement) -> None:
        self._note_context(placement.target)
        before = self._marks[job] = self._at(self._before_last, placement.started)
        self._through[job] = self._sent
        if job.streamed:
            if not self._pending:
                self._spell, self._spell_length = before, 0
            self._pending.add(job)

    def first_token(self, job: Job, now: float) -> None:
        through = self._through[job]
        self._pending.discard(job)
        # Engines work in order, so what remains is what was sent after this.
        self.free_at = now + self._sent.seconds - through.seconds
        self._marks[job] = self._at(through, now)
        self._spell_length += now - self._last_first_token > self.step / 2
        self._last_first_token = now
        if self._spell and (not self._pending or self._spell_length >= LONGEST_LESSON):
            self._learn_between(self._spell, self._marks[job], self._spell_length + 0.5)
            self._spell, self._spell_length = self._marks[job], 0

    def ended(self, job: Job, placement: Placement, output: int, now: float) -> None:
        if job in self._pending:
            self._pending.remove(job)
            self._spell = None
        start = self._marks.pop(job)
        if placement.first_token is None:  # Its prefill is over by now, done or not.
            later = self._sent.seconds - self._through[job].seconds
            self.free_at = min(self.free_at, now + later)
            if not output:
                self.rested_at = min(self.rested_at, now + later / LEAST_DUTY)
        del self._through[job]
        if output > 1:
            self._learn_between(start, self._at(self._sent, now), output - 1)
        self._note_context(placement.target)

    def observed(self, target: Target, block_size: int) -> None:
        shelf, gauges = target.shelf, target.gauges
        unexplained = max(gauges.cache_use * shelf.device - shelf.claimed, 0)
        self.foreign_blocks += (unexplained - self.foreign_blocks) / 2
        self.foreign_context = round(self.foreign_blocks * block_size)
        self.foreign_waiting = min(
            gauges.waiting, max(gauges.running + gauges.waiting - target.load.requests, 0)
        )
        self._note_context(target)

    def _note_context(self, target: Target) -> None:
        self.context = target.load.context + self.foreign_context

    def _at(self, sent: Mark, now: float) -> Mark:
        return Mark(now, sent.tokens, sent.attention, sent.seconds, self.context)

    def _learn_between(self, start: Mark, end: Mark, steps: float) -> None:
        # A busy worker spends all its time on the steps that it took and the prefill in them.
        tokens, attention = max(end.tokens - start.tokens, 0), end.attention - start.attention
        reads = steps * (start.context + end.context) / 2
        for pace in (self, self.typical):
            pace.learn(Effort(tokens, max(attention, 0), steps, reads), end.time - start.time)
