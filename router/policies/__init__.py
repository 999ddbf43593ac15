"""Routing policies, by the names that settings use."""

from router.policies.base import Policy
from router.policies.least_load import LeastLoad
from router.policies.prefix import MostPrefix
from router.policies.round_robin import RoundRobin

POLICIES: dict[str, type[Policy]] = {
    "prefix": MostPrefix,
    "least-load": LeastLoad,
    "round-robin": RoundRobin,
}
