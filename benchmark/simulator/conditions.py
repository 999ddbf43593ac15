"""The conditions of one simulated run."""

from dataclasses import dataclass, field

from benchmark.results import Slo
from router.scheduling.settings import QueueSettings
from worker.runners.emulated.timing import Profile


@dataclass(frozen=True)
class Setup:
    workers: int = 8
    profile: Profile = field(default_factory=Profile)
    speeds: tuple[float, ...] = (1.0,)
    """Dealt out to the workers in turn."""
    unbounded: bool = False
    """Caches so large that nothing is evicted."""
    exact_view: bool = False
    """The gateway follows cache events that come at once, and reads gauges every 50 ms."""
    gateways: int = 1
    lag: float = 0.05
    """How long a gateway's changes take to reach the others."""
    direct_share: float = 0.0
    """Of the sessions: those that go straight to some worker."""
    streamed: bool = True
    client_timeout: float | None = None
    """Clients give up on a first token after this long, and try again."""
    queue: QueueSettings = field(default_factory=QueueSettings)
    slo: Slo = field(default_factory=Slo)
    duration: float = 600.0
    warmup: float = 150.0
    """The start of the run, which is not judged."""
    requests: int | None = None
