"""Passes one attempt's answer to the client."""

import asyncio

import aiohttp

from router.dispatch.attempt import Attempt
from router.dispatch.blame import Blame
from router.dispatch.client import Client, Reply
from router.dispatch.failures import WorkerFailed
from router.protocol.errors import ClientLeft


class Relay:
    """An attempt in flight. It keeps no time: the `Watchdog` looks at it now and then."""

    def __init__(self, attempt: Attempt, blame: Blame) -> None:
        self.attempt, self._blame = attempt, blame
        self.writing = False
        """Whether it waits for the client, and not for the worker."""
        self.quiet_since = attempt.reservation.started
        self._wrote, self._events = False, 0
        self._scope = asyncio.timeout(None)
        self._failure: WorkerFailed | None = None

    async def run(self, client: Client | None, session: aiohttp.ClientSession) -> None:
        """Without a `client`, the answer is dropped. Raises `WorkerFailed` or `ClientLeft`."""
        try:
            async with self._scope:
                await self._pass_on(client, session)
        except TimeoutError as error:
            if self.writing:
                raise ClientLeft from None  # It stopped reading: the worker is blameless.
            raise self._failure or WorkerFailed("it went silent", status=504) from error
        finally:
            self.attempt.close()

    def look(self, now: float) -> bool:
        """Bring `quiet_since` up to date. Has the engine sent anything since the last look?"""
        before, self._events = self._events, self.attempt.editor.events
        if self._wrote or self._events > before:
            self.quiet_since, self._wrote = now, False
        return self._events > before

    def could_move(self) -> bool:
        return not self.writing and self._blame.could_leave(
            self.attempt.request, self.attempt.worker
        )

    def stop(self, failure: WorkerFailed | None = None) -> None:
        """Make `run` raise `failure`, or else as for a timeout."""
        if not self._scope.expired():
            self._failure = failure
            self._scope.reschedule(0)

    async def _pass_on(self, client: Client | None, session: aiohttp.ClientSession) -> None:
        attempt, editor = self.attempt, self.attempt.editor
        events = await attempt.start(session)
        if attempt.status == 200:
            self._blame.accepted(attempt.request, attempt.worker)
        if client is None:
            return None
        if isinstance(events, Reply):
            self.writing = True
            return await client.reply(events)
        if write_chunk := await client.begin_stream():
            attempt.take_shortcut(write_chunk)
        while True:
            self.writing = self._wrote = True
            await client.write(events, editor.closed)
            self.writing = False
            if editor.closed:
                return None
            events = await attempt.read()
