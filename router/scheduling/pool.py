"""One model's workers, its queue, and what it has learned."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from router.index.entries import PrefixLock
from router.protocol.errors import ApiError
from router.scheduling import tuning
from router.scheduling.backlog import FirstBlock
from router.scheduling.correction import correct_tree
from router.scheduling.cost import Effort
from router.scheduling.job import BACKGROUND, Counts, Job
from router.scheduling.misses import EVICTED, explain_miss, was_evicted, was_seen
from router.scheduling.plan import PlanStep, Reservation
from router.scheduling.policy import Context, Policy, PolicyError, Start
from router.scheduling.pulls import begin_pull, end_pull
from router.scheduling.queue import OnDecided, QueueEntry
from router.scheduling.retries import Retries
from router.scheduling.roles import by_role
from router.scheduling.target import Target
from router.tokenizer.blocks import count_blocks, cut_blocks, hash_at
from router.tokenizer.prompt import Prompt

RETRY_AFTER = 5
REVIEW_INTERVAL = 0.5
DEFERRED_REVIEWED = 8


class OpenWork(NamedTuple):
    """A request, its worker unless it waits, and its GPU time that is queued or yet to prefill."""

    job: Job
    target: Target | None
    seconds: float


class Pool:
    """Queues a model's requests until the policy starts them, and counts their load to their end.

    It outlives its workers. A model's aliases and adapters run on the same GPUs, so they share it.
    """

    def __init__(self, policy: type[Policy], context: Context) -> None:
        self.context, self.policy = context, policy(context)
        self.targets = context.targets
        self.queue = context.queue
        self.running: dict[Reservation, None] = {}
        self.work_started: dict[str, float] = {}
        """Seconds of GPU time for each tenant, through this gateway. They only grow."""
        self._clock, self._settings, self._learned = (
            context.clock,
            context.settings,
            context.learned,
        )
        self._retries = Retries()
        self._review_at = 0.0

    def set_members(self, members: dict[str, list[Target]], leaving: Sequence[Target] = ()) -> None:
        """Replace the workers in service. Requests that waited for one that is gone move on.

        Those that are `leaving` take no requests, but can still pass on their KV cache.
        """
        context = self.context
        self.targets[:] = dict.fromkeys(t for targets in members.values() for t in targets)
        context.sources = [target for target in (*self.targets, *leaving) if target.connector]
        self._learned.links.keep_only(set(context.sources))
        answering, context.prefillers = by_role(members)
        if answering == context.members:
            return
        context.members = answering
        for target in self.targets:
            self._learned.adopt(target)
        for entry in list(self.queue.entries):
            candidates, awaited = (
                self.context.candidates(entry.job),
                entry.wait and entry.wait.target,
            )
            if not candidates:
                self._refuse(entry, _no_worker())
            elif awaited and awaited not in candidates:
                self._ask(entry, ())

    def submit(self, job: Job, on_decided: OnDecided) -> QueueEntry:
        """Take a request. `on_decided` gets its plan or its refusal, at once or after a wait."""
        entry = QueueEntry(job, on_decided, job.arrived - self._retries.waited_before(job))
        candidates = self.context.candidates(job)
        if job.placed and job.home:
            self._start(entry, Start(job.home, self.context.hits_on(job, [job.home]), "fallback"))
        elif not candidates:
            on_decided(_no_worker())
        elif not job.computes:
            idlest = self.policy.cheapest(candidates, lambda target: target.load.requests)
            self._start(entry, Start(idlest, {idlest: 0}, "cold"))
        elif not self.queue or (self.policy.backfills and not self.queue.has_rivals(job)):
            self._ask(entry, candidates)
        else:
            self._ask(entry, ())
            self._start_waiting(None)
        while entry.wait and self._overfull():
            expendable = self.queue.most_expendable(self._clock() - self._settings.ttft)
            self._refuse(expendable, queue_full())
        return entry

    def match_has_ended(self, hashes: bytes) -> bool:
        """Whether no more of a prompt's hashes could lengthen any worker's match."""
        return self.context.tree.root.follow(hashes)[1] < count_blocks(hashes)

    def complete(self, job: Job, prompt: Prompt) -> Job:
        """Called with the whole prompt of a job that was submitted with only its opening."""
        whole, cached = replace(job, prompt=prompt), None
        entry = next((each for each in self.queue.entries if each.job is job), None)
        reservation = next((each for each in self.running if each.job is job), None)
        if entry and entry.wait:
            entry.job, cached = whole, entry.wait.cached
        elif reservation:
            cached = reservation.best
        skip = count_blocks(job.prompt.hashes)
        if cached is not None and self._was_evicted(prompt, cached, skip):
            self.context.pressure.found_evicted()
        if reservation:
            self._extend(reservation, whole)
        return whole

    def has_untried(self, job: Job) -> bool:
        """Whether a worker that has not failed a request could take it."""
        return not job.avoid.issuperset(self.context.candidates(job))

    def withdraw(self, entry: QueueEntry) -> None:
        """Its client has left. Harmless for a request that no longer waits."""
        if entry.wait:
            self.queue.remove(entry)
            now = self._clock()
            self._retries.gave_up(entry.job, now - entry.since, now)

    def tick(self) -> None:
        """Called every `TICK`, since time alone frees workers and ends waits."""
        now, timeout = self._clock(), self._settings.timeout
        while self.queue and (oldest := self.queue.oldest).job.arrived + timeout <= now:
            self._refuse(oldest, queue_timeout(timeout))
        if self.queue and now >= self._review_at:
            # The caches change under those who wait, so the next few are priced again.
            self._review_at = now + REVIEW_INTERVAL
            deferred = self.queue.longest_deferred(DEFERRED_REVIEWED)
            for entry in [*deferred, *self.queue.heads(self.targets)]:
                self._ask(entry, ())
        self._start_waiting(None)

    def first_token(self, reservation: Reservation) -> None:
        """Called when a request shows its first output, which ends its prefill."""
        if reservation.first_token is not None:
            return
        target, now = reservation.target, self._clock()
        target.charge(0, -reservation.prefill, 0)
        target.backlog.silent_streams -= reservation.job.streamed
        self._learned.first_token(reservation, now)
        reservation.first_token = now
        self._start_waiting([target])

    def release(self, reservation: Reservation, counts: Counts | None) -> None:
        """End a reservation, however it went. `counts` is None if it did not run to its end.

        Releasing twice is harmless.
        """
        if reservation not in self.running:
            return
        del self.running[reservation]
        job, target, now = reservation.job, reservation.target, self._clock()
        if reservation.first_token is None:  # Its prefill is over by now, done or not.
            target.backlog.silent_streams -= job.streamed
            target.backlog.passed(reservation.through, target.cost, now)
            if counts is None:
                target.pace.dropped(target.backlog.seconds(now), now)
        end_pull(self.context, reservation, counts)
        if counts and job.computes:
            self._learned.answered(reservation, counts, now)
        target.mark(now)
        target.charge(-1, -reservation.prefill, -job.prompt.tokens)
        self._unlock(reservation, counts, now)
        self.prefix_unlocked(target, reservation.lock)
        self._start_waiting([target])

    def prefix_locked(
        self, target: Target, lock: PrefixLock, tokens: int, brought: int = 0
    ) -> None:
        """Called when any gateway starts a prompt of `tokens` on one of the pool's workers.

        If it pulls, `brought` is what it will have cached by then.
        """
        now, size = self._clock(), self.context.block_size
        cached = min(max(self._learned.expected_hit(lock, size), brought), tokens)
        first = FirstBlock(lock.known, hash_at(lock.hashes, lock.known))
        seconds = target.add_prefill(cached, tokens, first, now)
        target.pace.add(seconds, target.step_time, self._settings.tpot, self._learned.output, now)
        self._learned.reuse.asked(lock.hashes, now)
        self.queue.wake_sharers(first.name)

    def prefix_unlocked(self, target: Target, lock: PrefixLock) -> None:
        """Called when it ends."""
        now = self._clock()
        self._learned.reuse.released(lock.hashes, now)
        if not (target.shelf.claimed or target.own_load.requests):
            target.went_idle(now)

    def open_work(self) -> Iterator[OpenWork]:
        """Each request that waits or runs."""
        now = self._clock()
        for entry in self.queue.entries:
            yield OpenWork(entry.job, None, entry.wait.work if entry.wait else 0.0)
        for each in self.running:
            # Its share of the backlog, so that the gateways' figures add up.
            share = each.prefill and each.prefill / each.target.load.prefill
            yield OpenWork(each.job, each.target, share * each.target.backlog.seconds(now))

    def _start_waiting(self, freed: list[Target] | None) -> None:
        while self.queue:
            for entry in self.queue.take_due(self._clock()):
                self._ask(entry, ())
            if not any(self._ask(*offer) for offer in self.policy.order(self.queue, freed)):
                return

    def _ask(self, entry: QueueEntry, offered: Sequence[Target]) -> bool:
        """Start or enqueue a request, as the policy says. Has it left the queue?"""
        try:
            verdict = self.policy.decide(entry, offered)
        except PolicyError as error:
            self._refuse(entry, _policy_failed(error))
            return True
        if entry.wait is None and entry.job.priority != BACKGROUND:  # A batch is no demand.
            best = max(verdict.hits.values()) if isinstance(verdict, Start) else verdict.cached
            self._count_arrival(entry.job, best)
        if isinstance(verdict, Start):
            self.queue.remove(entry)
            self._start(entry, verdict)
            return True
        if verdict is not entry.wait:
            job = entry.job
            first_missing = hash_at(job.prompt.hashes, verdict.cached // self.context.block_size)
            self.queue.put(entry, verdict, first_missing)
        return False

    def _count_arrival(self, job: Job, cached: int) -> None:
        """Add a request to the demand. `cached` is its longest match."""
        (tokens, hashes), now = (job.prompt.tokens, job.prompt.hashes), self._clock()
        learned, steps = self._learned, self._learned.expected_steps(job)
        effort = Effort(*Effort.of_prefill(cached, tokens)[:2], steps, steps * (tokens + steps / 2))
        if 2 * cached > tokens:
            learned.count_warm(self.context.tree.outgrows(hashes))
        prefill = learned.typical.prefill(cached, tokens) / self._settings.ttft
        evicted = self._was_evicted(job.prompt, cached)
        self.context.pressure.arrived(effort, prefill > 1, evicted, now)
        learned.doubt_idle(self.targets, now)

    def _was_evicted(self, prompt: Prompt, cached: int, skip: int = 0) -> bool:
        """Whether it continues a session that no worker holds any more."""
        learned = self._learned
        return (
            learned.typical.prefill(cached, prompt.tokens) / self._settings.ttft
            > tuning.HARMLESS_PREFILL
            and learned.sessions > 1 / 2  # Holding helps sessions, and only delays documents.
            and was_seen(self.context, prompt, cached, skip)
        )

    def _extend(self, reservation: Reservation, job: Job) -> None:
        """Lock the rest of a running prompt, and replace the estimate of its length."""
        target, tree, now = reservation.target, self.context.tree, self._clock()
        opening, more = reservation.lock, job.prompt.tokens - reservation.job.prompt.tokens
        lock = tree.lock(target.shelf, self._stored_part(job, target), now)
        tree.unlock(opening, None, now)
        lock.known, lock.loaded = opening.known, opening.loaded
        lock.answer, lock.idle = opening.answer, opening.idle
        skip = count_blocks(opening.hashes)
        if was_evicted(self.context, job, reservation.predicted, skip):
            reservation.miss = EVICTED
        self._learned.reuse.asked(lock.hashes, now, skip)
        target.mark(now)
        target.charge(0, more, more)
        if reservation.through == target.backlog.sent:
            target.lengthen_prefill(job.prompt.tokens - more, job.prompt.tokens, now)
            reservation.through = target.backlog.sent
        else:
            reservation.mark = None  # The estimate stays in the backlog, and would spoil a sample.
        reservation.job, reservation.lock = job, lock

    def _start(self, entry: QueueEntry, start: Start) -> None:
        job, plan = entry.job, list[PlanStep]()
        if start.prefill:
            first = replace(job, max_tokens=1, streamed=False, answers=False)
            plan.append(PlanStep(self._reserve(first, start.prefill), prefill_only=True))
        answer = self._reserve(job, start)
        if plan:  # The prompt is computed, or not, on the prefill worker.
            answer.miss = plan[0].reservation.miss
        if job.prefill_first and not plan:
            plan.append(PlanStep(answer, prefill_only=True))
        entry.on_decided((*plan, PlanStep(answer)))

    def _reserve(self, job: Job, start: Start) -> Reservation:
        target, hits, now, tokens = start.target, start.hits, self._clock(), job.prompt.tokens
        pull = begin_pull(self.context, job, start)
        cached = hits[target] + (pull.tokens if pull else 0)
        work = self._learned.work(job, cached, target.cost)
        self.queue.charge(job.tenant, work)
        self.work_started[job.tenant] = self.work_started.get(job.tenant, 0.0) + work

        if (best := max(hits.values())) > cached and job.priority != BACKGROUND:
            self.context.pressure.recomputed(Effort.of_prefill(cached, best))
        before, miss = target.mark(now), explain_miss(self.context, job, cached)
        lock = self.context.tree.lock(target.shelf, self._stored_part(job, target), now)
        self.prefix_locked(target, lock, tokens, cached if pull else 0)
        # It may wait for room or for pages from elsewhere, for a time that no model gives.
        starts_at_once = target.free_blocks >= 0 and not (lock.loaded or pull or job.placed)
        reservation = Reservation(
            job,
            target,
            lock,
            started=now,
            predicted=_reusable(cached, tokens, target),
            best=_reusable(max(best, cached), tokens, target),
            reason=start.reason,
            miss=miss,
            through=target.backlog.sent,
            mark=before if job.reads_cache and starts_at_once else None,
            alone=not target.context,
            pull=pull,
        )
        target.charge(1, reservation.prefill, tokens)
        target.backlog.silent_streams += job.streamed
        self.running[reservation] = None
        return reservation

    def _stored_part(self, job: Job, target: Target) -> bytes:
        """An engine stores whole blocks of its own size. No event would ever remove the rest."""
        hashes, width = job.prompt.hashes, (target.block_size or 0) // self.context.block_size
        if width < 2 or not target.shelf.exact:
            return hashes
        return cut_blocks(hashes, 0, count_blocks(hashes) // width * width)

    def _unlock(self, reservation: Reservation, counts: Counts | None, now: float) -> None:
        tree, size = self.context.tree, self.context.block_size
        if counts is None:
            tree.unlock(reservation.lock, None if reservation.first_token is None else 0, now)
        elif reservation.target.shelf.exact:  # Its events report the output's blocks themselves.
            tree.unlock(reservation.lock, 0, now)
        else:
            if counts.cached is not None and not reservation.pull:
                correct_tree(tree, reservation, counts, size, now)
                self._learned.counted(reservation.lock, counts.cached, size)
            output = (reservation.job.prompt.tokens % size + counts.output) // size
            tree.unlock(reservation.lock, output, now)

    def _overfull(self) -> bool:
        limits = self._settings
        return len(self.queue) > limits.max_requests or self.queue.bytes > limits.max_bytes

    def _refuse(self, entry: QueueEntry, error: ApiError) -> None:
        self.withdraw(entry)
        entry.on_decided(error)


def _reusable(hit: int, tokens: int, target: Target) -> int:
    """Engines reuse whole blocks of their own size, and always compute the last token."""
    hit = max(min(hit, tokens - 1), 0)
    return hit - hit % (target.block_size or 1)


def _no_worker() -> ApiError:
    return ApiError(503, "No worker is available.", code="no_worker", retry_after=1)


def _policy_failed(cause: PolicyError) -> ApiError:
    error = ApiError(500, "The routing policy failed: see the gateway's log.", code="policy_error")
    error.__cause__ = cause
    return error


def queue_full() -> ApiError:
    return ApiError(429, "The gateway's queue is full.", code="queue_full", retry_after=RETRY_AFTER)


def queue_timeout(seconds: float) -> ApiError:
    message = f"No worker had room for this request within {seconds:g} s."
    return ApiError(503, message, code="queue_timeout", retry_after=RETRY_AFTER)
