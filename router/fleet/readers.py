"""Finds each model's tokenizer, once, and falls back to hashing text where there is none."""

import asyncio
import logging

from router.fleet.engines.base import Model
from router.settings.gateway import Settings
from router.tokenizer.blocks import BlockHasher
from router.tokenizer.dialect import SGLANG, VLLM, Dialect
from router.tokenizer.model import ModelTokenizer
from router.tokenizer.reader import PromptReader

log = logging.getLogger(__name__)

LOAD_TIMEOUT = 30.0
"""How long a download may keep a worker out of service. Text hashes cover the rest of it."""


class Readers:
    """The prompt reader for each model."""

    def __init__(self, settings: Settings) -> None:
        self.hasher = BlockHasher(settings.tree.block_size, settings.secret_bytes)
        self._override = settings.tokenizer
        self._cache_bytes = settings.limits.tokenizer_cache_bytes
        self._text = PromptReader(None, self.hasher, self._cache_bytes)
        self._loaded: dict[tuple[str | None, Dialect], PromptReader] = {}
        self._warned = False
        self._loading: dict[str, asyncio.Task[None]] = {}

    def get(self, model: Model | None) -> PromptReader:
        return self._loaded.get((self._source(model), model.dialect if model else VLLM), self._text)

    async def prepare(self, models: list[Model]) -> None:
        sources = {source for model in (None, *models) if (source := self._source(model))}
        if not sources and not self._warned:
            self._warned = True
            log.warning("A worker names no model, so routing hashes text: set --tokenizer")
        for source in sources - self._loading.keys():
            self._loading[source] = asyncio.create_task(self._load(source))
        if loading := [self._loading[source] for source in sources]:
            await asyncio.wait(loading, timeout=LOAD_TIMEOUT)

    def _source(self, model: Model | None) -> str | None:
        return self._override or (model.tokenizer if model else None)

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
            for dialect in (VLLM, SGLANG):
                reader = PromptReader(tokenizer, self.hasher, self._cache_bytes, dialect)
                self._loaded[source, dialect] = reader
