"""How long, and how many, requests may wait in the gateway."""

from pydantic import Field

from router.sections import Section


class QueueSettings(Section):
    """The `queue` section of the settings. Each pool has these bounds to itself."""

    max_wait: float = Field(default=50.0, ge=0)
    ttft: float = Field(default=2.0, gt=0)
    tpot: float = Field(default=0.1, gt=0)
    timeout: float = Field(default=120.0, gt=0)
    max_requests: int = Field(default=10_000, ge=0)
    max_bytes: int = Field(default=512 * 2**20, ge=0)
