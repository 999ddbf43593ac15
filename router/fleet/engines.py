"""Asking a worker what it is and whether it is well."""

from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from router.protocol.info import WorkerInfo
from router.scheduling.ledger import Gauges


class Unwell(Exception):
    """A worker answered, but not in a way that lets it serve."""


@dataclass(slots=True)
class Model:
    name: str
    tokenizer: str | None = None
    context_tokens: int | None = None
    card: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Facts:
    """What a worker tells of itself. It may tell nothing."""

    engine: str = "openai"
    models: list[Model] = field(default_factory=list)
    block_size: int | None = None
    cache_tokens: int | None = None
    generation: str = ""
    gauges: Gauges = field(default_factory=Gauges)


class Prober:
    def __init__(self, session: aiohttp.ClientSession, url: str, headers: dict[str, str]) -> None:
        self._session, self._url, self._headers = session, url, headers

    async def get(self, path: str) -> bytes | None:
        """A route's body, or None if the worker has no such route."""
        url = self._url + path
        async with self._session.get(url, headers=self._headers, allow_redirects=False) as reply:
            body = await reply.read()
        if reply.status in (401, 403):
            raise Unwell(f"{path} answered {reply.status}: set this worker's api_key")
        if reply.status >= 500:
            raise Unwell(f"{path} answered {reply.status}")
        return body if reply.status == 200 else None

    async def describe(self) -> Facts:
        listing = await self.get("/v1/models")
        cards = msgspec.json.decode(listing, type=_Listing).data if listing else []
        models = [Model(c["id"], c.get("root"), c.get("max_model_len"), c) for c in cards]
        owners = {card.get("owned_by") for card in cards}
        return Facts("prefixgate" if "prefixgate" in owners else "openai", models)

    async def check(self, facts: Facts) -> None:
        """Raise unless the worker is well, and bring `facts` up to date."""
        if facts.engine != "prefixgate":
            await self.get("/health")
            return
        info = msgspec.json.decode(await self.get("/info") or b"", type=WorkerInfo)
        facts.block_size, facts.cache_tokens = info.block_size, info.cache_tokens
        facts.generation = info.generation
        use = info.used_tokens / info.cache_tokens
        facts.gauges = Gauges(info.running, info.waiting, use, info.waiting_tokens)
        facts.models[0].tokenizer = info.tokenizer


class _Listing(msgspec.Struct):
    data: list[dict[str, Any]] = []
