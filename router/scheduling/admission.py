"""Whether a worker has room to start a request now."""

from typing import NamedTuple

from router.scheduling.settings import QueueSettings
from router.scheduling.target import Target


class Gate(NamedTuple):
    """How loaded a worker may be and still take a request. Times are in TTFT targets."""

    backlog: float
    """Prefill in hand."""
    stall: float
    """Time that its streams need to make up for past prefill."""
    step: float
    """Its step time, as a share of the pace that streams are held to."""
    cache: float
    """The share of its KV cache that running requests lock, this one included."""

    def admits(self, target: Target, blocks: int, settings: QueueSettings, now: float) -> bool:
        """`blocks` is what the request would add to the cache in use. An idle worker takes any."""
        return not target.load.requests or (
            target.stalled_until - now < self.stall * settings.ttft
            and target.free_blocks - blocks >= (1 - self.cache) * target.shelf.device
            and target.backlog.seconds(now) < self.backlog * settings.ttft
            and target.cost.step_time(target.context) < self.step * target.step_goal(settings.tpot)
        )
