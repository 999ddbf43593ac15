"""The loop that plans a step, has the runner compute it, and hands out the tokens.

All of it runs on the event loop, so nothing is locked. Requests arrive and leave while a step
is being computed, but pages change hands only as one is planned or ends.

With overlap, the device never waits for the host. While it computes step n+1, the host reads and
streams the tokens of step n, queues the sampling of n+1, and plans n+2:

    host     start n+1 | tokens n, sample n+1, start n+2 | tokens n+1, sample n+2, start n+3
    device   step n    | step n+1                        | step n+2
"""

import asyncio
import hashlib
import logging
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

from router.protocol.errors import ApiError
from router.protocol.events import AllBlocksCleared
from router.protocol.transfer import Prefix
from router.tokenizer.blocks import pack_tokens
from worker.engine.generation import Generation
from worker.engine.runner import CopyFailed, Runner
from worker.engine.sampling import Draw
from worker.engine.scheduler import Schedule, build_scheduler
from worker.engine.step import Sample, Step, Work
from worker.engine.suspects import Suspects
from worker.kv import events
from worker.kv.hashing import PageHasher
from worker.kv.pins import Pin
from worker.kv.prompts import CachedPrompts
from worker.settings import WorkerOptions

logger = logging.getLogger(__name__)

# One request that fails by itself may be to blame. Several in a row mean a broken device.
FATAL_FAILURES = 3


class StartedStep(NamedTuple):
    """A step that the runner has, and whose tokens have not been read."""

    schedule: Schedule
    generations: list[Generation]
    yielding: list[Generation]


class Imported(NamedTuple):
    """What stands for the writer of pages that came from another worker."""

    prefix: Prefix
    hasher: PageHasher


