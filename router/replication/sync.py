"""Keeps this gateway's tree and load in step with the others', through Redis.

Everything here runs in the background. If Redis is slow or away, routing goes on from the
local copy.
"""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Awaitable
from itertools import islice

from router.replication import snapshot
from router.replication.replica import Replica
from router.replication.store import REDIS_ERRORS, News, RedisStore
from router.settings.gateway import RedisSettings
from router.waiting import is_cancelled

log = logging.getLogger(__name__)

LONE_INTERVAL = 0.25
SAVE_INTERVAL = 1.0
SAVES_OF_FEED_KEPT = 5
NODES_AT_ONCE = 500


class Sync:
    """The loop of exchanges with Redis. The leader among the gateways also saves the tree."""

    def __init__(self, settings: RedisSettings, replica: Replica) -> None:
        self._settings = settings
        self._replica, self._tree = replica, replica.tree
        self.store = RedisStore(settings)
        self.connected: bool | None = None
        self.is_leader = True
        """Only Redis's answers change it, so some gateway follows events while Redis is away."""
        self._name = secrets.token_hex(6)
        self._has_company = False
        self._epoch: bytes | None = None
        self._cursor = 0
        self._must_load = True
        self._save_due = 0.0
        self._saved_positions = deque([0], maxlen=SAVES_OF_FEED_KEPT)

    async def run(self) -> None:
        while not is_cancelled():
            await asyncio.sleep(self._pause())
            await self.step()

    def _pause(self) -> float:
        """With nobody to tell, there is no hurry."""
        interval = self._settings.sync_interval
        if self.connected and self._has_company:
            return interval
        return max(interval, min(LONE_INTERVAL, self._settings.lease / 4))

    async def step(self) -> None:
        try:
            if loading := self._must_load:
                await self._load()
            news = await self._exchange()
            if loading:  # A gap even now is one that no saved tree can fill.
                self._must_load = False
            self.is_leader = bool(news.is_leader)
            await self._save()
        except REDIS_ERRORS as error:
            self._lose(error)
        else:
            if not self.connected:
                log.info("Redis is connected: sharing the tree and the load")
            self.connected = True

    async def close(self) -> None:
        if self.connected:
            self._save_due = 0.0
            await self.step()
        await self.store.close()

    async def _in_time[T](self, call: Awaitable[T]) -> T:
        async with asyncio.timeout(self._settings.timeout):
            return await call

    async def _load(self) -> None:
        epoch, position = await self._in_time(self.store.position())
        cursor, fields = await self._in_time(self.store.scan(0))
        while cursor:
            cursor, more = await self._in_time(self.store.scan(cursor))
            fields |= more
        for done, _ in enumerate(snapshot.restore(self._tree, fields, _clock_offset())):
            if done % NODES_AT_ONCE == 0:
                await asyncio.sleep(0)
        self._epoch, self._cursor, self._must_load = epoch, position, False

    async def _exchange(self) -> News:
        changes, report = self._replica.outgoing()
        news = await self._in_time(self.store.exchange(self._name, changes, report, self._cursor))
        if news.epoch != self._epoch or news.first <= self._cursor:
            # Redis lost its data or went back in time. The copies remain, and the leader's
            # will be saved in full.
            self._epoch, self._cursor, self._tree.changed = news.epoch, news.first - 1, None
            self._saved_positions = deque([0], maxlen=SAVES_OF_FEED_KEPT)
            self._replica.unlock_all_but(set())
        elif news.first > self._cursor + 1:
            self._must_load = True
            self._replica.unlock_all_but(set())
        self._cursor = news.first - 1 + news.entries
        self._replica.incoming(
            [(gateway.decode(), batch) for gateway, batch in news.changes],
            {gateway.decode(): report for gateway, report in news.reports},
        )
        self._has_company = bool(news.reports)
        return news

    async def _save(self) -> None:
        """As the leader, save what changed. A new leader's copy replaces the saved one."""
        tree = self._tree
        if not self.is_leader or self._must_load:
            tree.changed = None
            return
        afresh = tree.changed is None
        if tree.changed is None:
            tree.changed = {node.name: node for node in snapshot.all_nodes(tree)}
        elif time.monotonic() < self._save_due:
            return
        fields, offset = {snapshot.WORKERS: snapshot.save_workers(tree)}, _clock_offset()
        for name in list(islice(tree.changed, NODES_AT_ONCE)):
            node = tree.changed.pop(name)
            fields[name] = snapshot.save_node(node, offset) if node else b""
        if not tree.changed:
            self._saved_positions.append(self._cursor)
            self._save_due = time.monotonic() + SAVE_INTERVAL
        oldest, newest = self._saved_positions[0], self._saved_positions[-1]
        await self._in_time(self.store.save(self._name, fields, newest, oldest, afresh))

    def _lose(self, error: Exception) -> None:
        if self.connected is not False:
            cause = str(error) or "it did not answer in time"
            log.warning("Redis is unavailable, so routing uses the local tree alone: %s", cause)
        self.connected = False
        # Changes were lost, unlocks among them. Under a new name, the old name's locks lapse.
        self._name = secrets.token_hex(6)
        self._tree.post_confirmed()
        self._tree.outbox.clear()
        self._tree.changed = None
        self._replica.lose_contact()


def _clock_offset() -> float:
    return time.time() - time.monotonic()
