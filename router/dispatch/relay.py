"""Passes one attempt's answer to the client."""

import asyncio
from typing import Protocol

from router.dispatch.attempt import Attempt
from router.dispatch.blame import Blame
from router.dispatch.carrier import Carrier
from router.dispatch.client import Client, Reply
from router.dispatch.failures import WorkerFailed
from router.protocol.errors import ClientLeft


class Watcher(Protocol):
    def watch(self, relay: Relay) -> None: ...

    def forget(self, relay: Relay) -> None: ...


class Relay:
    """An attempt in flight. It keeps no time: the `Watchdog` looks at it now and then."""

    def __init__(self, attempt: Attempt, blame: Blame, watcher: Watcher, carrier: Carrier) -> None:
        self.attempt, self._blame, self._watcher, self._carrier = attempt, blame, watcher, carrier
        self.writing = False
        """Whether it waits for the client, and not for the worker."""
        self.quiet_since = attempt.reservation.started
        self._wrote, self._events = False, 0
        self._scope = asyncio.timeout(None)
        self._failure: WorkerFailed | None = None

    async def run(self, client: Client | None, beside: Relay | None = None) -> None:
        """Without a `client`, the answer is dropped. Raises `WorkerFailed` or `ClientLeft`.

        `beside` is a prefill step that must run at the same time. Its failure ends this one.
        """
        attempt = self.attempt
        prefill = asyncio.create_task(self._run_beside(beside)) if beside else None
        self._watcher.watch(self)
        try:
            async with self._scope:
                await self._pass_on(client)
        except TimeoutError as error:
            if self.writing:
                raise ClientLeft from None  # It stopped reading: the worker is blameless.
            raise self._named(
                self._failure or WorkerFailed("it went silent", status=504)
            ) from error
        except WorkerFailed as failure:
            self._named(failure)
            raise
        finally:
            attempt.close()
            self._watcher.forget(self)
            if prefill:
                prefill.cancel()
            if not attempt.reservation.job.answers:
                attempt.request.pool.release(attempt.reservation, attempt.counts)

    async def _run_beside(self, prefill: Relay) -> None:
        try:
            await prefill.run(None)
        except WorkerFailed as failure:
            if not (self.writing or self.attempt.streaming):
                self.stop(failure)

    def _named(self, failure: WorkerFailed) -> WorkerFailed:
        if not failure.worker:
            failure.worker, failure.pulled = self.attempt.worker, self.attempt.pull is not None
        return failure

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

    async def _pass_on(self, client: Client | None) -> None:
        attempt, editor = self.attempt, self.attempt.editor
        events = await attempt.start(self._carrier)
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