class Engine:
    """Runs generations on a runner, a step at a time, and owns the scheduler and the pins."""

    def __init__(self, runner: Runner, options: WorkerOptions, clock: Callable[[], float]) -> None:
        self.runner = runner
        self.clock = clock
        spec = runner.spec
        self.scheduler = build_scheduler(options, spec.cache_tokens, spec.host_tokens, spec.window)
        self.cache, self.tiers = self.scheduler.cache, self.scheduler.tiers
        self.pins = self.scheduler.pins
        self.pin_quota_tokens = int(self.cache.capacity * options.pin_quota) * options.block_size
        self.prompts: CachedPrompts | None = None
        self.alive = True
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.generated_tokens = 0
        self._active: set[Generation] = set()
        self._arrived = asyncio.Event()
        self._started: list[StartedStep] = []
        self._suspects = Suspects()
        self._failures = 0
        self._next_bundle = 0.0
        self._report: events.Report | None = None
        self.reset_cache()

    def reset_cache(self) -> None:
        """Forget every prefix and pin. Pages in use stay, but under a new key none is found."""
        self.hasher = PageHasher(self.scheduler.block_size)
        self.cache_generation = secrets.token_hex(8)
        for pin_id in list(self.pins.by_id):
            self.unpin(pin_id)
        self.cache.clear()
        self.tiers.clear_lower()
        if self._report:
            self._report(AllBlocksCleared())

    def publish_events(self, report: events.Report) -> None:
        """From now on, `report` is given every change to the cache."""
        self._report = report
        events.watch(self.scheduler.tables, report, self._contents)

    def remember_prompts(self) -> None:
        """From now on, `prompts` has the tokens of what is cached."""
        self.prompts = CachedPrompts(self.tiers, self.scheduler.block_size)

    def _contents(self, writer: object, start: int, end: int) -> tuple[list[int], str] | None:
        assert isinstance(writer, Generation | Imported)
        if writer.hasher is not self.hasher:
            return None  # It began before a reset, so no prompt can find its pages.
        if isinstance(writer, Imported):
            return memoryview(writer.prefix.tokens).cast("I")[
                start:end
            ].tolist(), writer.prefix.salt
        return writer.tokens[start:end].tolist(), writer.salt

    def pin(self, tokens: Sequence[int], salt: str) -> Pin:
        """Set pages aside for a prefix. They are kept from when a request next computes it."""
        size = self.scheduler.block_size
        if len(tokens) < size:
            message = f"A pin needs a whole page of {size} tokens, and this has {len(tokens)}."
            raise ApiError(400, message, code="pin_too_short")
        packed = pack_tokens(tokens[: len(tokens) - len(tokens) % size])
        pin_id = hashlib.sha256(ascii(salt).encode() + packed).hexdigest()[:32]
        if pin_id not in self.pins.by_id:
            pin = Pin(pin_id, self.hasher.of_prompt(packed, salt))
            self._check_pin_room(self.pins.pages_with(pin))
            self.pins.add(pin)
        return self.pins.by_id[pin_id]

    def unpin(self, pin_id: str) -> bool:
        return self.pins.remove(pin_id)

    def _check_pin_room(self, pages: int) -> None:
        if (tokens := pages * self.scheduler.block_size) > self.pin_quota_tokens:
            message = f"Pins would take {tokens} tokens, and the quota is {self.pin_quota_tokens}."
            raise ApiError(409, message, code="pin_quota_exceeded")
        if any(self.scheduler.most_pages(g) > self.cache.capacity - pages for g in self._active):
            message = "A request in progress may need the pages that this pin would take."
            raise ApiError(503, message, code="pin_must_wait")

    @property
    def pinned_tokens(self) -> int:
        return self.pins.pages * self.scheduler.block_size

    @property
    def context_tokens(self) -> int:
        """The longest that a request may be, beside the pins."""
        spec = self.runner.spec
        return min(spec.context_tokens, spec.cache_tokens - self.pinned_tokens)

    def check_alive(self) -> None:
        if not self.alive:
            raise ApiError(503, "The worker's engine has stopped.", code="engine_stopped")

    def submit(self, generation: Generation) -> None:
        self.check_alive()
        generation.hash_new_blocks()
        self.scheduler.add(generation)
        self._active.add(generation)
        self._arrived.set()
        self.runner.interrupt(generation.received_at)

    def wake(self) -> None:
        """A transfer has a piece to copy, or has ended."""
        self._arrived.set()
        self.runner.interrupt(self.clock())

    def cancel(self, generation: Generation) -> None:
        """Stop a generation after the current step. Harmless for one that has ended."""
        generation.done = True
        if generation in self._active:
            self._active.remove(generation)
            self.scheduler.cancel(generation)
            if self.prompts:
                self.prompts.remember(
                    generation.hashes, memoryview(generation.tokens), generation.salt
                )

    async def run(self) -> None:
        """Serve until cancelled or broken."""
        try:
            while True:
                if suspect := self._suspects.next_to_retry():
                    self.scheduler.waiting.appendleft(suspect)
                schedule = self.scheduler.plan()
                if schedule or self._started:
                    await self._step(schedule)
                else:
                    self._arrived.clear()
                    await self._arrived.wait()
        except Exception:
            logger.exception("The engine has stopped")
        finally:
            self.alive = False
            self._fail(list(self._active), ApiError(503, "The worker's engine has stopped."))

    async def _step(self, schedule: Schedule | None) -> None:
        """Start `schedule`, and finish the step before it, or without overlap, this one."""
        earlier = bool(self._started)
        try:
            if schedule:
                await self.runner.start(self._step_for(schedule))
            if earlier:
                self._finish(await self.runner.tokens())
                self.scheduler.confirm()
            if not schedule:
                return
            await self.runner.sample(await _draws(self._started[0].yielding))
            if self.runner.spec.overlaps:
                self.scheduler.run_ahead(schedule)
            else:
                self._finish(rounds := await self.runner.tokens())
                self.scheduler.advance(schedule, len(rounds))
        except CopyFailed:
            logger.exception("The lower tiers are emptied, as a copy failed")
            self._requeue()
        except Exception:
            logger.exception("A step failed")
            self._blame(self._requeue())

    def _step_for(self, schedule: Schedule) -> Step:
        spans = cast(list[tuple[Generation, int, int]], self.scheduler.spans(schedule))
        drawing = self._started[0].yielding if self._started else ()
        awaited = {generation: (~place,) for place, generation in enumerate(drawing)}
        decodes = schedule.shape.decodes
        batch = [
            Work(awaited.get(each) or each.tokens[start:end], start, each.pages)
            for each, start, end in spans[:decodes]
        ]
        generations = [generation for generation, _, _ in spans]
        yielding = generations[:decodes]
        for each, start, end in spans[decodes:]:
            batch.append(Work(each.tokens[start:end], start, each.pages, end == each.length))
            if end == each.length:
                yielding.append(each)
            if each.started_at is None:
                each.started_at = self.clock()
                self.prompt_tokens += each.prompt_tokens
                self.cached_tokens += start
        self._started.append(StartedStep(schedule, generations, yielding))
        oldest = min([each.received_at for each in generations] or [self.clock()])
        return Step(schedule.shape, batch, oldest)

    def _finish(self, rounds: list[list[Sample]]) -> None:
        yielding = self._started.pop(0).yielding
        self._failures = 0
        self._suspects.step_passed(yielding)
        if send := (now := self.clock()) >= self._next_bundle:
            self._next_bundle = now + self.runner.spec.bundle_seconds
        for generation, samples in zip(yielding, zip(*rounds, strict=True), strict=True):
            try:
                if not generation.done:
                    self._accept(generation, samples, send)
            except Exception:
                logger.exception("A request's tokens could not be delivered")
                self._fail([generation], _model_failed())

    def _accept(self, generation: Generation, samples: tuple[Sample, ...], send: bool) -> None:
        if generation.first_token_at is None:
            generation.first_token_at = self.clock()
            for follower in generation.followers:
                self.submit(follower)
        before = len(generation.tokens)
        generation.accept(samples, send)
        self.generated_tokens += len(generation.tokens) - before
        if generation.done:
            self.cancel(generation)

    def _requeue(self) -> list[StartedStep]:
        """Forget the steps in progress, and return them."""
        failed, self._started = self._started, []
        self.scheduler.abandon([step.schedule for step in failed])
        for generation in self._active:
            generation.generated = generation.output_tokens
        return failed

    def _blame(self, failed: list[StartedStep]) -> None:
        """Fail the request that broke these steps, or set about finding it."""
        involved = dict.fromkeys(each for step in failed for each in step.generations)
        doubted = [each for each in involved if not each.done]
        for generation in doubted:
            self.scheduler.finish(generation)
        if len(doubted) > 1:
            self._suspects.step_failed(doubted)
        else:
            self._failures += 1
            if self._failures >= FATAL_FAILURES:
                raise RuntimeError(f"{FATAL_FAILURES} requests in a row have failed")
            self._fail(doubted, _model_failed())

    def _fail(self, generations: Iterable[Generation], error: ApiError) -> None:
        for generation in generations:
            generation.deliver(error)
            self.cancel(generation)


def _model_failed() -> ApiError:
    return ApiError(500, "The model failed on this request; see the worker's log.")


async def _draws(generations: list[Generation]) -> list[Draw]:
    masks: dict[Generation, bytes] = {}
    if guides := {each: each.guide for each in generations if each.guide and not each.done}:
        # A grammar can take milliseconds over one token, which would stall every stream.
        masks = await asyncio.to_thread(
            lambda: {g: guide.mask(g.tokens, g.prompt_tokens) for g, guide in guides.items()}
        )
    return [generation.draw(masks.get(generation)) for generation in generations]
