"""The part of a long prompt that is hashed after its request has left."""

import asyncio
from collections.abc import Awaitable, Callable

from router.tokenizer.prompt import Prompt
from router.waiting import wait_at_most

HEAD_START = 0.01
"""Seconds in which the request is written to its worker. Hashing would hold that up."""


class Remainder:
    """Finishes reading a prompt of which only the `opening` was needed to route it."""

    def __init__(self, opening: Prompt, finish: Callable[[], Awaitable[Prompt]]) -> None:
        self.opening = opening
        self.on_read: Callable[[Prompt], None] | None = None
        """Called with the whole prompt, before anyone who waits for it goes on."""
        self._wanted = asyncio.Event()
        self.task = asyncio.create_task(self._read(finish))

    async def whole(self) -> Prompt:
        self._wanted.set()
        return await asyncio.shield(self.task)

    async def _read(self, finish: Callable[[], Awaitable[Prompt]]) -> Prompt:
        await wait_at_most(HEAD_START, self._wanted)
        prompt = await finish()
        if self.on_read:
            self.on_read(prompt)
        return prompt
