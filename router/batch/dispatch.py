"""Hands groups to workers as they have room, and holds each request until its prefix is there."""

import asyncio
from collections import deque
from collections.abc import Sequence

from router.batch.lane import Lane
from router.batch.plan import Group, Item, leaders, work_of
from router.batch.sender import Sender
from router.scheduling.ledger import Target
from router.waiting import wait_at_most

RECHECK = 0.5
"""Seconds. Workers come and go, and other traffic ends, without a word to the batch."""


class Dispatcher:
    def __init__(
        self, groups: list[Group], targets: Sequence[Target], sender: Sender, block_size: int
    ) -> None:
        """`targets` is the pool's own list, which follows the fleet."""
        self._groups = deque(groups)
        self._targets, self._sender, self._block_size = targets, sender, block_size
        self._lanes: dict[Target, Lane] = {}
        self._leaders: dict[Item, Item] = {}
        self._computed: dict[Item, asyncio.Event] = {}
        self._changed = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while self._groups or any(lane.queue for lane in self._lanes.values()):
                self._follow_fleet()
                if lane := self._next_lane():
                    tasks.create_task(self._send(lane, self._take(lane)))
                    await asyncio.sleep(0)  # So that it is on the lane's books.
                else:
                    self._changed.clear()
                    await wait_at_most(RECHECK, self._changed)

    def _follow_fleet(self) -> None:
        for target in self._lanes.keys() - self._targets:
            if left := self._lanes.pop(target).queue:
                left[0].shared = 0
                self._groups.appendleft(list(left))
        for target in self._targets:
            if target not in self._lanes:
                self._lanes[target] = Lane(target, self._block_size)

    def _next_lane(self) -> Lane | None:
        unclaimed = self._groups[0] if self._groups else ()
        for lane in sorted(self._lanes.values(), key=lambda lane: lane.work):
            if (upcoming := lane.queue or unclaimed) and lane.has_room(upcoming[0]):
                return lane
        return None

    def _take(self, lane: Lane) -> Item:
        if not lane.queue:
            lane.queue += (group := self._groups.popleft())
            lane.work += work_of(group)
            self._leaders |= (found := leaders(group))
            self._computed |= {leader: asyncio.Event() for leader in found.values()}
        lane.open(item := lane.queue.popleft())
        return item

    async def _send(self, lane: Lane, item: Item) -> None:
        if leader := self._leaders.pop(item, None):
            await self._computed[leader].wait()
        lane.sent += 1
        computed = self._computed.get(item)
        if computed and await self._sender.prefill(item, lane.target):
            computed.set()
        await self._sender.send(item.line, item.prompt, lane.target)
        if computed:
            computed.set()
        lane.sent -= 1
        lane.close(item)
        self._changed.set()
