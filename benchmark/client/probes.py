"""Times one idle worker at several prompt lengths, cached depths and batch sizes."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from benchmark.client.answer import Answer
from benchmark.client.endpoint import BenchError, Endpoint
from benchmark.client.prompts import PromptWriter
from router.protocol.usage import reported_cached
from worker.runners.emulated.timing import Profile

SHORTEST = 32
BATCHES = (1, 4, 16, 64, 128)
FEWEST_STEPS, MOST_STEPS = 8, 64
MARGIN = 64 + MOST_STEPS
"""Room beside a prompt, for the chat template and the output."""
ROUNDS = 3


class Prefill(NamedTuple):
    """The time to the first token of a prompt of `end` tokens, `start` of them cached."""

    start: int
    end: int
    seconds: float


class Decode(NamedTuple):
    """The time of one step of `sequences` whose lengths sum to `context`."""

    sequences: int
    context: int
    seconds: float


class Prober:
    """Starts small, and grows each probe only while the worker's limits and the time allow."""

    def __init__(self, endpoint: Endpoint, limits: Profile, seconds: float) -> None:
        self._endpoint, self._limits, self._seconds = endpoint, limits, seconds
        self._probe_seconds = seconds / 25
        self._text = PromptWriter(block_size=1).unique
        self._longest = SHORTEST
        self._tokens_a_second = 0.0

    async def probes(self) -> AsyncIterator[Prefill | Decode]:
        await self._ask(self._text(SHORTEST), 2)  # A first request pays for lazy set-up.
        began = time.monotonic()
        for done in range(1, ROUNDS + 1):
            async for prefill in self._prefills():
                yield prefill
            async for decode in self._decodes(began + self._seconds):
                yield decode
            if (time.monotonic() - began) * (done + 1) / done > self._seconds:
                break

    async def _ask(self, prompt: str, output_tokens: int) -> Answer:
        answer = await self._endpoint.complete([{"role": "user", "content": prompt}], output_tokens)
        if not (answer.usage.get("prompt_tokens") and answer.usage.get("completion_tokens")):
            raise BenchError(f"{self._endpoint.url} reports no usage, which a fit needs")
        return answer

    async def _prefill(self, prompt: str) -> Prefill:
        sent = time.monotonic()
        answer = await self._ask(prompt, 1)
        cached = reported_cached(answer.usage) or 0
        return Prefill(cached, answer.usage["prompt_tokens"], answer.times[0] - sent)

    async def _prefills(self) -> AsyncIterator[Prefill]:
        room = min(self._limits.context_tokens, self._limits.cache_tokens) - MARGIN
        length = SHORTEST
        while length * 1.25 <= room:
            prompt = self._text(length)
            cold = await self._prefill(prompt)
            warm = await self._prefill(prompt + self._text(length // 4))
            yield cold
            if warm.start:  # Otherwise there is no telling how much of it was computed.
                yield warm
            self._longest, self._tokens_a_second = length, length / cold.seconds
            if cold.seconds > self._probe_seconds:
                break
            length *= 2

    async def _decodes(self, deadline: float) -> AsyncIterator[Decode]:
        affordable = int(self._tokens_a_second * self._probe_seconds * 2)
        steps = 2 * FEWEST_STEPS
        for batch in BATCHES:
            fits = self._limits.cache_tokens // batch - MARGIN
            longest = min(self._longest, max(affordable // batch, SHORTEST), fits)
            too_slow = batch > 4 and batch * SHORTEST > affordable
            if too_slow or longest < SHORTEST or batch > self._limits.max_running:
                return
            for length in sorted({SHORTEST, longest}):
                if batch > 1 and time.monotonic() > deadline:
                    return
                if decode := await self._decode(batch, length, steps):
                    steps = int(self._probe_seconds / decode.seconds)
                    steps = min(max(steps, FEWEST_STEPS), MOST_STEPS)
                    yield decode

    async def _decode(self, batch: int, length: int, steps: int) -> Decode | None:
        prompts = [self._text(length) for _ in range(batch)]
        # Cached first, so that all start decoding at nearly the same step.
        await asyncio.gather(*(self._ask(prompt, 1) for prompt in prompts))
        return steady_step(await asyncio.gather(*(self._ask(prompt, steps) for prompt in prompts)))


def steady_step(answers: list[Answer]) -> Decode | None:
    """The mean step while every stream was decoding, if there was such a time."""
    start, end = max(a.times[0] for a in answers), min(a.times[-1] for a in answers)
    seconds = steps = 0.0
    for answer in answers:
        if times := [at for at in answer.times if start <= at <= end]:
            seconds += times[-1] - times[0]
            steps += (len(times) - 1) * answer.usage["completion_tokens"] / len(answer.times)
    context = sum(a.usage["prompt_tokens"] + a.usage["completion_tokens"] // 2 for a in answers)
    return Decode(len(answers), context, seconds / steps) if seconds else None
