"""Holds requests until the policy places them, and keeps the books until they end."""

from collections import OrderedDict

from router.policies.base import Context, Decision, Policy
from router.protocol.errors import ApiError
from router.scheduling.correction import correct_tree
from router.scheduling.job import Counts, Job, Placement
from router.scheduling.ledger import Gauges, Ledger, Target

TICK = 0.025
"""How often `tick` should be called while requests are held."""
RETRY_AFTER = 5


class Scheduler:
    def __init__(self, policy: type[Policy], context: Context) -> None:
        self.policy = policy(context)
        self.tree, self.clock, self.block_size = context.tree, context.clock, context.block_size
        self.ledger = Ledger()
        self.held: OrderedDict[Job, None] = OrderedDict()
        """Oldest first."""
        self._held_bytes = 0
        self._settings = context.settings

    def add_target(self, name: str) -> Target:
        target = self.ledger.targets[name] = Target(name, self.tree.shelf(name))
        return target

    def remove_target(self, target: Target) -> None:
        del self.ledger.targets[target.name]
        self.policy.forget(target)
        self.tree.expire(target.shelf, self.clock())

    def forget_idle(self, seconds: float) -> None:
        for shelf in list(self.tree.shelves.values()):
            self.tree.expire(shelf, self.clock() - seconds)
            if not shelf.size and shelf.name not in self.ledger.targets:
                del self.tree.shelves[shelf.name]

    def observe(self, target: Target, gauges: Gauges) -> None:
        target.gauges = gauges
        self.policy.observed(target)

    def submit(self, job: Job) -> None:
        """Take a request. It is placed or refused at once, or else it is `held`."""
        if not job.targets:
            self._refuse(job, _no_worker())
            return
        self.held[job], job.held = None, True
        self._held_bytes += job.size
        self.policy.arrive(job)
        self._release()
        while job.held and self._overfull():
            full = _overloaded(429, "queue_full", "The gateway's queue is full.")
            self._refuse(self.policy.shed(job), full)

    def tick(self) -> None:
        timeout = self._settings.timeout
        while self.held and (job := next(iter(self.held))).arrived + timeout <= self.clock():
            message = f"No worker had room for this request within {timeout:g} s."
            self._refuse(job, _overloaded(503, "queue_timeout", message))
        self._release()

    def fleet_changed(self) -> None:
        for job in [job for job in self.held if not job.targets]:
            self._refuse(job, _no_worker())

    def first_token(self, job: Job) -> None:
        placement = job.placement
        assert placement is not None
        placement.first_token = self.clock()
        placement.target.charge(0, -placement.prefill, 0)
        placement.prefill = 0
        self.policy.first_token(job, placement)
        self._release()

    def finish(self, job: Job, counts: Counts | None) -> None:
        """End a request, however it went. `counts` is None if it did not run to its end.

        Finishing twice is harmless, and a finished job may be submitted again.
        """
        self._withdraw(job)
        placement, job.placement = job.placement, None
        if placement is None:
            return
        now = self.clock()
        placement.target.charge(-1, -placement.prefill, -job.prompt.tokens)
        self.policy.ended(job, placement, counts)
        if counts is not None:
            correct_tree(self.tree, job, placement, counts, self.block_size, now)
            output = (job.prompt.tokens % self.block_size + counts.output) // self.block_size
            # Where there are cache events, they report the output's blocks themselves.
            self.tree.release(placement.claim, 0 if placement.target.shelf.spare else output, now)
        else:
            self.tree.release(placement.claim, None if placement.first_token is None else 0, now)
        self._release()

    def _overfull(self) -> bool:
        limits = self._settings
        return len(self.held) > limits.max_requests or self._held_bytes > limits.max_bytes

    def _release(self) -> None:
        if self.held:
            for decision in self.policy.release():
                self._start(decision)

    def _start(self, decision: Decision) -> None:
        job, target, hits, reason, work = decision
        self._unhold(job)
        now, tokens = self.clock(), job.prompt.tokens
        predicted = _reusable(hits[target], tokens, target)
        claim = self.tree.claim(target.shelf, job.prompt.hashes, now)
        best = _reusable(max(hits.values()), tokens, target)
        job.placement = Placement(
            target, claim, now, predicted, best, tokens - predicted, reason, work
        )
        target.charge(1, tokens - predicted, tokens)
        self.policy.started(job, job.placement)
        job.on_decided(job)

    def _refuse(self, job: Job, error: ApiError) -> None:
        self._withdraw(job)
        job.refusal = error
        job.on_decided(job)

    def _withdraw(self, job: Job) -> None:
        if job.held:
            self._unhold(job)
            self.policy.withdraw(job)

    def _unhold(self, job: Job) -> None:
        job.held = False
        del self.held[job]
        self._held_bytes -= job.size


def _reusable(hit: int, tokens: int, target: Target) -> int:
    """Engines reuse whole blocks of their own size, and always compute the last token."""
    hit = max(min(hit, tokens - 1), 0)
    return hit - hit % (target.block_size or 1)


def _no_worker() -> ApiError:
    return ApiError(503, "No worker is available.", code="no_worker", retry_after=1)


def _overloaded(status: int, code: str, message: str) -> ApiError:
    return ApiError(status, message, code=code, retry_after=RETRY_AFTER)
