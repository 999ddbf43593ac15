"""Hashes a batch's prompts, and notices whether they share anything worth sorting by."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from random import Random

from router.frontends.batch.lines import Line
from router.frontends.batch.plan import WORTH_SHARING, Item
from router.frontends.batch.sender import Sender
from router.tokenizer.blocks import hash_at

READERS = 8
"""Prompts that are tokenized at once. Long ones go to threads."""
USUAL_OUTPUT = 256
"""In tokens: the most room that is kept for an answer, as few run to their limit."""
SAMPLE = 96
"""If this many prompts drawn by lot share nothing, work begins before the rest are hashed."""


class Survey:
    """The first pass over a batch, which may let work begin before it ends."""

    def __init__(self, sender: Sender, block_size: int) -> None:
        self._sender = sender
        self._depth = max(WORTH_SHARING // block_size, 1)
        self._hashed: deque[tuple[str, Item]] = deque()
        self._openings: set[bytes] = set()
        self._shared = self._done = False
        self._news = asyncio.Event()
        self.unsortable: list[Line] = []

    async def read(self, lines: Sequence[Line]) -> None:
        # By lot, since a file that asks each question of every document shows no repeat for long.
        unread = iter(Random(0).sample(lines, len(lines)))
        async with asyncio.TaskGroup() as tasks:
            for _ in range(READERS):
                tasks.create_task(self._read(unread))
        self._done = True
        self._news.set()

    async def loners(self) -> AsyncIterator[Item]:
        """Requests to send as they are, for as long as no two have been seen to share."""
        while not self._shared and (self._hashed or not self._done):
            if self._hashed and (self._done or len(self._openings) >= SAMPLE):
                yield self._hashed.popleft()[1]
            else:
                self._news.clear()
                await self._news.wait()

    def by_model(self) -> dict[str, list[Item]]:
        """Once all are read, takes those that share."""
        items: dict[str, list[Item]] = {}
        while self._shared and self._hashed:
            model, item = self._hashed.popleft()
            items.setdefault(model, []).append(item)
        return items

    async def _read(self, lines: Iterator[Line]) -> None:
        for line in lines:
            job = await self._sender.preview(line)
            if job and not job.pinned:
                output = min(job.max_tokens or USUAL_OUTPUT, USUAL_OUTPUT)
                self._hashed.append((job.model, Item(line, job.prompt, output)))
                opening = hash_at(job.prompt.hashes, self._depth - 1) or b"line %d" % line.number
                self._shared |= opening in self._openings
                self._openings.add(opening)
                self._news.set()
            else:
                self.unsortable.append(line)
            await asyncio.sleep(0)
