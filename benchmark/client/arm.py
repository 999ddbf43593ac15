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
from benchmark.client.endpoint import ClientOptions, Endpoint
from benchmark.client.prompts import PromptWriter
from benchmark.client.saturation import ClientSaturation
from benchmark.client.tally import CountTokens, Tally
from benchmark.driver import Conversation, Driver
from benchmark.report.model import Report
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
    urls: Mapping[str, str], options: ClientOptions, plans: Sequence[Plan], report: Report
) -> None:
    """Each plan on each named URL, one at a time. Each result goes into `report` as it comes."""
    async with AsyncExitStack() as stack:
        endpoints = {name: Endpoint(url, options) for name, url in urls.items()}
        for endpoint in endpoints.values():  # All first, so that a mistyped URL costs no run.
            await stack.enter_async_context(endpoint)
            await endpoint.find_model()
        for plan in plans:
            for name, endpoint in endpoints.items():
                run, warnings = await Arm(name, endpoint, plan).run()
                report.runs.append(run)
                report.notes.extend(f"{name} at {plan.load}: {warning}" for warning in warnings)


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
        notes = self._tally.close(self._plan.warmup) + self._saturation.notes()
        result = self._result()
        if not result.summary.requests:
            notes.append("no request was due after the warm-up: run longer, or raise the load")
        return result, notes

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
        plan, load = self._plan, self._plan.load
        setup = {"model": self._endpoint.model, **load.conditions}
        summary = self._summary()
        return Run(plan.workload.name, self._name, load.level, load.unit, plan.seed, summary, setup)

    def _summary(self) -> Summary:
        plan, records = self._plan, self._driver.records
        last_due = max((record.due for record in records), default=0)
        ran_out = plan.workload.count is not None or len(records) >= plan.requests
        end = max((record.ended or 0 for record in records), default=0)
        end = min(end, plan.duration) if ran_out else plan.duration
        sent_until = last_due if plan.load.rate and ran_out else None
        summary = summarize(records, plan.slo, plan.warmup, end, sent_until)
        return summary if self._endpoint.options.stream else replace(summary, tpot=None)
