"""Whole requests through the engine: its scheduler, the sampler and the detokenizer."""

import asyncio
import time
from array import array
from collections.abc import Iterator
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


def serve_cases(shape: Shape, module: Any) -> Iterator[Served]:
    """The largest batch, arriving at once."""
    options, random = shape.options(), Random(0)
    words = Tokenizer(WordLevel({f"w{token}": token for token in range(shape.vocabulary)}))
    runner = TorchRunner(options, None, module)

    def text(length: int) -> list[int]:
        return random.choices(range(shape.vocabulary), k=length)

    async def serve(case: str, shared: int, own: int, sampling: Sampling) -> Served:
        prefix = text(shared)
        prompts = [prefix + text(own) for _ in range(options.max_running)]
        engine = Engine(runner, options, time.monotonic)
        return await _serve(case, engine, prompts, shape.answer_tokens, sampling, words)

    try:
        for case in (
            ("distinct prompts, greedy", 0, shape.prompt_tokens, GREEDY),
            ("the same, top-p and a penalty", 0, shape.prompt_tokens, SAMPLED),
            ("one shared prefix, greedy", shape.shared_tokens, shape.prompt_tokens // 8, GREEDY),
        ):
            yield asyncio.run(serve(*case))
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
    began, running = engine.clock(), asyncio.create_task(engine.run())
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
    running.cancel()
    gaps = [later - earlier for earlier, later in pairwise(last_times)]
    return Served(case, len(prompts) / (engine.clock() - began), median(gaps))
