"""Runs a batch's requests on the fleet, in the order that makes the most of its caches."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from router.dispatch.request import BatchHints
from router.frontends.batch.assignment import MOST_OPEN
from router.frontends.batch.feeder import Feeder
from router.frontends.batch.lines import Line, open_lines
from router.frontends.batch.plan import Item, plan
from router.frontends.batch.sender import OnResult, Sender, Totals
from router.frontends.batch.survey import Survey
from router.gateway import Gateway
from router.tenants.tenant import Tenant
from router.tokenizer.prompt import Prompt


async def run_batch(
    gateway: Gateway,
    path: Path | str,
    lines: Sequence[Line],
    tenant: Tenant,
    on_result: OnResult,
    sort: bool = True,
    model: str | None = None,
) -> Totals:
    """Give `on_result` one result for each of `lines`. Cancelling this cancels the requests.

    It stops with an `ApiError`, in a group, if the file changes or the tenant is removed.
    """
    with ExitStack() as stack:
        file = await asyncio.to_thread(stack.enter_context, open_lines(path))
        sender = Sender(gateway, file, tenant, on_result, model)
        async with asyncio.TaskGroup() as tasks:
            unsorted = _Unsorted(gateway, sender, tasks)
            if sort:
                survey = Survey(sender, gateway.scheduler.block_size)
                tasks.create_task(unsorted.send_loners(survey))
                await survey.read(lines)
                for name, items in survey.by_model().items():
                    tasks.create_task(_by_prefix(gateway, sender, name, items))
                lines = survey.unsortable
            for line in lines:
                await unsorted.send(line)
    return sender.totals


async def _by_prefix(gateway: Gateway, sender: Sender, model: str, items: list[Item]) -> None:
    block_size, targets = (
        gateway.scheduler.block_size,
        partial(gateway.fleet.catalog.targets, model),
    )
    groups = await asyncio.to_thread(plan, items, len(targets()) or 1, block_size)
    await Feeder(groups, targets, sender, block_size).run()


class _Unsorted:
    """Sends requests wherever the policy likes, as fast as the fleet has places for them."""

    def __init__(self, gateway: Gateway, sender: Sender, tasks: asyncio.TaskGroup) -> None:
        self._sender, self._tasks = sender, tasks
        self._places = asyncio.Semaphore(MOST_OPEN * (len(gateway.scheduler.targets) or 1))

    async def send(self, line: Line, prompt: Prompt | None = None) -> None:
        await self._places.acquire()
        sending = self._tasks.create_task(self._sender.send(line, BatchHints(prompt)))
        sending.add_done_callback(lambda _: self._places.release())
        await asyncio.sleep(0)

    async def send_loners(self, survey: Survey) -> None:
        async for item in survey.loners():
            await self.send(item.line, item.prompt)
