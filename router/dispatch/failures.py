"""The ways in which an attempt fails, and which worker is to blame."""

from router.apis.codec import Codec
from router.dispatch.client import Reply
from router.fleet.fleet import Fleet
from router.fleet.worker import Worker
from router.protocol.asgi import error_headers
from router.protocol.errors import ApiError
from router.scheduling.target import Target

BUSY = (429, 503)


class WorkersError(ApiError):
    """The last worker's own error, which the client gets as it is."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply.status, f"The worker answered {reply.status}.")
        self.reply = reply


def error_reply(error: ApiError, codec: Codec) -> Reply:
    """What a client gets for an error, if its answer has not begun."""
    if isinstance(error, WorkersError):
        return error.reply
    return Reply(error.status, codec.error_body(error), error_headers(error))


class WorkerFailed(Exception):
    """An attempt failed at the worker. `reply` is the worker's own error, if it gave one."""

    def __init__(self, cause: str, status: int = 502, reply: Reply | None = None) -> None:
        super().__init__(cause)
        self.status = status
        self.reply = reply

    def as_error(self) -> ApiError:
        if self.reply:
            return WorkersError(self.reply)
        return ApiError(self.status, f"The worker failed: {self}.", code="worker_failed")


class Unreachable(WorkerFailed):
    """No connection could be opened."""


class Dropped(WorkerFailed):
    """The connection closed before any answer: perhaps it was just idle for too long."""


class LacksApi(WorkerFailed):
    """The worker is well, but does not serve the request's path."""

    def as_error(self) -> ApiError:
        message = f"The workers of this model do not serve {self}."
        return ApiError(404, message, code="api_not_supported")


class Blame:
    """One request's failed attempts: what they show of their workers, and whether to try again.

    A worker's own error counts against it only once another has served the same request. Otherwise
    one bad request could take the whole fleet out of service.
    """

    def __init__(self, fleet: Fleet, attempts: int, avoid: frozenset[Target]) -> None:
        self._fleet, self._attempts = fleet, attempts
        self._failures = 0
        self._suspects: list[tuple[Worker, str]] = []
        self.avoid = avoid

    @property
    def may_retry(self) -> bool:
        return self._failures < self._attempts

    def failed(self, worker: Worker, failure: WorkerFailed) -> None:
        self._failures += 1
        if isinstance(failure, Dropped) and self._failures == 1:
            # The same worker, with its cache, may have one more try on another connection.
            self._suspects.append((worker, str(failure)))
            return
        self.avoid |= frozenset(worker.targets)
        if isinstance(failure, LacksApi):
            self._attempts += 1  # Finding that out costs no work.
        elif failure.reply is None:
            self._fleet.report(worker, str(failure), isinstance(failure, Unreachable))
        elif failure.status not in BUSY:
            self._suspects.append((worker, str(failure)))

    def answered(self, worker: Worker, served: bool) -> None:
        """A worker has answered: with a refusal or an error event, unless it `served`."""
        for suspect, cause in self._suspects if served else ():
            self._fleet.report(suspect, cause)
        worker.health.request_passed()
