"""The one record that each request leaves. It holds no text of a prompt or an answer."""

from datetime import datetime
from typing import Annotated

import msgspec

FORMAT = 1

Tokens = Annotated[int, msgspec.Meta(ge=0)]
Amount = Annotated[float, msgspec.Meta(ge=0)]


class Record(msgspec.Struct, kw_only=True, gc=False):
    """One request's usage record. docs/usage.md describes each field. Times are in seconds."""

    format: int
    time: Annotated[datetime, msgspec.Meta(tz=True)]
    id: str
    path: str
    tenant: str
    model: str
    outcome: str
    error: str | None = None
    streamed: bool = False
    batch: bool = False
    attempts: int = 0

    worker: str | None = None
    rank: int | None = None
    labels: dict[str, str] = {}
    hourly_cost: Amount | None = None
    reason: str | None = None

    prompt_tokens: Tokens = 0
    output_tokens: Tokens = 0
    cached_tokens: Tokens | None = None
    predicted_tokens: Tokens = 0
    best_tokens: Tokens = 0
    pulled_tokens: Tokens = 0
    pulled_from: str | None = None
    miss: str | None = None
    diverged_at: Tokens | None = None

    held: Amount = 0.0
    sent: Amount | None = None
    pull_time: Amount | None = None
    queue_time: Amount | None = None
    prefill_time: Amount | None = None
    ttft: Amount | None = None
    duration: Amount = 0.0
    prefill_saved: Amount = 0.0

    @property
    def ended(self) -> float:
        """In Unix time."""
        return self.time.timestamp() + self.duration

    @property
    def failed(self) -> bool:
        return self.outcome in ("error", "rejected")

    @property
    def ran(self) -> bool:
        """Whether a worker spent anything on it."""
        return self.worker is not None and (self.ttft is not None or not self.failed)


class TracedRecord(Record, kw_only=True, gc=False):
    """A record with its prompt's block hashes, which is all that the simulator needs of one."""

    block_size: Annotated[int, msgspec.Meta(ge=1)] | None = None
    blocks: bytes = b""
