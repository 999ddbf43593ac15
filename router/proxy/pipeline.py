"""The one path that every request takes: authenticate, tokenize, schedule, relay, account."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from starlette.types import Receive, Scope, Send

from router.accounting.accounts import Accounts
from router.fleet.fleet import Fleet
from router.fleet.worker import Route, Worker
from router.protocol.asgi import ClientLeft, read_body, respond_error, while_connected
from router.protocol.errors import ApiError
from router.protocol.keys import presented_key
from router.proxy.exchange import BUSY, Exchange
from router.proxy.intake import Intake
from router.proxy.relay import (
    Dropped,
    LacksApi,
    Relay,
    Unreachable,
    WorkerFailed,
    end_in_error,
    send_reply,
)
from router.scheduling.job import BACKGROUND, Job
from router.scheduling.scheduler import Scheduler
from router.settings import Settings

Suspects = list[tuple[Worker, str]]
HANG_UP = (b"connection", b"close")


class Pipeline:
    def __init__(
        self,
        intake: Intake,
        fleet: Fleet,
        scheduler: Scheduler,
        relay: Relay,
        accounts: Accounts,
        settings: Settings,
    ) -> None:
        self._intake = intake
        self._fleet = fleet
        self._scheduler = scheduler
        self._relay = relay
        self._accounts = accounts
        self._limits = settings.limits
        self._body_timeout = settings.timeouts.body
        self.open: dict[Job, Exchange] = {}
        """The requests that are held or running."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = self._intake.open(scope, send)
        try:
            await self._account_for(exchange, scope, receive)
        except ApiError as error:
            # The tenant's slot is free by now, however slowly the client reads this.
            if exchange.responding:
                await end_in_error(exchange, error)
            else:
                closing = [HANG_UP] if error.status == 408 else []
                await respond_error(
                    send, error, exchange.headers() + closing, exchange.api.error_body
                )

    async def preview(self, exchange: Exchange) -> Job:
        """The job that a request would become. Nothing is sent or charged."""
        return await self._intake.read(exchange)

    async def serve_admitted(self, exchange: Exchange) -> None:
        """For a request from within the gateway, which has its body and its tenant's leave."""
        try:
            with self._accounting(exchange):
                await self._serve(exchange)
        except ApiError as error:
            await respond_error(exchange.send, error)

    async def _account_for(self, exchange: Exchange, scope: Scope, receive: Receive) -> None:
        with self._accounting(exchange):
            self._intake.admit(exchange, presented_key(scope))
            exchange.body = await self._receive(scope, receive)
            await while_connected(receive, self._serve(exchange))

    @contextmanager
    def _accounting(self, exchange: Exchange) -> Iterator[None]:
        self._accounts.open(exchange)
        try:
            yield
        except asyncio.CancelledError:
            if exchange.offline:
                exchange.outcome = "cancelled"
            else:
                exchange.fail(500, "shutdown")
            raise
        except ClientLeft:
            exchange.outcome = "cancelled"
        except ApiError as error:
            exchange.fail(error.status, error.code)
            raise
        except Exception:
            exchange.fail(500)
            raise
        finally:
            if exchange.job:
                del self.open[exchange.job]
            exchange.release()
            self._accounts.record(exchange)

    async def _receive(self, scope: Scope, receive: Receive) -> bytes:
        try:
            async with asyncio.timeout(self._body_timeout):
                return await read_body(scope, receive, self._limits.body_bytes)
        except TimeoutError:
            message = f"The request body did not arrive within {self._body_timeout:g} s."
            raise ApiError(408, message, code="request_timeout") from None

    async def _serve(self, exchange: Exchange) -> None:
        job = exchange.job = await self._intake.read(exchange)
        self.open[job] = exchange
        if exchange.offline:
            job.priority, job.home = BACKGROUND, exchange.offline.home
        suspects: Suspects = []
        attempts = self._limits.attempts
        for attempt in count(1):
            try:
                route = await self._place(exchange, job)
                await self._relay.attempt(exchange, route)
            except WorkerFailed as failure:
                self._blame(job, route.worker, failure, attempt, suspects)
                attempts += isinstance(failure, LacksApi)  # Finding that out costs no work.
                untried = any(target not in job.tried for target in job.targets)
                if exchange.responding or attempt == attempts or not untried:
                    await _give_up(exchange, failure)
                    return
            else:
                # Only now is it clear that the request itself was not at fault.
                for worker, cause in suspects if exchange.outcome == "ok" else ():
                    self._fleet.report(worker, cause)
                route.worker.health.request_passed()
                return
            finally:
                self._scheduler.finish(job, exchange.counts)

    async def _place(self, exchange: Exchange, job: Job) -> Route:
        self._scheduler.submit(job)
        if job.held:
            exchange.decided = asyncio.Event()
            began = time.monotonic()
            try:
                await exchange.decided.wait()
            finally:
                exchange.held += time.monotonic() - began
        if job.refusal:
            raise job.refusal
        assert job.placement is not None
        route = self._fleet.routes[job.placement.target]
        exchange.begin(job, job.placement, route)
        return route

    def _blame(
        self, job: Job, worker: Worker, failure: WorkerFailed, attempt: int, suspects: Suspects
    ) -> None:
        if isinstance(failure, Dropped) and attempt == 1:
            # The same worker, with its cache, may have one more try on another connection.
            suspects.append((worker, str(failure)))
            return
        job.tried += worker.targets
        if isinstance(failure, LacksApi):
            return
        if failure.reply is None:
            self._fleet.report(worker, str(failure), isinstance(failure, Unreachable))
        elif failure.status not in BUSY:
            suspects.append((worker, str(failure)))


async def _give_up(exchange: Exchange, failure: WorkerFailed) -> None:
    if failure.reply is None:
        raise failure.as_error()
    exchange.fail(failure.status)
    exchange.outcome = "error"  # Even with a 429, as it is no fault of the client's.
    await send_reply(exchange, failure.reply)
