"""One worker's part of a batch: what it has still to start, and whether that fits its cache."""

from bisect import bisect_left, insort
from collections import deque

from router.frontends.batch.plan import Item
from router.scheduling.target import Target
from router.tokenizer.blocks import common_blocks

MOST_OPEN = 128
"""Requests for each worker: enough to fill an engine's batch."""
ALONE = 0.9
BESIDE_OTHERS = 0.25
"""The shares of a worker's cache that a batch's open requests may lock."""


class Assignment:
    """The requests of a batch that one worker has been given."""

    def __init__(self, target: Target, block_size: int) -> None:
        self.target = target
        self.queue: deque[Item] = deque()
        self.work = 0
        """Of the requests that are queued or open."""
        self.sent = 0
        """The open requests that are not waiting for a prefix."""
        self._block_size = block_size
        self._open: list[bytes] = []
        self._tokens = 0

    def has_room(self, item: Item) -> bool:
        if not self._open:
            return True
        share = BESIDE_OTHERS if self.target.load.requests > self.sent else ALONE
        room = share * self.target.shelf.device * self._block_size
        # Those that wait for a prefix take no place in the engine's batch.
        places = self.sent < MOST_OPEN and len(self._open) < 2 * MOST_OPEN
        return places and self._tokens + self._own_tokens(item) <= room

    def open(self, item: Item) -> None:
        self._tokens += self._own_tokens(item)
        insort(self._open, item.prompt.hashes)

    def close(self, item: Item) -> None:
        del self._open[bisect_left(self._open, item.prompt.hashes)]
        self._tokens -= self._own_tokens(item)
        self.work -= item.work

    def _own_tokens(self, item: Item) -> int:
        """What it needs that no other open request does. Its neighbours share the most with it."""
        hashes = item.prompt.hashes
        at = bisect_left(self._open, hashes)
        neighbours = self._open[max(at - 1, 0) : at + 1]
        blocks = max((common_blocks(hashes, other) for other in neighbours), default=0)
        return item.prompt.tokens - blocks * self._block_size + item.output
