"""Loads each model's tokenizer, and falls back to hashing text while there is none."""

import asyncio
import logging
import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from router.fleet.engines.base import Model
from router.settings.gateway import Settings
from router.tokenizer.blocks import BlockHasher
from router.tokenizer.dialect import DIALECTS, GENERIC, Dialect
from router.tokenizer.model import ModelTokenizer
from router.tokenizer.reader import PromptReader

log = logging.getLogger(__name__)

LOAD_TIMEOUT = 30.0
"""How long a download may keep a worker out of service. Text hashes cover the rest of it."""
FIRST_RETRY = 10.0
LONGEST_RETRY = 600.0


class _TokenizerSource(NamedTuple):
    name: str | None
    chat_template: str | None = None


@dataclass
class _Loading:
    """One tokenizer, from the first try until it has loaded."""

    readers: dict[Dialect, PromptReader] = field(default_factory=dict)
    task: asyncio.Task[None] | None = None
    failures: int = 0
    retry_at: float = 0.0
    problem: str = "it is still loading"


class Readers:
    """The prompt reader for each model."""

    def __init__(self, settings: Settings) -> None:
        self.hasher = BlockHasher(settings.tree.block_size, settings.secret_bytes)
        self._default = settings.tokenizer
        self._configured = {model.name: model for model in settings.models}
        self._cache_bytes = settings.limits.tokenizer_cache_bytes
        self.text = PromptReader(None, self.hasher, self._cache_bytes)
        self._tokenizers: dict[_TokenizerSource, _Loading] = {}
        self._warned = False
        self._one_at_a_time = asyncio.Lock()  # transformers' lazy imports are not thread-safe.

    def get(self, model: Model | None) -> PromptReader:
        loading = self._tokenizers.get(self._source(model))
        dialect = model.dialect if model else GENERIC
        return loading.readers.get(dialect, self.text) if loading else self.text

    def problem(self, model: Model | None) -> str | None:
        """Why some of a model's prompts can only be matched as text, and what to set."""
        source, tokenizer = self._source(model), self.get(model).tokenizer
        if tokenizer and not tokenizer.templates:
            return "its tokenizer has no chat template: set `chat_template` in `models`"
        if not tokenizer and (loading := self._tokenizers.get(source)):
            return f"no tokenizer for {source.name} ({loading.problem}): set one in `models`"
        return None

    async def prepare(self, models: list[Model]) -> None:
        """Called whenever a worker's models are listed. It waits only for a first try."""
        sources = {
            each for each in [*map(self._source, models)] or [self._source(None)] if each.name
        }
        if not sources and not self._warned:
            self._warned = True
            log.warning("A worker names no model, so routing hashes text: set --tokenizer")
        first_tries = []
        for source in sources:
            loading = self._tokenizers.setdefault(source, _Loading())
            if loading.retry_at <= time.monotonic():
                loading.retry_at = math.inf
                loading.task = asyncio.create_task(self._load(source, loading))
            if loading.task and not loading.failures:
                first_tries.append(loading.task)
        if first_tries:
            await asyncio.wait(first_tries, timeout=LOAD_TIMEOUT)

    def _source(self, model: Model | None) -> _TokenizerSource:
        if model is None:
            return _TokenizerSource(self._default)
        named = self._default or model.tokenizer
        # An adapter, or another name for the same weights, goes by its base model's entry.
        for name in (model.name, str(model.card.get("parent")), model.base):
            if entry := self._configured.get(name):
                return _TokenizerSource(entry.tokenizer or named, entry.chat_template)
        return _TokenizerSource(named)

    async def _load(self, source: _TokenizerSource, loading: _Loading) -> None:
        try:
            async with self._one_at_a_time:
                loading.readers = await asyncio.to_thread(self._readers, source)
        except Exception as error:  # transformers raises many kinds, and any means the same.
            loading.problem = str(error).partition("\n")[0][:300]
            loading.retry_at = time.monotonic() + min(
                FIRST_RETRY * 2 ** min(loading.failures, 10), LONGEST_RETRY
            )
            loading.failures += 1
            if loading.failures == 1:
                message = "No tokenizer for %s, so routing hashes text; `models` names another (%s)"
                log.warning(message, source.name, loading.problem)
        else:
            if loading.failures:
                log.info("The tokenizer for %s has now loaded", source.name)

    def _readers(self, source: _TokenizerSource) -> dict[Dialect, PromptReader]:
        tokenizer = ModelTokenizer.load(str(source.name), source.chat_template)
        return {
            dialect: PromptReader(tokenizer, self.hasher, self._cache_bytes, dialect)
            for dialect in DIALECTS
        }
