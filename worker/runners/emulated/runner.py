"""A runner that computes nothing, and takes as long as a profile says."""

import asyncio
from collections.abc import Callable, Sequence
from random import Random

from worker.engine.runner import ModelSpec
from worker.engine.sampling import Draw
from worker.engine.step import Sample, Step
from worker.runners.emulated.timing import Profile

BUNDLE_SECONDS = 0.05
"""Waking for every step, and sending every token alone, would take most of a core."""
ANSWER_TOKENS = 256
SCRIPT_TOKENS = 1009


class EmulatedRunner:
    """Answers with common words, at the pace of its profile."""

    def __init__(
        self,
        profile: Profile,
        words: list[int],
        vocabulary: int,
        clock: Callable[[], float],
        block_size: int = 16,
        closers: Sequence[int] = (),
    ) -> None:
        """`closers` are the end token, and then those that bring a JSON answer nearer to it."""
        self._closers = closers
        self.spec = ModelSpec(
            context_tokens=min(profile.context_tokens, profile.cache_tokens),
            cache_tokens=profile.cache_tokens,
            host_tokens=profile.host_tokens,
            weights=f"emulated {vocabulary}" if profile.link_token else None,
            link_token=profile.link_token,
            vocabulary=vocabulary,
            end_tokens=frozenset(closers[:1]),
            answer_tokens=ANSWER_TOKENS,
            bundle_seconds=0.8 * BUNDLE_SECONDS,  # So that an early timer does not skip a bundle.
        )
        self._profile = profile
        self._clock = clock
        self._block_size = block_size
        self._script = [Sample(token) for token in Random(0).choices(words, k=SCRIPT_TOKENS)]
        # When the modelled GPU is next free. Steps follow on from this and not from the clock,
        # so a late timer delays one step's tokens and nothing after them.
        self._free_at = 0.0
        self._arrival: asyncio.Future[float] | None = None

    async def start(self, step: Step) -> None:
        self._step = step

    async def sample(self, draws: list[Draw]) -> None:
        self._masks = {place: draw.mask for place, draw in enumerate(draws) if draw.mask}

    async def tokens(self) -> list[list[Sample]]:
        step, guided = self._step, self._masks
        shape, start = step.shape, max(self._free_at, step.oldest_arrival)
        load = shape.decodes, shape.context
        repeats = shape.repeats > 1 and not guided
        steps = await self._repeat(start, load, shape.repeats) if repeats else 1
        self._free_at = start + self._profile.step_time(shape, self._block_size, steps)
        await asyncio.sleep(self._free_at - self._clock())
        ends = [work.end for work in step.batch if work.yields_token]
        rounds = [[self._script[(end + i) % SCRIPT_TOKENS] for end in ends] for i in range(steps)]
        for place, mask in guided.items():
            rounds[0][place] = self._allowed(int.from_bytes(mask, "little"))
        return rounds

    def interrupt(self, received_at: float) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(received_at)

    def close(self) -> None:
        """There is nothing to give up."""

    def _allowed(self, mask: int) -> Sample:
        lowest = max((mask & -mask).bit_length() - 1, 0)
        return Sample(next((token for token in self._closers if mask >> token & 1), lowest))

    async def _repeat(self, start: float, load: tuple[int, int], most: int) -> int:
        """Decode for a bundle's time, or until the step in which a request came. How many steps?"""
        profile, now = self._profile, self._clock()
        steps = min(most, profile.steps_to_reach(*load, max(now - start, 0) + BUNDLE_SECONDS))
        self._arrival = arrival = asyncio.get_running_loop().create_future()
        await asyncio.wait([arrival], timeout=start + profile.decode_time(*load, steps) - now)
        if arrival.done():
            return min(steps, profile.steps_to_reach(*load, max(arrival.result() - start, 0)))
        return steps
