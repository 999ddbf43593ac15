"""Which prefixes a leaving worker hands to the others, and which a new one is warmed with."""

from collections.abc import Sequence
from math import inf

from router.index.entries import Node
from router.scheduling import tuning
from router.scheduling.policy import Context
from router.scheduling.target import Target

MOST_SECONDS = 60.0
"""For a leaving worker's hand-over."""
WARMERS = 2
HOT_BRANCHES = 3
"""A prefix is hot if this many different prompts go on from it."""
WARM_SHARE = 0.25
"""Of a new worker's device cache."""


def heir(context: Context, leaver: Target, hashes: bytes) -> Target | None:
    """The worker to take a prefix, or None if it is held elsewhere or is colder than all there."""
    blocks = context.tree.match(hashes)
    if not (length := blocks.get(leaver.shelf, 0)):
        return None
    takers = [
        t
        for t in context.targets
        if leaver.serves_cache_to(t)
        and t.role == leaver.role
        and t.backoff_until <= context.clock()
    ]
    missing = {target: length - blocks.get(target.shelf, 0) for target in takers}
    if not takers or min(missing.values()) <= length // 16:
        return None
    entry = next(
        n.holders[leaver.shelf] for n in _lineage(context, hashes) if leaver.shelf in n.holders
    )

    def newest_victim(target: Target) -> tuple[float, int]:
        """When the last prefix that it would evict was used, and the room that it lacks."""
        shelf, used = target.shelf, -inf
        wanted = short = missing[target] - (shelf.capacity - shelf.size)
        for node in shelf.lru:
            if wanted <= 0:
                break
            used, wanted = node.holders[shelf].used, wanted - (node.end - node.start)
        return (used if wanted <= 0 else inf), short

    best = min(takers, key=newest_victim)
    return (
        best if newest_victim(best)[0] < (context.clock() if entry.locks else entry.used) else None
    )


def warmers(context: Context, newcomer: Target) -> list[Target]:
    """The peers to warm a new worker from: the busiest, as their prefixes need more holders."""
    if newcomer.shelf.size >= WARM_SHARE * newcomer.shelf.device:
        return []
    peers = [each for each in context.targets if each.serves_cache_to(newcomer) and each.shelf.size]
    return sorted(peers, key=lambda each: each.load.requests, reverse=True)[:WARMERS]


def hottest(context: Context, newcomer: Target, prefixes: Sequence[bytes]) -> list[tuple[int, int]]:
    """What to copy of a peer's `prefixes`, hottest first: each one's place, and its blocks."""
    hot: dict[Node, int] = {}
    for place, hashes in enumerate(prefixes):
        shared = (node for node in _lineage(context, hashes) if len(node.children) >= HOT_BRANCHES)
        if (node := next(shared, None)) and newcomer.shelf not in node.holders:
            hot.setdefault(node, place)
    room, chosen = WARM_SHARE * newcomer.shelf.device - newcomer.shelf.size, []
    for node in sorted(hot, key=lambda node: len(node.children), reverse=True):
        if node.end <= room:
            chosen.append((hot[node], node.end))
            room -= node.end
    return chosen


def arrived(
    context: Context, source: Target, target: Target, held: bytes, tokens: int, seconds: float
) -> None:
    """`target` now has the prefix `held`, of which `tokens` came from `source`."""
    if held:
        context.tree.confirm(target.shelf, held, context.clock())
    if tokens >= tuning.LEAST_PULL:
        context.learned.links.learn(source, target, seconds / tokens, context.clock())


def _lineage(context: Context, hashes: bytes) -> list[Node]:
    return list(context.tree.root.follow(hashes)[0].lineage())
