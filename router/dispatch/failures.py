"""The ways in which an attempt fails."""

import msgspec

from router.apis.codec import Codec
from router.dispatch.client import Reply
from router.fleet.worker import Worker
from router.protocol.asgi import error_headers
from router.protocol.errors import ApiError, workers_error
from router.scheduling.target import Target

BUSY = (429, 503)
LONGEST_MESSAGE = 2000


class WorkersError(ApiError):
    """A worker's own error, which the client gets as it is unless its stream has begun."""

    def __init__(self, reply: Reply) -> None:
        try:
            payload = msgspec.json.decode(reply.body)
        except ValueError, RecursionError:
            payload = reply.body[:LONGEST_MESSAGE].decode(errors="replace")
        told = workers_error(payload, reply.status)
        super().__init__(reply.status, told.message, code=told.code)
        self.reply = reply


def error_reply(error: ApiError, codec: Codec) -> Reply:
    """What a client gets for an error, if its answer has not begun."""
    if isinstance(error, WorkersError):
        return error.reply
    return Reply(error.status, codec.error_body(error), error_headers(error))


class WorkerFailed(Exception):
    """An attempt failed at the worker. `error` is for the client, if no other worker serves it."""

    def __init__(self, cause: str, error: ApiError | None = None, status: int = 502) -> None:
        super().__init__(cause)
        self.error = error or ApiError(status, f"The worker failed: {cause}.", code="worker_failed")
        self.worker: Worker | None = None
        """Set once it has ended an attempt, since a plan can have two workers."""
        self.pulled = False
        """Whether that attempt was to take KV cache from another worker."""


class Unreachable(WorkerFailed):
    """No connection could be opened."""


class Dropped(WorkerFailed):
    """The connection closed before any answer: perhaps it was just idle for too long."""


class Erred(WorkerFailed):
    """The worker told of an error. That may be its own fault, or the request's."""


class Unfit(WorkerFailed):
    """The worker is well, but cannot take this request. Nor can those that are `alike`."""

    def __init__(self, error: ApiError, alike: frozenset[Target] = frozenset()) -> None:
        super().__init__(error.message, error)
        self.alike = alike


class NeedsTranslation(Unfit):
    """The worker lacks the request's API, but can take it as a chat."""
