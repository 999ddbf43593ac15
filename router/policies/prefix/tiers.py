"""Which part of a hit lies below a worker's device, in host memory or on disk."""

from router.index.holdings import Shelf

LOAD_SHARE = 0.2
"""Bringing a token back costs about this share of computing one that has no context."""
REFRESH = 1.0


class Tiers:
    """The device holds what was used last. So what was used before some moment is below it."""

    def __init__(self) -> None:
        self._boundary = self._refreshed = float("-inf")

    def below(self, shelf: Shelf, idle: list[tuple[int, int, float]], now: float) -> int:
        """How many of these blocks, as (start, end, last use), would have to be brought back."""
        if now - self._refreshed > REFRESH:
            self._boundary, self._refreshed = _boundary(shelf), now
        return sum(end - start for start, end, used in idle if used <= self._boundary)


def _boundary(shelf: Shelf) -> float:
    room, seen = shelf.device - shelf.claimed, set()
    for leaf in reversed(shelf.released):
        for node in leaf.lineage():
            if node in seen or node.holders[shelf].claims:
                break
            seen.add(node)
            room -= node.end - node.start
        if room < 0:
            return leaf.holders[shelf].used
    return float("-inf")
