"""The loop that plans a step, has the runner compute it, and hands out the tokens.

All of it runs on the event loop, so nothing is locked. Requests arrive and leave while a step
is being computed, but pages change hands only between steps.
"""

import asyncio
import hashlib
import logging
import secrets
from collections.abc import Callable, Iterable, Sequence

from router.protocol.errors import ApiError
from router.tokenizer.blocks import pack_tokens
from worker.cache import PrefixCache
from worker.generation import Generation, Sample
from worker.hashing import PageHasher
from worker.pins import Pin
from worker.runner import ModelFacts, Runner, Work
from worker.scheduler import Scheduler, Step
from worker.settings import WorkerOptions
from worker.tables import PageTables
from worker.tiers import Tier, Tiers
from worker.window import WindowTables

logger = logging.getLogger(__name__)

# One failed step may be a passing lack of memory. Several in a row mean a broken device.
FATAL_FAILURES = 3


def _page_tables(facts: ModelFacts, options: WorkerOptions) -> PageTables:
    size = options.block_size
    device = PrefixCache(facts.cache_tokens // size)
    tiers = Tiers(device, options.host_cache_tokens // size, options.disk_cache_tokens // size)
    if window := options.sliding_window or facts.window:
        return WindowTables(tiers, size, window, options.sink_tokens)
    return PageTables(tiers, size)


class Engine:
    def __init__(self, runner: Runner, options: WorkerOptions, clock: Callable[[], float]) -> None:
        self.runner = runner
        self.clock = clock
        tables, by_prefix = _page_tables(runner.facts, options), options.order == "prefix"
        self.scheduler = Scheduler(tables, options.step_tokens, options.max_running, by_prefix)
        self.cache, self.tiers, self.pins = tables.cache, tables.tiers, self.scheduler.pins
        self.pin_quota_tokens = int(self.cache.capacity * options.pin_quota) * options.block_size
        self.alive = True
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.generated_tokens = 0
        self._active: set[Generation] = set()
        self._ended: list[Generation] = []
        self._arrived = asyncio.Event()
        self._failures = 0
        self._next_bundle = 0.0
        self.on_reset: Callable[[], None] | None = None
        self.reset_cache()

    def reset_cache(self) -> None:
        """Forget every prefix and pin. Pages in use stay, but under a new key none is found."""
        self.hasher = PageHasher(self.scheduler.block_size)
        self.cache_generation = secrets.token_hex(8)
        for pin_id in list(self.pins.by_id):
            self.unpin(pin_id)
        self.cache.clear()
        self.tiers.clear_lower()
        if self.on_reset:
            self.on_reset()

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

    def tier_tokens(self, tier: Tier) -> int:
        cache = self.tiers.caches.get(tier)
        return cache.capacity * self.scheduler.block_size if cache else 0

    @property
    def pinned_tokens(self) -> int:
        return self.pins.pages * self.scheduler.block_size

    @property
    def context_tokens(self) -> int:
        """The longest that a request may be, beside the pins."""
        facts = self.runner.facts
        return min(facts.context_tokens, facts.cache_tokens - self.pinned_tokens)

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

    def cancel(self, generation: Generation) -> None:
        """Stop a generation after the current step. Harmless for one that has ended."""
        generation.done = True
        if generation in self._active:
            self._active.remove(generation)
            self._ended.append(generation)

    @property
    def used_tokens(self) -> int:
        return (self.cache.capacity - self.cache.available) * self.scheduler.block_size

    async def run(self) -> None:
        """Serve until cancelled or broken."""
        try:
            while True:
                while self._ended:
                    self.scheduler.finish(self._ended.pop())
                if self.scheduler.idle:
                    self._arrived.clear()
                    await self._arrived.wait()
                else:
                    await self._step()
        except Exception:
            logger.exception("The engine has stopped")
        finally:
            self.alive = False
            self._fail(list(self._active), ApiError(503, "The worker's engine has stopped."))

    async def _step(self) -> None:
        step = self.scheduler.plan()
        batch = self._batch(step)
        yielding = [work.generation for work in batch if work.yields_token]
        try:
            if step.copies:
                await self.runner.copy(step.copies)
            rounds = await self.runner.run(batch, step.repeats)
        except Exception:
            self.scheduler.abandon(step)
            self._failures += 1
            if self._failures >= FATAL_FAILURES:
                raise
            logger.exception("A step failed, and its %d sequences with it", len(batch))
            error = ApiError(500, "The model failed on this request; see the worker's log.")
            self._fail((work.generation for work in batch), error)
            return
        self._failures = 0
        if send := (now := self.clock()) >= self._next_bundle:
            self._next_bundle = now + self.runner.facts.bundle_seconds
        for generation, samples in zip(yielding, zip(*rounds, strict=True), strict=True):
            if not generation.done:
                self._accept(generation, samples, send)
        self.scheduler.advance(step, len(rounds))

    def _batch(self, step: Step) -> list[Work]:
        spans = [(s, at := self.scheduler.position(s), at + 1) for s in self.scheduler.decoding]
        spans += [(chunk.sequence, chunk.start, chunk.end) for chunk in step.chunks]
        batch = []
        for generation, start, end in spans:
            assert isinstance(generation, Generation)
            if generation.started_at is None:
                generation.started_at = self.clock()
                self.prompt_tokens += generation.prompt_tokens
                self.cached_tokens += start
            batch.append(Work(generation, start, end, generation in self.scheduler.decoding))
        return batch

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

    def _fail(self, generations: Iterable[Generation], error: ApiError) -> None:
        for generation in generations:
            generation.deliver(error)
            self.cancel(generation)
