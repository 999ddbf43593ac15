"""Keeps the settings' pinned prompts in every worker's cache, and in the tree."""

import asyncio
import logging
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from router.fleet.engines.base import Adapter, Link, Unwell
from router.fleet.engines.prefixgate import PrefixgateAdapter
from router.fleet.fleet import PROBE_ERRORS, Fleet
from router.fleet.warmup import CHAT
from router.index.tree import PrefixTree
from router.protocol.request import Fields
from router.scheduling.target import Target
from router.settings.gateway import PinSettings, Settings
from router.tenants.isolation import tenant_salt
from router.tokenizer.blocks import HASH_BYTES, count_blocks

log = logging.getLogger(__name__)

RETRY_SECONDS = 10.0
QUESTION = {"role": "user", "content": "."}
"""Many templates refuse a chat in which no user speaks."""


class _Pin(NamedTuple):
    model: str
    salt: str
    chat: bytes
    """Its messages and tools as JSON, which can be a key."""


class _Placed(NamedTuple):
    id: str | None
    """None where the engine has no pins, and was only warmed."""
    generation: str
    hashes: bytes


class Pinner:
    """Pins each prompt on our own workers, and warms other engines with it."""

    def __init__(self, settings: Settings, fleet: Fleet, tree: PrefixTree) -> None:
        self._settings, self._fleet, self._tree = settings, fleet, tree
        self._placed: dict[Target, dict[_Pin, _Placed]] = {}
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self._wanted = [
            (pin.model, salt, msgspec.json.encode(pin.chat))
            for pin in settings.pins
            for salt in self._salts(pin, settings)
        ]
        self._retry_at: dict[tuple[Target, _Pin], float] = {}

    async def run(self) -> None:
        """Each cache has a task of its own, so a slow worker holds up no other."""
        async with asyncio.TaskGroup() as group:
            while True:
                for target in self._fleet.scheduler.targets.values() - self._placed.keys():
                    self._placed[target] = {}
                    group.create_task(self._keep(target))
                await asyncio.sleep(self._settings.health.interval)

    def _salts(self, pin: PinSettings, settings: Settings) -> set[str]:
        tenants = [t for t in settings.all_tenants if not pin.tenants or t.name in pin.tenants]
        secret = self._settings.secret_bytes
        return {tenant_salt(secret, t.cache_group or t.name, "") for t in tenants} or {""}

    def _pins_for(self, engine: Adapter) -> Iterator[_Pin]:
        for name, salt, chat in self._wanted:
            models = engine.capabilities.models
            served = [m for m in models if (m.name == name if name else not m.card.get("parent"))]
            if served:
                yield _Pin(served[0].name, salt, chat)

    async def _keep(self, target: Target) -> None:
        placed = self._placed[target]
        while self._is_present(target):
            worker = self._fleet.workers[target.worker]
            if worker.engine and not worker.problem:
                link = self._fleet.link(worker, target)
                await self._reconcile(target, worker.engine, link)
            else:  # It may come back with an empty cache, and not say so.
                for pin in [pin for pin, place in placed.items() if place.id is None]:
                    del placed[pin]
            await asyncio.sleep(self._settings.health.interval)
        del self._placed[target]
        self._retry_at = {key: at for key, at in self._retry_at.items() if key[0] is not target}

    async def _reconcile(self, target: Target, engine: Adapter, link: Link) -> None:
        placed, wanted = self._placed[target], list(self._pins_for(engine))
        # Dropped ones go first, to make room under the worker's quota.
        for pin in [*(placed.keys() - wanted), *wanted]:
            if time.monotonic() < self._retry_at.get((target, pin), 0):
                continue
            try:
                async with asyncio.timeout(self._settings.timeouts.first_byte):
                    if pin not in wanted:
                        await _unpin(pin, placed, link)
                    elif (
                        pin not in placed
                        or placed[pin].generation != engine.capabilities.generation
                    ):
                        placed[pin] = await self._place(pin, engine, link)
                        self._record(target, placed[pin].hashes)
                    elif placed[pin].id:  # The tree evicts and expires what the worker will not.
                        self._record(target, placed[pin].hashes)
            except PROBE_ERRORS as error:
                if (target, pin) not in self._retry_at:
                    cause = str(error) or "it did not answer in time"
                    log.warning("Worker %s: a pin is not as configured: %s", target.name, cause)
                self._retry_at[target, pin] = time.monotonic() + RETRY_SECONDS

    async def _place(self, pin: _Pin, engine: Adapter, link: Link) -> _Placed:
        generation = engine.capabilities.generation
        model = next(model for model in engine.capabilities.models if model.name == pin.model)
        chat: Fields = msgspec.json.decode(pin.chat) | {"model": pin.model}
        if pin.salt and engine.salts:
            chat["cache_salt"] = pin.salt
        asked = chat | {"messages": [*chat["messages"], QUESTION], "max_tokens": 1}
        reader = self._fleet.readers.get(model)
        prompt = await reader.read(asked, True, (model.cache_name, pin.salt))
        if not isinstance(engine, PrefixgateAdapter):
            await _post(link, CHAT, asked)
            return _Placed(None, generation, prompt.hashes)
        pinned = await _post(link, "/pins", chat)
        blocks = pinned["tokens"] // self._settings.tree.block_size
        return _Placed(pinned["id"], generation, prompt.hashes[: blocks * HASH_BYTES])

    def _is_present(self, target: Target) -> bool:
        return self._fleet.scheduler.targets.get(target.name) is target

    def _record(self, target: Target, hashes: bytes) -> None:
        known = self._tree.match(hashes).get(target.shelf, 0)
        if self._is_present(target) and known < count_blocks(hashes):
            self._tree.confirm(target.shelf, hashes, time.monotonic())


async def _post(link: Link, path: str, body: Fields) -> Fields:
    status, answer = await link.call(path, body)
    if status == 200:
        return msgspec.json.decode(answer, type=Fields)
    # Only the code: an engine's message may quote the prompt.
    code = re.search(rb'"code":\s*"(\w+)"', answer)
    raise Unwell(f"{path} answered {status} {code[1].decode() if code else ''}".strip())


async def _unpin(pin: _Pin, placed: dict[_Pin, _Placed], link: Link) -> None:
    name = placed[pin].id
    # Two chats that come to the same pages are one pin to the worker.
    if name and [place.id for place in placed.values()].count(name) == 1:
        await link.call(f"/pins/{name}", method="DELETE")
    del placed[pin]
