"""How a request ended: all that accounting is told of it."""

import msgspec

from router.dispatch.request import Call
from router.scheduling.job import Counts, Job
from router.scheduling.plan import CacheMiss
from router.settings.workers import WorkerSettings


class AttemptResult(msgspec.Struct, frozen=True):
    """What became of one attempt. Times are on the monotonic clock."""

    worker: WorkerSettings
    target: str
    rank: int | None
    reason: str
    miss: CacheMiss
    predicted: int
    best: int
    started: float
    """When the pool granted it."""
    sent: float
    first_token: float | None
    """Known for a stream, and where the worker's own times tell."""
    counts: Counts | None
    """None unless it ran to its end."""
    cached: int
    """The `prefix_cached_tokens` that the client was given."""
    events: int
    """Of streamed output."""
    prefill_saved: float
    prefill_time: float | None
    """The worker's own figure, or else an estimate where its speed is known."""
    pulled: int = 0
    pulled_from: str | None = None


class Outcome(msgspec.Struct, frozen=True):
    """A finished request, whether it was served, refused, failed or left."""

    call: Call
    tenant: str | None
    """None if it bore no valid key."""
    model: str
    """The served model's name: never a client's own text."""
    job: Job | None
    """None if it was refused before its prompt had been read."""
    result: str
    """`ok`, `cancelled`, `rejected` or `error`."""
    status: int
    error: str | None
    attempts: int
    last: AttemptResult | None
    queued: float
    """Seconds in the queue, over all attempts."""
    ended: float
