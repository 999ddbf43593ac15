"""Routing policies, by the names that settings use."""

import functools
from difflib import get_close_matches
from importlib.metadata import entry_points

from router.policies.consistent_hash import ConsistentHash
from router.policies.dynamo import Dynamo, DynamoPull, DynamoQueue, DynamoTuned
from router.policies.least_load import LeastLoad
from router.policies.llm_d import LlmdScores, LlmdSticky
from router.policies.lmetric import LMetric
from router.policies.outside import guarded, load_class
from router.policies.parameters import split_spec, with_parameters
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


@functools.cache
def find_policy(spec: str) -> type[Policy]:
    """`NAME`, `module:Class` or `file.py:Class`, then any `:parameter=value,...`.

    Raises `ValueError`.
    """
    name, given = split_spec(spec)
    if name in POLICIES:
        return with_parameters(POLICIES[name], name, given) if given else POLICIES[name]
    installed = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}
    if name not in installed and ":" not in name:
        known = [*POLICIES, *installed]
        hint = "".join(f"; did you mean {near}?" for near in get_close_matches(name, known, n=1))
        raise ValueError(f"{name!r} is not file.py:Class or one of {', '.join(known)}{hint}")
    return guarded(with_parameters(load_class(installed.get(name, name)), name, given), name)
