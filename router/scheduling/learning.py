"""What a pool learns from its traffic: its workers' speeds, its answers' length, and reuse."""

from router.index.entries import PrefixLock
from router.scheduling.cost import CostModel, Effort
from router.scheduling.job import Counts, Job
from router.scheduling.plan import Reservation
from router.scheduling.reuse import Reuse
from router.scheduling.target import Mark, Target

COLD_START_SAMPLES = 8
"""With fewer, a worker is priced as a typical one. If it looked slow, it would get no more."""
MOST_OVERLAP = 4
"""Requests that decode together tell the same thing, so only this many samples share a moment."""
TYPICAL_MEMORY = 20
OUTPUT_MEMORY = 100
"""In samples, and in answers."""


class Learned:
    """One pool's estimates. They are kept under every policy, and outlive the workers."""

    def __init__(self) -> None:
        self.typical = CostModel()
        self.reuse = Reuse()
        self.output = 200.0
        """The usual length of an answer."""
        self.answer_reuse = 1.0
        """The share of an earlier answer that the next turn finds cached. The tree cannot tell."""
        self._samples = 0

    def expected_output(self, job: Job) -> float:
        return min(self.output, job.max_tokens or self.output) if job.generates else 0

    def work(self, job: Job, cached: int, cost: CostModel) -> float:
        """A request's GPU time: its prefill, and what reading its KV cache adds to later steps."""
        tokens = job.prompt.tokens
        return cost.prefill(cached, tokens) + self.expected_output(job) * cost.read * tokens

    def adopt(self, target: Target) -> None:
        """Called when a worker joins the pool."""
        if target.estimator.samples < COLD_START_SAMPLES:
            target.cost = self.typical

    def expected_hit(self, lock: PrefixLock, block_size: int) -> int:
        return round((lock.known + self.answer_reuse * lock.answer) * block_size)

    def counted(self, lock: PrefixLock, cached: int, block_size: int) -> None:
        """Called with a worker's own count of a hit."""
        if lock.answer and (beyond := cached / block_size - lock.known) >= 0:
            self.answer_reuse += (min(beyond / lock.answer, 1) - self.answer_reuse) / OUTPUT_MEMORY

    def first_token(self, reservation: Reservation, now: float) -> None:
        """A sample of prefill: all that was ahead of the request, and its own."""
        job, target, start = reservation.job, reservation.target, reservation.mark
        target.backlog.reached(reservation.through, target.cost, now)
        end = target.mark(now)
        if start:
            # It waits for the step in progress, if there is one, and then takes one of its own.
            steps = 1 if reservation.alone else 1.5
            self._sample(target, start, end, steps, unread=job.prompt.tokens)
        if job.reads_cache:
            reservation.mark = end

    def answered(self, reservation: Reservation, counts: Counts, now: float) -> None:
        """A sample of decoding, with the prefill that ran between its steps."""
        job, target, start = reservation.job, reservation.target, reservation.mark
        if job.generates:
            self.output += (counts.output - self.output) / OUTPUT_MEMORY
        if start is None:
            return
        if reservation.first_token is None:
            if counts.prefill_time and reservation.alone and target.load.requests == 1:
                self._ran_alone(reservation, counts, counts.prefill_time, now)
                return
            if counts.output <= 1:
                self.first_token(reservation, now)
                return
        steps = counts.output - (reservation.first_token is not None)
        if steps > 0 and now - target.sampled_at >= (now - start.time) / MOST_OVERLAP:
            target.sampled_at = now
            self._sample(target, start, target.mark(now), steps)

    def _ran_alone(
        self, reservation: Reservation, counts: Counts, prefill_time: float, now: float
    ) -> None:
        """The worker's own times split an unstreamed request into its two samples."""
        target, steps = reservation.target, counts.output - 1
        if steps > 0:
            decoding = now - reservation.started - (counts.queue_time or 0) - prefill_time
            self._learn(target, Effort(0, 0, steps, steps * counts.prompt), decoding)
        cached = reservation.predicted if counts.cached is None else counts.cached
        prefill = Effort.of_prefill(min(cached, counts.prompt), counts.prompt)
        self._learn(target, prefill._replace(steps=1), prefill_time)

    def _sample(
        self, target: Target, start: Mark, end: Mark, steps: float, unread: int = 0
    ) -> None:
        """`unread` tokens were in the worker's load, but no step read them."""
        if (seconds := end.time - start.time) > 0:
            context = (end.context_seconds - start.context_seconds) / seconds - unread
            tokens, attention = (max(b - a, 0) for a, b in zip(start.done, end.done, strict=True))
            effort = Effort(tokens, attention, steps, steps * max(context, 0))
            self._learn(target, effort, seconds, queued=unread > 0)

    def _learn(self, target: Target, effort: Effort, seconds: float, queued: bool = False) -> None:
        if seconds <= 0:
            return
        estimator = target.estimator
        if not estimator.samples:
            estimator.start_from(self.typical)
        estimator.learn(effort, seconds, queued)
        self._samples += 1
        self.typical.approach(estimator.model, max(2 / (self._samples + 1), 1 / TYPICAL_MEMORY))
        if estimator.samples >= COLD_START_SAMPLES:
            target.cost = estimator.model
