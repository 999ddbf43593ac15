"""Files and batches, as clients see them and as they are stored."""

import secrets
import time
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

DAY = 86_400
LONGEST_LIFE = 30 * DAY
UNFINISHED = ("validating", "in_progress", "finalizing", "cancelling")

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]


def now() -> int:
    return int(time.time())


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Expiry(Struct):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, Meta(ge=3600, le=LONGEST_LIFE)] = LONGEST_LIFE


class File(Struct, tag_field="object", tag="file"):
    id: str
    filename: str
    purpose: str
    bytes: int
    expires_at: int
    created_at: int = field(default_factory=now)
    status: str = "processed"


class RequestCounts(Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0


class BatchRequest(Struct, kw_only=True):
    """What a client sends to create a batch."""

    input_file_id: str
    endpoint: Annotated[str, Meta(pattern=r"^/v1/[a-z/]{1,40}$")]
    completion_window: Literal["24h"]
    metadata: Metadata | None = None
    output_expires_after: Expiry | None = None


class Batch(BatchRequest, kw_only=True, tag_field="object", tag="batch"):
    id: str = field(default_factory=lambda: new_id("batch_"))
    status: str = "validating"
    request_counts: RequestCounts = field(default_factory=RequestCounts)
    errors: dict[str, Any] | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    created_at: int = field(default_factory=now)
    expires_at: int = field(default_factory=lambda: now() + DAY)
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None

    def enter(self, status: str, at: int) -> None:
        self.status = status
        setattr(self, f"{status}_at", at)

    def result_file_id(self, kind: str) -> str:
        """Known from the start, so that a restart finds the results so far."""
        return f"file-{self.id.removeprefix('batch_')}-{kind}"
