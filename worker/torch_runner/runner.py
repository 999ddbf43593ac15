"""Runs the model on a thread of its own, so that the server answers during a long step."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import torch

from worker.generation import Sample
from worker.runner import ModelFacts, Work
from worker.settings import WorkerOptions
from worker.tiers import Copy
from worker.torch_runner.cpu.memory import keep_freed_memory
from worker.torch_runner.model import PagedModel
from worker.torch_runner.sampler import sample
from worker.torch_runner.stores import Stores

logger = logging.getLogger(__name__)


class TorchRunner:
    def __init__(self, options: WorkerOptions, end_token: int | None) -> None:
        """`end_token` is the tokenizer's. The model may name more."""
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="model")
        # Each thread that calls torch gets OpenMP threads of its own. With more of those than
        # cores they sleep between operations, which halves the speed of decoding.
        self.model, self.stores = self._thread.submit(_load, options).result()
        self.facts = _facts(self.model, options, end_token)
        logger.info(
            "Loaded %s on %s in %s: a context of %d tokens, a cache of %d",
            options.model,
            self.model.device,
            self.model.store.dtype,
            self.facts.context_tokens,
            self.facts.cache_tokens,
        )

    async def copy(self, copies: list[Copy]) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self.stores.copy, copies)

    async def run(self, batch: list[Work], repeats: int) -> list[list[Sample]]:
        return [await asyncio.get_running_loop().run_in_executor(self._thread, self._step, batch)]

    def interrupt(self, received_at: float) -> None:
        """No step is repeated here."""

    def close(self) -> None:
        self._thread.shutdown()
        self.stores.close()

    def _step(self, batch: list[Work]) -> list[Sample]:
        with torch.inference_mode():
            logits = self.model.forward(batch)
            return sample(logits, [work.generation for work in batch if work.yields_token])


def _load(options: WorkerOptions) -> tuple[PagedModel, Stores]:
    if options.threads:
        torch.set_num_threads(options.threads)
    model = PagedModel(options)
    if model.device.type == "cpu":
        keep_freed_memory()
        model.store.zero_()  # Its first use would otherwise wait for the kernel, page by page.
    return model, Stores(model.store, options)


def _facts(model: PagedModel, options: WorkerOptions, end_token: int | None) -> ModelFacts:
    config = model.module.config
    longest = min(config.max_position_embeddings, model.cache_tokens)
    if options.context_tokens and options.context_tokens > longest:
        raise ValueError(f"The model and its cache allow a context of at most {longest} tokens.")
    named = model.module.generation_config.eos_token_id
    ends = [end_token, *(named if isinstance(named, list) else [named])]
    all_slide = set(getattr(config, "layer_types", None) or ()) <= {"sliding_attention"}
    return ModelFacts(
        window=getattr(config, "sliding_window", None) if all_slide else None,
        context_tokens=options.context_tokens or longest,
        cache_tokens=model.cache_tokens,
        vocabulary=config.vocab_size,
        end_tokens=frozenset(end for end in ends if end is not None and end < config.vocab_size),
    )
