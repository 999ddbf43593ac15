"""Finds each model's tokenizer, once, and falls back to hashing text where there is none."""

import asyncio
import logging

from router.fleet.engines import Model
from router.settings import Settings
from router.tokenizer.blocks import BlockHasher
from router.tokenizer.model import ModelTokenizer
from router.tokenizer.reader import PromptReader

log = logging.getLogger(__name__)

LOAD_PATIENCE = 30.0
"""How long a download may keep a worker out of service. Text hashes cover the rest of it."""


class Readers:
    def __init__(self, settings: Settings) -> None:
        secret = settings.secret.get_secret_value() if settings.secret else ""
        self._hasher = BlockHasher(settings.tree.block_size, secret.encode())
        self._override = settings.tokenizer
        self._cache_bytes = settings.limits.tokenizer_cache_bytes
        self._text = PromptReader(None, self._hasher, self._cache_bytes)
        self._loaded: dict[str | None, PromptReader] = {}
        self._loading: dict[str, asyncio.Task[None]] = {}

    def get(self, model: Model | None) -> PromptReader:
        return self._loaded.get(self._source(model), self._text)

    async def prepare(self, models: list[Model]) -> None:
        sources = {source for model in (None, *models) if (source := self._source(model))}
        if not sources:
            log.warning("A worker names no model, so routing hashes text: set --tokenizer")
            return
        for source in sources - self._loading.keys():
            self._loading[source] = asyncio.create_task(self._load(source))
        await asyncio.wait([self._loading[source] for source in sources], timeout=LOAD_PATIENCE)

    def _source(self, model: Model | None) -> str | None:
        return self._override or (model.tokenizer or model.name if model else None)

    async def _load(self, source: str) -> None:
        try:
            tokenizer = await asyncio.to_thread(ModelTokenizer.load, source)
        except Exception as error:  # transformers raises many kinds, and any means the same.
            log.warning(
                "No tokenizer for %s, so routing hashes text; --tokenizer names another (%s)",
                source,
                str(error).partition("\n")[0],
            )
        else:
            self._loaded[source] = PromptReader(tokenizer, self._hasher, self._cache_bytes)
