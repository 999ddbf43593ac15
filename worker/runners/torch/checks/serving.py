"""Whole requests through the engine: its scheduler, the sampler and the detokenizer."""

import asyncio
import time
from array import array
from itertools import pairwise
from random import Random
from statistics import median
from types import SimpleNamespace
from typing import Any, NamedTuple

from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from router.protocol.errors import ApiError
from worker.engine.generation import Delta, Generation
from worker.engine.loop import Engine
from worker.engine.sampling import Sampling
from worker.engine.text import Detokenizer, StopFinder
from worker.runners.torch.checks.shapes import Shape
from worker.runners.torch.runner import TorchRunner

GREEDY, SAMPLED = Sampling(temperature=0), Sampling(top_p=0.9, repetition_penalty=1.1)


class Served(NamedTuple):
    case: str
    requests_a_second: float
    token_seconds: float
    """The median time between the last request's tokens."""


def serve_cases(shape: Shape, module: Any) -> list[Served]:
    """The largest batch, arriving at once. It fills the cache, which has a host tier."""
    options, random = shape.options(), Random(0)
    options = shape.options(host_cache_tokens=2 * (options.cache_tokens or 0))
    words = Tokenizer(WordLevel({f"w{token}": token for token in range(shape.vocabulary)}))
    runner = TorchRunner(options, None, module)

    def prompts(shared: int, own: int) -> list[list[int]]:
        prefix = random.choices(vocabulary := range(shape.vocabulary), k=shared)
        return [prefix + random.choices(vocabulary, k=own) for _ in range(options.max_running)]

    length = shape.prompt_tokens
    cases = (
        ("distinct prompts, greedy", first := prompts(0, length), GREEDY),
        ("others, which evict those", prompts(0, length), GREEDY),
        ("the first, from host memory", first, GREEDY),
        ("others, top-p and a penalty", prompts(0, length), SAMPLED),
        ("one shared prefix, greedy", prompts(shape.shared_tokens, length // 8), GREEDY),
    )

    async def serve() -> list[Served]:
        engine = Engine(runner, options, time.monotonic)
        running, tokens = asyncio.create_task(engine.run()), shape.answer_tokens
        served = [await _serve(case, engine, each, tokens, how, words) for case, each, how in cases]
        running.cancel()
        return served

    try:
        return asyncio.run(serve())
    finally:
        runner.close()


async def _serve(
    case: str,
    engine: Engine,
    prompts: list[list[int]],
    answer_tokens: int,
    sampling: Sampling,
    words: Tokenizer,
) -> Served:
    deltas: asyncio.Queue[Delta | ApiError] = asyncio.Queue()
    began = engine.clock()
    for index, prompt in enumerate(prompts):
        generation = Generation(
            prompt_tokens=len(prompt),
            max_tokens=answer_tokens,
            hashes=b"",
            index=index,
            tokens=array("I", prompt),
            salt="",
            sampling=sampling,
            stop_tokens=frozenset(),
            random=Random(index),
            hasher=engine.hasher,
            detokenizer=Detokenizer(SimpleNamespace(backend_tokenizer=words), prompt, False),
            stop_finder=StopFinder([]),
            deliver=deltas.put_nowait,
            received_at=began,
        )
        engine.submit(generation)
    last_times, unfinished = [], len(prompts)
    while unfinished:
        if isinstance(delta := await deltas.get(), ApiError):
            raise RuntimeError(delta.message)
        unfinished -= delta.finish_reason is not None
        if delta.index == len(prompts) - 1:
            last_times.append(engine.clock())
    gaps = [later - earlier for earlier, later in pairwise(last_times)]
    return Served(case, len(prompts) / (engine.clock() - began), median(gaps))
