"""What a pool learns from its traffic: its workers' speeds, its answers' length, and reuse."""

from collections.abc import Sequence
from dataclasses import replace

from router.index.entries import PrefixLock
from router.scheduling import tuning
from router.scheduling.cost import CostModel, Effort, SpeedSample
from router.scheduling.job import Counts, Job
from router.scheduling.links import Links
from router.scheduling.plan import Reservation
from router.scheduling.reuse import Reuse
from router.scheduling.target import Mark, Target

COLD_START_SAMPLES = 8
"""With fewer, a worker is priced as a typical one. If it looked slow, it would get no more."""
MOST_OVERLAP = 8
"""Requests that decode together tell the same thing, so only this many samples share a moment."""
FIRST_TOKEN_BLUR = 3.0
DECODE_BLUR = 0.5
"""In steps of a busy worker. A first token waits for steps whose contents no gateway sees."""
DOUBT_INTERVAL = 1.0
SLOW = 1.3
TYPICAL_MEMORY = 20
OUTPUT_MEMORY = 100
"""In samples, and in answers."""


class Learned:
    """One pool's estimates. They are kept under every policy, and outlive the workers."""

    def __init__(self) -> None:
        self.typical = CostModel()
        self.reuse = Reuse()
        self.links = Links()
        self.output = 200.0
        """The usual length of an answer."""
        self.sessions = 0.0
        """The share of warm prompts that continue a conversation, and do not branch off one."""
        self.answer_reuse = 1.0
        """The share of an earlier answer that the next turn finds cached. The tree cannot tell."""
        self._samples = self._answers = 0
        self._doubted_at = 0.0

    @property
    def decodes(self) -> bool:
        """Whether a usual answer has more than one token, so that the TPOT target applies."""
        return self.output >= 1.5

    def expected_steps(self, job: Job) -> float:
        """Of decoding. The first token comes with the prefill."""
        return max(self.expected_output(job) - 1, 0)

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

    def doubt_idle(self, targets: Sequence[Target], now: float) -> None:
        """Price slow workers more like a typical one, the longer they go unused.

        One that was slow, or only seemed so, would otherwise never get to show its speed again.
        """
        if now < self._doubted_at + DOUBT_INTERVAL:
            return
        self._doubted_at = now
        for target in targets:
            own, typical = target.estimator.model, self.typical
            idle = 0 if target.load.requests else now - target.last_mark.time
            slowness = max(own.token / typical.token, own.step / typical.step)
            if idle and slowness > SLOW and target.cost is not typical:
                target.doubt = 1 - 0.5 ** (idle / tuning.STALE_SECONDS)
                target.cost = replace(own)
                target.cost.approach(typical, target.doubt)

    def count_warm(self, continues: bool) -> None:
        """Called for a prompt that is mostly cached."""
        self.sessions += (continues - self.sessions) / OUTPUT_MEMORY

    def expected_hit(self, lock: PrefixLock, block_size: int) -> int:
        return round((lock.known + self.answer_reuse * lock.answer) * block_size)

    def counted(self, lock: PrefixLock, cached: int, block_size: int) -> None:
        """Called with a worker's own count of a hit."""
        if lock.answer and (beyond := cached / block_size - lock.known) >= 0:
            self.answer_reuse += (min(beyond / lock.answer, 1) - self.answer_reuse) / OUTPUT_MEMORY

    def first_token(self, reservation: Reservation, now: float) -> None:
        """A sample of prefill: all that was ahead of the request, and its own."""
        job, target, start = reservation.job, reservation.target, reservation.mark
        in_order = target.backlog.first_token(reservation.through, target.cost, now)
        end = target.mark(now)
        # What was sent after it may have shared its last step.
        later = target.backlog.sent.tokens - reservation.through.tokens
        if start and in_order and later <= (reservation.through.tokens - start.done.tokens) / 4:
            # It waits for the step in progress, if there is one, and then takes one of its own.
            steps = 1 if reservation.alone else 1.5
            self._learn(target, _between(target, start, end, steps, unread=job.prompt.tokens))
        if job.reads_cache:
            reservation.mark = end

    def answered(self, reservation: Reservation, counts: Counts, now: float) -> None:
        """A sample of decoding, with the prefill that ran between its steps."""
        job, target, start = reservation.job, reservation.target, reservation.mark
        if job.generates and job.answers:
            self._answers += 1
            self.output += (counts.output - self.output) / min(self._answers, OUTPUT_MEMORY)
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
            sample = _between(target, start, target.mark(now), steps)
            streamed = reservation.first_token is not None
            # Prefill that seemed still to come may have shared the step of its first token.
            if not streamed or start.backlog <= target.cost.seconds(sample.effort) / 4:
                target.sampled_at = now
                self._learn(target, sample._replace(streamed=streamed))

    def _ran_alone(
        self, reservation: Reservation, counts: Counts, prefill_time: float, now: float
    ) -> None:
        """The worker's own times split an unstreamed request into its two samples."""
        target, steps = reservation.target, counts.output - 1
        if steps > 0:
            decoding = now - reservation.started - (counts.queue_time or 0) - prefill_time
            self._learn(target, SpeedSample(Effort(0, 0, steps, steps * counts.prompt), decoding))
        cached = reservation.predicted if counts.cached is None else counts.cached
        prefill = Effort.of_prefill(min(cached, counts.prompt), counts.prompt)
        self._learn(target, SpeedSample(prefill._replace(steps=1), prefill_time))

    def _learn(self, target: Target, sample: SpeedSample) -> None:
        if sample.seconds <= 0:
            return
        estimator = target.estimator
        if not estimator.samples:
            estimator.start_from(self.typical)
        estimator.doubt(target.doubt)
        estimator.learn(sample)
        target.doubt = 0.0
        self._samples += 1
        self.typical.approach(estimator.model, max(2 / (self._samples + 1), 1 / TYPICAL_MEMORY))
        if estimator.samples >= COLD_START_SAMPLES:
            target.cost = estimator.model


def _between(target: Target, start: Mark, end: Mark, steps: float, unread: int = 0) -> SpeedSample:
    """`unread` tokens were in the worker's load, but no step read them."""
    seconds = end.time - start.time
    context = (end.context_seconds - start.context_seconds) / (seconds or 1) - unread
    tokens, attention = (max(b - a, 0) for a, b in zip(start.done, end.done, strict=True))
    blur = (FIRST_TOKEN_BLUR if unread else DECODE_BLUR) * target.time_per_token(end.time)
    effort = Effort(tokens, attention, steps, steps * max(context, 0))
    return SpeedSample(effort, seconds, blur if context >= 1 else 0, queued=unread > 0)
