"""The conditions of one simulated run."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace

from benchmark.results import Slo
from router.scheduling.settings import QueueSettings
from router.scheduling.target import Role
from worker.runners.emulated.timing import Profile

INCIDENTS = ("join", "leave", "slow", "recover", "fail", "replace")
SLOWDOWN = 3.0
UNBOUNDED = 64
"""An unbounded cache, in multiples of the real one."""


class Incident(NamedTuple):
    """A change to the fleet in mid-run.

    A new worker may `join`. The last in service may `leave`, which drains it, or `fail`, which
    breaks its connections. The first may `slow` down by `SLOWDOWN`, and `recover`. To
    `replace` the oldest, a new one joins and then that one leaves.
    """

    kind: str
    time: float


@dataclass(frozen=True)
class Setup:
    """The fleet, the gateways and the clients of one run."""

    workers: int = 8
    profile: Profile = field(default_factory=Profile)
    other_profiles: tuple[Profile, ...] = ()
    speeds: tuple[float, ...] = (1.0,)
    """The profiles are dealt out to the workers in turn, and so are these."""
    step_noise: float = 0.0
    """The standard deviation of the logarithm of a step's time."""
    order: Literal["arrival", "prefix"] = "arrival"
    """In which a worker starts its waiting requests."""
    link_bandwidth: float = 0.0
    """In GB/s, into and out of each worker. With 0, the profiles' own links count."""
    prefill_workers: int = 0
    """The first this many have the prefill role, and then the others have the decode role."""
    incidents: tuple[Incident, ...] = ()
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

    def profile_of(self, number: int) -> Profile:
        profiles = self.profile, *self.other_profiles
        profile = profiles[number % len(profiles)].faster(self.speeds[number % len(self.speeds)])
        times = UNBOUNDED if self.unbounded else 1
        profile = profile.with_link(self.link_bandwidth) if self.link_bandwidth else profile
        return replace(profile, cache_tokens=profile.cache_tokens * times)

    def role_of(self, number: int) -> Role:
        if not self.prefill_workers:
            return "both"
        return "prefill" if number < self.prefill_workers else "decode"
