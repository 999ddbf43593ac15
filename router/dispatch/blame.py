"""What a request's failed attempts show of their workers, and whether to try again."""

import time

from msgspec.structs import replace

from router.dispatch.failures import (
    BUSY,
    Dropped,
    Erred,
    NeedsTranslation,
    Unfit,
    Unreachable,
    WorkerFailed,
)
from router.dispatch.request import Request
from router.fleet.fleet import Fleet
from router.fleet.worker import Worker
from router.scheduling.job import Job
from router.scheduling.target import Target


class Blame:
    """One request's failures.

    A worker's own error counts against it only once another has taken the same request. Otherwise
    one bad request could take the whole fleet out of service.
    """

    def __init__(self, fleet: Fleet, attempts: int) -> None:
        self._fleet, self._attempts = fleet, attempts
        self._failures = 0
        self._suspects: list[tuple[Worker, WorkerFailed]] = []
        self._avoid = frozenset[Target]()

    def next_job(self, request: Request) -> Job | None:
        """For the attempt after a failure, if there should be one. Its wait starts afresh."""
        job = replace(request.job, avoid=self._avoid, arrived=time.monotonic(), may_split=False)
        return job if self._failures < self._attempts and request.pool.has_untried(job) else None

    def could_leave(self, request: Request, worker: Worker) -> bool:
        """Whether another worker would get the request, if this one failed it now."""
        job = replace(request.job, avoid=self._avoid.union(worker.targets))
        return self._failures + 1 < self._attempts and request.pool.has_untried(job)

    def failed(self, worker: Worker, failure: WorkerFailed) -> None:
        if isinstance(failure, NeedsTranslation):
            return
        self._failures += 1
        if isinstance(failure, Dropped) and self._failures == 1:
            # The same worker, with its cache, may have one more try on another connection.
            self._suspects.append((worker, failure))
            return
        if isinstance(failure, Erred) and failure.pulled and self._failures == 1:
            return  # vLLM fails a request whose transfer fails. It may well compute it alone.
        self._avoid = self._avoid.union(worker.targets)
        if isinstance(failure, Unfit):
            self._avoid |= failure.alike
            self._attempts += 1  # Finding that out costs no work.
        elif not isinstance(failure, Erred):
            self._fleet.report(worker, str(failure), isinstance(failure, Unreachable))
        elif failure.error.status in BUSY:
            worker.back_off(time.monotonic())
        else:
            self._suspects.append((worker, failure))
            # With several such workers, no request might get as far as a good one.
            if failure.error.status != 501 and worker.health.request_erred():
                worker.back_off(time.monotonic())

    def accepted(self, request: Request, worker: Worker) -> None:
        """Called at a worker's first output, which shows that the request itself is sound."""
        for suspect, failure in self._suspects:
            if failure.error.status == 501 and not request.codec.universal:
                suspect.lacks_route(request.path)
            elif suspect is not worker:
                self._fleet.report(suspect, str(failure))
        self._suspects.clear()
