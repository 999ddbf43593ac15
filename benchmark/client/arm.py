"""One arm of an experiment: a workload, sent to one endpoint on the real clock."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from tqdm import tqdm

from benchmark.client.answer import Failure
from benchmark.client.endpoint import BenchError, ClientOptions, Endpoint
from benchmark.client.prompts import PromptWriter
from benchmark.client.saturation import ClientSaturation
from benchmark.client.tally import CountTokens, Tally
from benchmark.driver import Conversation, Driver
from benchmark.results import Run, Slo, Summary, summarize
from benchmark.workloads.model import Load, Traced, Workload

log = logging.getLogger(__name__)

TIMER_RESOLUTION = 0.001
PROGRESS_INTERVAL = 0.05


@dataclass(frozen=True)
class Plan:
    """What every arm of an experiment has in common."""

    workload: Workload
    load: Load
    seed: int = 0
    duration: float = math.inf
    requests: float = math.inf
    warmup: float = 0.0
    """The first seconds of the run, which the summary leaves out."""
    slo: Slo = field(default_factory=Slo)
    count_tokens: CountTokens | None = None


async def run_arms(
    urls: Mapping[str, str], options: ClientOptions, plans: Sequence[Plan]
) -> tuple[list[Run], list[str]]:
    """Each plan on each named URL, one at a time. Returns the results, and warnings."""
    runs, notes = [], []
    async with AsyncExitStack() as stack:
        endpoints = {name: Endpoint(url, options) for name, url in urls.items()}
        for endpoint in endpoints.values():  # All first, so that a mistyped URL costs no run.
            await stack.enter_async_context(endpoint)
            await endpoint.find_model()
        for plan in plans:
            for name, endpoint in endpoints.items():
                run, warnings = await Arm(name, endpoint, plan).run()
                runs.append(run)
                notes += [f"{name} at {plan.load}: {warning}" for warning in warnings]
    return runs, notes


class Arm:
    """The driver's sender and its timeline. Both start tasks, so that no error is lost."""

    def __init__(self, name: str, endpoint: Endpoint, plan: Plan) -> None:
        self._name, self._endpoint, self._plan = name, endpoint, plan
        self._writer = PromptWriter(plan.workload.block_size)
        self._tally = Tally(plan.count_tokens)
        self._saturation = ClientSaturation()
        self._group = asyncio.TaskGroup()
        self._tasks: set[asyncio.Task[None]] = set()
        self._most_in_flight = 0
        self._driver = Driver(
            plan.workload, plan.load, plan.seed, self, self._send, plan.duration, plan.requests
        )

    async def run(self) -> tuple[Run, list[str]]:
        """The result, and warnings about it."""
        try:
            async with self._group:
                self._spawn(self._saturation.watch())
                self._driver.start()
                await self._show_progress()
                for task in self._tasks:
                    task.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        log.info("The client held up to %d requests, %s", self._most_in_flight, self._saturation)
        notes = self._tally.close() + self._saturation.notes()
        return self._result(), notes

    def time(self) -> float:
        return time.monotonic()  # uvloop's own clock counts whole milliseconds.

    def call_at(self, when: float, callback: Callable[..., object], /, *args: Any) -> None:
        async def wait_and_call() -> None:
            while (left := when - self.time()) > 0:
                await asyncio.sleep(max(left, TIMER_RESOLUTION))
            callback(*args)

        self._spawn(wait_and_call())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._group.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _send(self, conversation: Conversation) -> None:
        self._most_in_flight = max(self._most_in_flight, self._driver.in_flight)
        self._spawn(self._take_turn(conversation))

    async def _take_turn(self, conversation: Conversation) -> None:
        turn, record, text = conversation.turn, conversation.record, ""
        messages = self._writer.messages(turn, conversation.history or ())
        try:
            answer = await self._endpoint.complete(messages, turn.output_tokens)
        except Failure as failure:
            self._tally.fail(record, failure, self._driver.now())
        else:
            origin = self.time() - self._driver.now()
            self._tally.succeed(record, answer, turn.output_tokens, origin)
            text = "".join(answer.content)
        if not isinstance(turn.prompt, Traced):
            conversation.history = [*messages, self._writer.answer(turn, text)]
        self._driver.answered(conversation)

    async def _show_progress(self) -> None:
        """Until the run is over. Users who are still thinking by then are not waited for."""
        driver, most = self._driver, self._plan.requests
        total = None if math.isinf(most) else most
        with tqdm(desc=self._name, total=total, unit=" requests", disable=None) as bar:
            while not driver.done and (driver.in_flight or len(driver.records) < most):
                await asyncio.sleep(PROGRESS_INTERVAL)
                failed = self._tally.failures.total()
                bar.set_postfix(open=driver.in_flight, failed=failed, refresh=False)
                bar.update(self._tally.ended - bar.n)

    def _result(self) -> Run:
        plan = self._plan
        setup: dict[str, int | float | str] = {"model": self._endpoint.model}
        unit = "requests/s" if plan.load.rate else "users"
        summary = self._summary()
        return Run(plan.workload.name, self._name, plan.load.level, unit, plan.seed, summary, setup)

    def _summary(self) -> Summary:
        plan, records = self._plan, self._driver.records
        last_due = max((record.due for record in records), default=-math.inf)
        if last_due < plan.warmup:
            raise BenchError("no request was due after the warm-up: run longer, or raise the load")
        end = min(max(record.ended or 0 for record in records), plan.duration)
        summary = summarize(records, plan.slo, plan.warmup, end)
        if plan.load.rate and end < plan.duration and last_due > plan.warmup:
            # Requests ran out. The time spent on the backlog must not lower the rate offered.
            summary = replace(summary, offered_rate=summary.requests / (last_due - plan.warmup))
        return summary if self._endpoint.options.stream else replace(summary, tpot=None)
