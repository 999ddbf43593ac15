"""Routing policies, by the names that settings use."""

from difflib import get_close_matches
from importlib.metadata import entry_points
from pkgutil import resolve_name

from router.policies.consistent_hash import ConsistentHash
from router.policies.dynamo import Dynamo, DynamoPull, DynamoQueue, DynamoTuned
from router.policies.least_load import LeastLoad
from router.policies.llm_d import LlmdScores, LlmdSticky
from router.policies.lmetric import LMetric
from router.policies.power_of_two import PowerOfTwo
from router.policies.prefix import PrefixPolicy
from router.policies.round_robin import RoundRobin
from router.policies.sglang import Sglang, SglangAsShipped
from router.policies.shared_cache import SharedCache
from router.scheduling.policy import Hits, Policy

__all__ = ["BASELINES", "POLICIES", "PULLING_BASELINES", "Hits", "Policy", "find_policy"]

ENTRY_POINT_GROUP = "prefixgate.policies"

BASELINES: dict[str, type[Policy]] = {
    "round-robin": RoundRobin,
    "least-load": LeastLoad,
    "power-of-two": PowerOfTwo,
    "consistent-hash": ConsistentHash,
    "sglang": Sglang,
    "sglang-shipped": SglangAsShipped,
    "llm-d-a": LlmdScores,
    "llm-d-b": LlmdSticky,
    "dynamo": Dynamo,
    "dynamo-tuned": DynamoTuned,
    "dynamo-queue": DynamoQueue,
    "lmetric": LMetric,
}
PULLING_BASELINES: dict[str, type[Policy]] = {
    "shared-cache": SharedCache,
    "dynamo-pull": DynamoPull,
}
"""They differ from others only where workers have links."""
POLICIES: dict[str, type[Policy]] = {"prefix": PrefixPolicy, **BASELINES, **PULLING_BASELINES}


def find_policy(name: str) -> type[Policy]:
    """A policy by its name, an entry point's name, or `module:Class`. Raises `ValueError`."""
    if name in POLICIES:
        return POLICIES[name]
    installed = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}
    if name not in installed and ":" not in name:
        known = [*POLICIES, *installed]
        hint = "".join(f"; did you mean {near}?" for near in get_close_matches(name, known, n=1))
        raise ValueError(f"{name!r} is not module:Class or one of {', '.join(known)}{hint}")
    try:
        policy = resolve_name(installed.get(name, name))
    except (ImportError, AttributeError, SyntaxError) as error:
        raise ValueError(f"cannot load {name}: {error}. Is it on PYTHONPATH?") from error
    if not (isinstance(policy, type) and issubclass(policy, Policy)):
        raise ValueError(f"{name} is not a subclass of router.policies.Policy")
    return policy
