"""Hands groups to workers as they have room, and starts each request once its prefix is there."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

from router.dispatch.request import BatchHints
from router.frontends.batch.assignment import Assignment
from router.frontends.batch.plan import Group, Item, leaders, work_of
from router.frontends.batch.sender import Sender
from router.scheduling.target import Target
from router.waiting import wait_at_most

RECHECK = 0.5
"""Seconds. Workers come and go, and other traffic ends, without a word to the batch."""


class Feeder:
    """Runs one model's groups on whichever workers serve that model at the time."""

    def __init__(
        self,
        groups: list[Group],
        targets: Callable[[], Sequence[Target]],
        sender: Sender,
        block_size: int,
    ) -> None:
        self._groups = deque(groups)
        self._targets, self._sender, self._block_size = targets, sender, block_size
        self._assignments: dict[Target, Assignment] = {}
        self._leaders: dict[Item, Item] = {}
        self._computed: dict[Item, asyncio.Event] = {}
        self._changed = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while self._groups or any(own.queue for own in self._assignments.values()):
                self._follow_fleet()
                if own := self._next_with_room():
                    tasks.create_task(self._send(own, self._take(own)))
                    await asyncio.sleep(0)  # So that it is counted before the next is chosen.
                else:
                    self._changed.clear()
                    await wait_at_most(RECHECK, self._changed)

    def _follow_fleet(self) -> None:
        targets = self._targets()
        for target in self._assignments.keys() - targets:
            if left := self._assignments.pop(target).queue:
                left[0].shared = 0
                self._groups.appendleft(list(left))
        for target in targets:
            if target not in self._assignments:
                self._assignments[target] = Assignment(target, self._block_size)

    def _next_with_room(self) -> Assignment | None:
        unassigned = self._groups[0] if self._groups else ()
        for own in sorted(self._assignments.values(), key=lambda own: own.work):
            if (upcoming := own.queue or unassigned) and own.has_room(upcoming[0]):
                return own
        return None

    def _take(self, own: Assignment) -> Item:
        if not own.queue:
            own.queue += (group := self._groups.popleft())
            own.work += work_of(group)
            self._leaders |= (found := leaders(group))
            self._computed |= {leader: asyncio.Event() for leader in found.values()}
        own.open(item := own.queue.popleft())
        return item

    async def _send(self, own: Assignment, item: Item) -> None:
        if leader := self._leaders.pop(item, None):
            await self._computed[leader].wait()
        own.sent += 1
        computed = self._computed.get(item)
        # Those who share its prompt then need not wait for a whole answer.
        on_prefilled = computed.set if computed and item.output > 1 else None
        await self._sender.send(item.line, BatchHints(item.prompt, own.target, on_prefilled))
        if computed:
            computed.set()
        own.sent -= 1
        own.close(item)
        self._changed.set()
