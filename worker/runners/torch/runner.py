"""Runs the model on a thread of its own, so that the server answers during a long step."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import torch

from worker.engine.runner import ModelSpec
from worker.engine.step import Sample, Step
from worker.runners.torch.cpu.memory import keep_freed_memory
from worker.runners.torch.model import PagedModel
from worker.runners.torch.sampler import sample
from worker.runners.torch.stores import Stores
from worker.settings import WorkerOptions

logger = logging.getLogger(__name__)


class TorchRunner:
    """Computes steps with a Hugging Face model, over KV pages in torch tensors."""

    def __init__(self, options: WorkerOptions, end_token: int | None) -> None:
        """`end_token` is the tokenizer's. The model may name more."""
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="model")
        # Each thread that calls torch gets OpenMP threads of its own. With more of those than
        # cores they sleep between operations, which halves the speed of decoding.
        self.model, self.stores = self._thread.submit(_load, options).result()
        self.spec = _spec(self.model, options, end_token)
        logger.info(
            "Loaded %s on %s in %s: a context of %d tokens, a cache of %d",
            options.model,
            self.model.device,
            self.model.store.dtype,
            self.spec.context_tokens,
            self.spec.cache_tokens,
        )

    async def run(self, step: Step) -> list[list[Sample]]:
        return [await asyncio.get_running_loop().run_in_executor(self._thread, self._step, step)]

    def interrupt(self, received_at: float) -> None:
        """No step is repeated here."""

    def close(self) -> None:
        self._thread.shutdown()
        self.stores.close()

    def _step(self, step: Step) -> list[Sample]:
        if step.shape.copies:
            self.stores.copy(step.shape.copies)
        with torch.inference_mode():
            return sample(self.model.forward(step.batch), step.draws)


def _load(options: WorkerOptions) -> tuple[PagedModel, Stores]:
    if options.threads:
        torch.set_num_threads(options.threads)
    model = PagedModel(options)
    if model.device.type == "cpu":
        keep_freed_memory()
        model.store.zero_()  # Its first use would otherwise wait for the kernel, page by page.
    return model, Stores(model.store, options)


def _spec(model: PagedModel, options: WorkerOptions, end_token: int | None) -> ModelSpec:
    config = model.module.config
    longest = min(config.max_position_embeddings, model.cache_tokens)
    if options.context_tokens and options.context_tokens > longest:
        raise ValueError(f"The model and its cache allow a context of at most {longest} tokens.")
    named = model.module.generation_config.eos_token_id
    ends = [end_token, *(named if isinstance(named, list) else [named])]
    all_slide = set(getattr(config, "layer_types", None) or ()) <= {"sliding_attention"}
    return ModelSpec(
        window=getattr(config, "sliding_window", None) if all_slide else None,
        context_tokens=options.context_tokens or longest,
        cache_tokens=model.cache_tokens,
        vocabulary=config.vocab_size,
        end_tokens=frozenset(end for end in ends if end is not None and end < config.vocab_size),
    )
