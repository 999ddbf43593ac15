"""Runs a batch's requests on the fleet, in the order that makes the most of its caches."""

import asyncio
from collections.abc import Iterable, Sequence
from pathlib import Path

from router.batch.dispatch import Dispatcher
from router.batch.lane import MOST_OPEN
from router.batch.lines import Line
from router.batch.plan import Item, plan
from router.batch.sender import OnResult, Sender, Totals
from router.gateway import Gateway
from router.scheduling.ledger import Target
from router.tenants.tenant import Tenant

__all__ = ["Totals", "run_batch"]

READERS = 8
"""Prompts that are tokenized at once. Long ones go to threads."""
USUAL_OUTPUT = 256
"""In tokens: the most room that is kept for an answer, as few run to their limit."""

Pooled = tuple[Sequence[Target], list[Item]]


async def run_batch(
    gateway: Gateway,
    path: Path | str,
    lines: Sequence[Line],
    tenant: Tenant,
    on_result: OnResult,
    sort: bool = True,
) -> Totals:
    """Give `on_result` one result for each of `lines`. Cancelling this cancels the requests."""
    with await asyncio.to_thread(Path(path).open, "rb") as file:
        sender = Sender(gateway.pipeline, file, tenant, on_result)
        pools, unsorted = await _read(sender, lines) if sort else ([], lines)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_in_order(gateway, sender, unsorted))
            for targets, items in pools:
                tasks.create_task(_by_prefix(gateway, sender, targets, items))
    return sender.totals


async def _read(sender: Sender, lines: Iterable[Line]) -> tuple[list[Pooled], list[Line]]:
    """The requests by the workers that can serve them, and those that cannot be sorted."""
    pools: dict[int, Pooled] = {}
    others: list[Line] = []
    unread = iter(lines)

    async def read() -> None:
        for line in unread:
            job = await sender.preview(line)
            if job and job.targets:
                item = Item(line, job.prompt, min(job.max_tokens or USUAL_OUTPUT, USUAL_OUTPUT))
                pools.setdefault(id(job.targets), (job.targets, []))[1].append(item)
            else:
                others.append(line)
            await asyncio.sleep(0)

    async with asyncio.TaskGroup() as tasks:
        for _ in range(READERS):
            tasks.create_task(read())
    # A request that is tied to a worker has a list of its own, and nothing to be sorted with.
    others += [items[0].line for _, items in pools.values() if len(items) == 1]
    return [pool for pool in pools.values() if len(pool[1]) > 1], others


async def _by_prefix(
    gateway: Gateway, sender: Sender, targets: Sequence[Target], items: list[Item]
) -> None:
    block_size = gateway.scheduler.block_size
    groups = await asyncio.to_thread(plan, items, len(targets) or 1, block_size)
    await Dispatcher(groups, targets, sender, block_size).run()


async def _in_order(gateway: Gateway, sender: Sender, lines: Iterable[Line]) -> None:
    places = asyncio.Semaphore(MOST_OPEN * (len(gateway.scheduler.ledger.targets) or 1))
    async with asyncio.TaskGroup() as tasks:
        for line in lines:
            await places.acquire()
            tasks.create_task(sender.send(line)).add_done_callback(lambda _: places.release())
            await asyncio.sleep(0)
