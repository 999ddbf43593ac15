"""Starts each request where it costs least, or holds it until a worker can take it."""

from collections.abc import Iterator, Sequence

from router.policies.base import Context, Decision, Policy
from router.policies.prefix.model import FleetModel
from router.policies.prefix.placing import Gate, Placer, Verdict
from router.policies.prefix.pressure import Pressure
from router.policies.prefix.queue import Queue
from router.policies.prefix.retries import Retries
from router.policies.prefix.room import Waiter
from router.scheduling.job import BACKGROUND, Counts, Job, Placement
from router.scheduling.ledger import Target
from router.tokenizer.blocks import hash_at

OVERDUE_SHARE = 0.1
"""Of all the work started: the part that is kept for the oldest overdue requests."""
MOST_CREDIT = 1.0
"""In seconds of work: how much of that share can be saved up."""
SCAN_INTERVAL = 0.02
REVIEW_INTERVAL = 0.5
PARKED_REVIEWED = 8
MOMENT = 1e-3


class PrefixPolicy(Policy):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.model = FleetModel(context, lambda block: self._held.wake_siblings(block))
        self.pressure = Pressure(context.settings)
        self._placer = Placer(context, self.model, self.pressure)
        self._held: Queue = Queue(self.model.workers)
        self._retries = Retries()
        self._arrival: Job | None = None
        self._overdue_credit = 0.0
        self._changed: set[Target] = set()
        self._scan_at = self._review_at = 0.0

    def arrive(self, job: Job) -> None:
        job.waited_before = self._retries.waited_before(job, job.arrived)
        self._arrival = job

    def withdraw(self, job: Job) -> None:
        self._held.remove(job)
        self._retries.gave_up(job, self.context.clock())
        self.pressure.forget(job)

    def shed(self, newcomer: Job) -> Job:
        return self._held.most_expendable()

    def release(self) -> Iterator[Decision]:
        now = self.context.clock()
        if not self._held.waiters:
            self.pressure.relax()
        job, self._arrival = self._arrival, None
        changed, self._changed = self._changed, set()
        if job:
            verdict = self._placer.judge(job, now)
            if verdict.start and self._held.may_go_ahead(job):
                yield self._decide(job, verdict, now)
            else:
                self._hold(job, verdict, now)
                changed |= {verdict.quote.target} if verdict.start else set()
        # An event frees only its own worker. What time frees is found by a regular scan.
        scan = now >= self._scan_at
        if scan:
            self._scan_at = now + SCAN_INTERVAL
        while self._held.waiters:
            self._review(now)
            if not (found := self._next(None if scan else changed, now)):
                return
            yield self._decide(*found, now)

    def _next(self, changed: set[Target] | None, now: float) -> tuple[Job, Verdict] | None:
        def opened(targets: Sequence[Target]) -> list[Target]:
            among = targets if changed is None else filter(targets.__contains__, changed)
            return self._placer.opened(among, now)

        oldest, reserved = next(iter(self._held.waiters.values())), None
        if self._overdue_credit > 0 and self._placer.is_overdue(oldest.job, now):
            gate = self._placer.gate(oldest.quote, late=False)
            if verdict := self._try(oldest, opened(oldest.job.targets), gate, now):
                self._overdue_credit -= verdict.quote.work
                return oldest.job, verdict
            # Otherwise smaller requests could take each bit of room as it came free.
            if self._overdue_credit >= MOST_CREDIT:
                reserved = oldest.home or oldest.quote.target
        for room in self._held.rooms():
            free = [target for target in opened(room.targets) if target is not reserved]
            for waiter in room.heads(free) if free else ():
                gate = self._placer.gate(waiter.quote, waiter.late)
                if verdict := self._try(waiter, free, gate, now):
                    return waiter.job, verdict
        return None

    def _try(self, waiter: Waiter, opened: list[Target], gate: Gate, now: float) -> Verdict | None:
        """Price a waiter afresh, if there is any hope that it can start."""
        hopes = (target for target in opened if waiter.home in (None, target))
        if not any(self._placer.admits(target, waiter.quote.blocks, gate, now) for target in hopes):
            return None
        verdict = self._placer.judge(waiter.job, now, opened, gate)
        if verdict.start:
            return verdict
        self._held.unseat(waiter)
        self._seat(waiter, verdict, now)
        return None

    def _decide(self, job: Job, verdict: Verdict, now: float) -> Decision:
        hits, quote = verdict.hits, verdict.quote
        self._held.charge(job.tenant, quote.work)
        self._held.remove(job)
        self._overdue_credit = min(self._overdue_credit + OVERDUE_SHARE * quote.work, MOST_CREDIT)
        if self._placer.is_overdue(job, now):
            reason = "overdue"
        elif hits[quote.target] < verdict.best:
            reason = "spill"
        else:
            reason = "match" if verdict.best else "cold"
        return Decision(job, quote.target, hits, reason, quote.work)

    def _hold(self, job: Job, verdict: Verdict, now: float) -> None:
        waiter = Waiter(job, verdict.quote)
        self._seat(waiter, verdict, now)
        if not waiter.late:
            self._held.set_alarm(waiter, self._placer.deadline(job, verdict.quote) + MOMENT)

    def _seat(self, waiter: Waiter, verdict: Verdict, now: float) -> None:
        job, quote = waiter.job, verdict.quote
        waiter.quote = quote
        waiter.home = quote.target if verdict.alone else None
        waiter.first_missing = hash_at(job.prompt.hashes, verdict.best // self.context.block_size)
        waiter.late = self._placer.deadline(job, quote) < now
        if waiter.late:
            self.pressure.late(job, now)
        if verdict.parked and not waiter.was_parked:
            waiter.was_parked = True
            overdue_at = now + self.context.settings.max_wait - job.waited(now)
            self._held.set_alarm(waiter, overdue_at + MOMENT)
        self._held.seat(waiter, verdict.parked)

    def _review(self, now: float) -> None:
        """Price again those whose time has come and, now and then, a few for whom much changes."""
        waiters = list(self._held.ringing(now))
        if now >= self._review_at:
            self._review_at = now + REVIEW_INTERVAL
            waiters += self._held.longest_parked(PARKED_REVIEWED)
            for room in self._held.rooms():
                waiters += [*room.stranded(), *room.heads(room.targets)]
        for waiter in waiters:
            self._held.unseat(waiter)
            self._seat(waiter, self._placer.judge(waiter.job, now), now)

    def started(self, job: Job, placement: Placement) -> None:
        self.model.workers[placement.target.shelf].started(job, placement)

    def first_token(self, job: Job, placement: Placement) -> None:
        self.model.workers[placement.target.shelf].first_token(job, self.context.clock())
        self._changed.add(placement.target)

    def ended(self, job: Job, placement: Placement, counts: Counts | None) -> None:
        now, output = self.context.clock(), counts.output if counts else 0
        self.model.workers[placement.target.shelf].ended(job, placement, output, now)
        self._changed.add(placement.target)
        if counts:
            self.model.answered(output)
            self.pressure.served(job, placement, output, now)
        self.pressure.forget(job)

    def waiting_work(self, job: Job) -> float:
        if job.priority == BACKGROUND:  # A batch waits by design, and should not buy GPUs.
            return 0.0
        if waiter := self._held.waiters.get(job):
            return waiter.quote.work
        if not ((placement := job.placement) and placement.prefill):
            return 0.0
        # Its share of the worker's backlog, so that the gateways' figures add up.
        backlog = self.model.workers[placement.target.shelf].backlog(self.context.clock())
        return backlog * placement.prefill / placement.target.load.prefill

    def served_elsewhere(self, tenant: str, work: float) -> None:
        self._held.charge(tenant, work)

    def forget(self, target: Target) -> None:
        if not target.own_load.requests:
            self.model.forget(target.shelf)

    def observed(self, target: Target) -> None:
        self.model.workers[target.shelf].observed(target, self.context.block_size)
