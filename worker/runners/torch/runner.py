"""Runs the engine's steps in torch."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from worker.engine.runner import CopyFailed, ModelSpec
from worker.engine.sampling import Draw
from worker.engine.step import Sample, Step
from worker.kv.copies import Copy
from worker.runners.torch.cpu.floors import floors_by_ranking
from worker.runners.torch.cpu.memory import keep_freed_memory
from worker.runners.torch.gpu.stores import GpuStores
from worker.runners.torch.host_memory import host_tier_bytes
from worker.runners.torch.loading import longest_context, model_window
from worker.runners.torch.model import PagedModel
from worker.runners.torch.penalties import Penalties
from worker.runners.torch.sampler import Drawn, Sampler
from worker.runners.torch.stores import Stores, as_pages
from worker.settings import WorkerOptions

logger = logging.getLogger(__name__)


class TorchRunner:
    """Computes steps with a Hugging Face model, over KV pages in torch tensors.

    Whatever takes time runs on a thread, so that the server answers meanwhile. A CUDA graph is
    only queued, and the event loop does that itself: a thread would wait for the GIL at each call.
    """

    def __init__(self, options: WorkerOptions, end_token: int | None, module: Any = None) -> None:
        """`end_token` is the tokenizer's. The model may name more. Checks bring a `module`."""
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="model")
        # Each thread that calls torch gets OpenMP threads of its own. With more of those than
        # cores they sleep between operations, which halves the speed of decoding.
        self.model = self._thread.submit(_load, options, module).result()
        self._copier = ThreadPoolExecutor(1, thread_name_prefix="copies")
        self._copying: asyncio.Future[None] | None = None
        self._logits: torch.Tensor | None = None
        self._drawn: Drawn | None = None
        self._sampler = _sampler(self.model, options)
        steps = self.model.kernel_steps
        self._only_queues = bool(steps and steps.graphs)
        self.spec = _spec(self.model, options, end_token, overlaps=self._only_queues)
        self.stores = _stores(self.model, self.spec.host_tokens, options)
        logger.info(
            "Loaded %s on %s in %s: a context of %d tokens, a cache of %d, and %d in host memory",
            options.model,
            self.model.device,
            self.model.store.dtype,
            self.spec.context_tokens,
            self.spec.cache_tokens,
            self.spec.host_tokens,
        )

    async def start(self, step: Step) -> None:
        await self._copied(self._copying)
        self.stores.begin_step(bool(copies := step.shape.copies))
        self._copying = self._begin_copies(copies) if copies else None
        self._logits = None
        if step.batch:
            await self._call(self._forward, step)

    async def sample(self, draws: list[Draw]) -> None:
        self._drawn, self._sampled_copying = None, self._copying
        if self._logits is not None:
            await self._call(self._sample, draws)

    async def tokens(self) -> list[list[Sample]]:
        await self._copied(self._sampled_copying)
        if not self._drawn:
            return [[]]
        if arrival := self._drawn.arrival:
            await self._on_thread(arrival.synchronize)
        return [self._drawn.read()]

    def interrupt(self, received_at: float) -> None:
        """No step is repeated here."""

    def close(self) -> None:
        self._thread.shutdown()
        self._copier.shutdown()
        self.stores.close()

    def _begin_copies(self, copies: list[Copy]) -> asyncio.Future[None] | None:
        if not self.stores.only_queues(copies):
            return asyncio.wrap_future(self._copier.submit(self.stores.copy, copies))
        self.stores.copy(copies)
        return None

    async def _copied(self, copying: asyncio.Future[None] | None) -> None:
        try:
            if copying:
                await copying
        except Exception as error:
            self._copying = None
            raise CopyFailed from error

    async def _call(self, function: Callable[[Any], None], argument: object) -> None:
        if self._only_queues:
            function(argument)
        else:
            await self._on_thread(function, argument)

    async def _on_thread(self, function: Callable[..., None], *arguments: object) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    def _forward(self, step: Step) -> None:
        with torch.inference_mode():
            self._logits = self.model.forward(step.batch)

    def _sample(self, draws: list[Draw]) -> None:
        assert self._logits is not None
        with torch.inference_mode(), torch.cuda.device_of(self._logits):
            self._drawn = self._sampler.sample(self._logits, draws)
            self.model.drawn[: len(draws)] = self._drawn.tokens


def _sampler(model: PagedModel, options: WorkerOptions) -> Sampler:
    vocabulary = model.module.config.vocab_size
    penalties = Penalties(options.max_running, vocabulary, model.device)
    if model.device.type == "cpu":
        return Sampler(penalties, floors_by_ranking)
    from worker.runners.torch.gpu.floors import floors_by_search

    with torch.cuda.device(model.device):  # Compile it now, and not under the first request.
        ones = torch.ones(1, vocabulary, device=model.device)
        floors_by_search(ones, ones[:, :1], ones[:, :1])
    return Sampler(penalties, floors_by_search)


def _load(options: WorkerOptions, module: Any) -> PagedModel:
    if options.threads:
        torch.set_num_threads(options.threads)
    model = PagedModel(options, module)
    if model.device.type == "cpu":
        keep_freed_memory()
        model.store.zero_()  # Its first use would otherwise wait for the kernel, page by page.
    return model


def _stores(model: PagedModel, host_tokens: int, options: WorkerOptions) -> Stores:
    kind = GpuStores if model.device.type == "cuda" else Stores
    size = options.block_size
    return kind(as_pages(model.store, size), host_tokens // size, options)


def _host_tokens(model: PagedModel, options: WorkerOptions) -> int:
    if options.host_cache_tokens is not None or model.device.type != "cuda":
        return options.host_cache_tokens or 0
    return host_tier_bytes(model.store.nbytes) // model.store[:, :, 0].nbytes


def _spec(
    model: PagedModel, options: WorkerOptions, end_token: int | None, overlaps: bool
) -> ModelSpec:
    config = model.module.config
    longest = min(longest_context(config), model.cache_tokens)
    if options.context_tokens and options.context_tokens > longest:
        raise ValueError(f"The model and its cache allow a context of at most {longest} tokens.")
    named = model.module.generation_config.eos_token_id
    ends = [end_token, *(named if isinstance(named, list) else [named])]
    return ModelSpec(
        overlaps=overlaps,
        weights=model.fingerprint,
        page_bytes=model.store[:, :, : options.block_size].nbytes,
        window=model_window(config),
        context_tokens=options.context_tokens or longest,
        cache_tokens=model.cache_tokens,
        host_tokens=_host_tokens(model, options),
        vocabulary=config.vocab_size,
        end_tokens=frozenset(end for end in ends if end is not None and end < config.vocab_size),
    )
