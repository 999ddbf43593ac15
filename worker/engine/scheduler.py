"""Continuous batching: what each step of the model computes.

A step gives one token to every decoding sequence, and spends the rest of its budget on
prompts, in the order of `order.py`. Call `plan`, run the model, then call `advance`. To plan
the next step while this one runs, call its halves: `run_ahead` at once, and `confirm` at the end.

Decoding sequences all move in step, so they are not updated one by one: their counts follow
from the step counter, and two heaps say who needs a page or reaches its limit next. A step
then costs the same for 500 sequences as for one, and many steps can be taken at once.
"""

from collections import deque
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count, islice
from math import inf

from router.protocol.events import Tier
from router.protocol.info import CacheInfo
from worker.engine.order import next_by_prefix, share_tokens
from worker.engine.step import StepShape, copyable_tokens
from worker.kv.cache import PrefixCache
from worker.kv.copies import Copy
from worker.kv.pins import Pins
from worker.kv.sequence import Sequence
from worker.kv.tables import PageTables
from worker.kv.tiers import Tiers
from worker.kv.transfers import Planned, Transfers
from worker.kv.window import WindowTables
from worker.settings import WorkerOptions


@dataclass(slots=True)
class Chunk:
    """Tokens `start` to `end` of a sequence. One that reaches its length yields a token."""

    sequence: Sequence
    start: int
    end: int


@dataclass(slots=True)
class Schedule:
    """What the scheduler has chosen for one step."""

    chunks: list[Chunk]
    """Prompt work. Every sequence in `Scheduler.decoding` computes one token besides."""
    shape: StepShape
    pieces: list[Planned]
    """Of other workers' prefixes, or for them. They are among the shape's copies."""


class Scheduler:
    """The waiting and running sequences, and the pages that they are given. It does no I/O."""

    def __init__(
        self, tables: PageTables, step_tokens: int, max_running: int, by_prefix: bool = False
    ) -> None:
        self.tables = tables
        self.cache, self.tiers, self.block_size = tables.cache, tables.tiers, tables.block_size
        self.pins, self.transfers = Pins(tables), Transfers(tables.tiers)
        self.by_prefix = by_prefix
        self.step_tokens = step_tokens
        self.max_running = min(max_running, step_tokens)
        self.waiting: deque[Sequence] = deque()
        self.prefilling: list[Sequence] = []
        self.decoding: dict[Sequence, int] = {}
        """Oldest first. The value marks the sequence's entries in the heaps as current."""
        self.decode_context = 0
        """The summed length of the decoding sequences."""
        self.steps = 0
        self.prefilled_tokens = 0
        self.preemptions = 0
        self._page_due: list[tuple[int, int, Sequence]] = []
        self._end_due: list[tuple[int, int, Sequence]] = []
        self._marks = count()
        self._cancelled: list[Sequence] = []
        self._unconfirmed: dict[Sequence, int] | None = None
        """While a step is counted as run but may yet fail: where each of its chunks starts."""
        self._ending: list[Sequence] = []
        """Those that reach their limit in that step. They keep their pages until it ends."""
        self._pieces: list[Planned] = []

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running or self._ending or self.transfers.queue)

    @property
    def running(self) -> int:
        return len(self.prefilling) + len(self.decoding)

    def info(self) -> CacheInfo:
        size = self.block_size
        tokens = {tier: cache.capacity * size for tier, cache in self.tiers.caches.items()}
        return CacheInfo(
            block_size=size,
            cache_tokens=tokens[Tier.DEVICE],
            host_tokens=tokens.get(Tier.HOST, 0),
            disk_tokens=tokens.get(Tier.DISK, 0),
            short_prefills_first=self.by_prefix,
            running=self.running,
            waiting=len(self.waiting),
            used_tokens=tokens[Tier.DEVICE] - self.cache.available * size,
        )

    def position(self, sequence: Sequence) -> int:
        """The position of the token that a decoding sequence computes next."""
        return sequence.computed + self.steps - sequence.since

    def most_pages(self, sequence: Sequence) -> int:
        return self.tables.pages_for(sequence.prompt_tokens + sequence.max_tokens - 1)

    def add(self, sequence: Sequence) -> None:
        if self.most_pages(sequence) > self.cache.capacity - self.pins.pages:
            raise ValueError("the sequence cannot fit in the cache")
        self.waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        """`finish` it at the next `plan`. A step in progress may be writing to its pages."""
        self._cancelled.append(sequence)

    def finish(self, sequence: Sequence) -> None:
        """Stop a sequence wherever it is, between steps. What it computed stays cached."""
        if sequence.anchor is not None:
            self._stop(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def plan(self) -> Schedule | None:
        """The next step, or None if there is nothing to do."""
        while self._cancelled:
            self.finish(self._cancelled.pop())
        if self.idle:
            return None
        preemptions = self.preemptions
        self._grow(self.steps)
        budget = self.step_tokens - len(self.decoding)
        while self.preemptions == preemptions and self._admit(budget):
            pass
        shares = share_tokens(self._loaded(), budget, self.by_prefix)
        chunks = [Chunk(each, each.computed, each.computed + n) for each, n in shares.items()]
        prefills = [(chunk.start, chunk.end) for chunk in chunks]
        copies, pieces = self._copies_beside(prefills)
        if not (chunks or self.decoding or copies):
            return None
        steady = not (chunks or copies) and self.preemptions == preemptions
        repeats = self._steady_steps() if steady else 1
        shape = StepShape(len(self.decoding), self.decode_context, prefills, copies, repeats)
        return Schedule(chunks, shape, pieces)

    def spans(self, step: Schedule) -> list[tuple[Sequence, int, int]]:
        """Each sequence in `step` with the positions that it computes, decodes first."""
        decodes = [(s, at := self.position(s), at + 1) for s in self.decoding]
        return decodes + [(chunk.sequence, chunk.start, chunk.end) for chunk in step.chunks]

    def abandon(self, steps: list[Schedule]) -> None:
        """Record that `steps` failed. All that ran goes back to the queue, in its order.

        A step that was run ahead has counted tokens that never came: correct `generated`."""
        for sequence in reversed([*self._ending, *self.decoding, *self.prefilling]):
            self._stop(sequence)
            self.waiting.appendleft(sequence)
        self._unconfirmed, self._pieces = None, []
        if any(step.shape.copies for step in steps):
            self.transfers.abandon([piece for step in steps for piece in step.pieces])
            self.tiers.copies_failed()

    def advance(self, step: Schedule, repeats: int = 1) -> list[Sequence]:
        """Record that `step` ran `repeats` times. Returns the sequences that hit their limit."""
        self.run_ahead(step, repeats)
        return self.confirm()

    def run_ahead(self, step: Schedule, repeats: int = 1) -> None:
        """Count `step` as run. No other sequence can find its pages until it is confirmed."""
        if repeats > 1:
            self._grow(self.steps + repeats - 1)
        self.steps += repeats
        self.decode_context += repeats * len(self.decoding)
        self._unconfirmed, self._pieces = {}, step.pieces
        for chunk in step.chunks:
            sequence = chunk.sequence
            self.tiers.end_load(sequence)
            self.prefilled_tokens += chunk.end - chunk.start
            self._unconfirmed[sequence], sequence.computed = chunk.start, chunk.end
            if chunk.end == sequence.length:
                self._start_decoding(sequence)
        while self._end_due and self._end_due[0][0] <= self.steps:
            _, mark, sequence = heappop(self._end_due)
            if self.decoding.get(sequence) == mark:
                self._stop_decoding(sequence)
                self._ending.append(sequence)
        if not self.decoding:
            self._page_due.clear()
            self._end_due.clear()

    def confirm(self) -> list[Sequence]:
        """Record that the step run ahead has ended. Returns the sequences that hit their limit."""
        prefilled, self._unconfirmed = self._unconfirmed or (), None
        for sequence in prefilled:
            if sequence.anchor is not None:
                self.tables.publish(sequence)
                self.pins.lock_computed()
        finished = self._ending[:]
        for sequence in finished:
            self._stop(sequence)
        pieces, self._pieces = self._pieces, []
        self.transfers.confirm(pieces)
        return finished

    def _loaded(self) -> list[Sequence]:
        """The prompts that wait for no page from a lower tier."""
        loads = self.tiers.loads
        return [each for each in self.prefilling if not loads.get(each)]

    def _copies_beside(self, prefills: list[tuple[int, int]]) -> tuple[list[Copy], list[Planned]]:
        if not (self.tiers.lower or self.transfers.queue):
            return [], []
        tokens = copyable_tokens(self.step_tokens, self.decode_context, prefills)
        self.tiers.begin_copies(self.tables.pages_for(tokens))
        pieces = self.transfers.plan()
        return self.tiers.take_copies(), pieces

    def _admit(self, budget: int) -> bool:
        """Start a waiting request, if the prompts that go before it leave some of `budget`."""
        if not self.waiting or self.running >= self.max_running:
            return False
        sequence: Sequence | None = self.waiting[0]
        new = inf
        if self.by_prefix:
            computing = [*self.prefilling, *(self._unconfirmed or ())]
            sequence, new = next_by_prefix(self.waiting, computing, self.tables)
        ahead = sum(each.remaining for each in self._loaded() if each.remaining <= new)
        if sequence is None or ahead >= budget or not self.tables.open(sequence):
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        for earlier in islice(self.waiting, self.waiting.index(sequence)):
            earlier.overtaken += 1
        self.waiting.remove(sequence)
        self.prefilling.append(sequence)
        return True

    def _start_decoding(self, sequence: Sequence) -> None:
        self.prefilling.remove(sequence)
        sequence.generated += 1
        sequence.since = self.steps
        mark = self.decoding[sequence] = next(self._marks)
        self.decode_context += sequence.length
        remaining = sequence.max_tokens - sequence.generated
        heappush(self._end_due, (self.steps + remaining, mark, sequence))
        self._await_page(sequence, mark)
        if len(self._end_due) > 4 * self.max_running:  # Early stops leave entries behind.
            self._end_due = sorted(e for e in self._end_due if self.decoding.get(e[2]) == e[1])

    def _await_page(self, sequence: Sequence, mark: int) -> None:
        room = len(sequence.pages) * self.block_size - sequence.computed
        heappush(self._page_due, (sequence.since + room, mark, sequence))

    def _grow(self, through_step: int) -> None:
        """Give a page to each sequence that runs out by then, preempting the newest if need be."""
        while self._page_due and self._page_due[0][0] <= through_step:
            _, mark, sequence = heappop(self._page_due)
            if self.decoding.get(sequence) == mark:
                self.tables.slide(sequence, self._confirmed(sequence, self.position(sequence)))
            while self.decoding.get(sequence) == mark and not self.cache.available:
                self._preempt(next(reversed(self.prefilling or self.decoding)))
            if self.decoding.get(sequence) == mark:
                self.tables.extend(sequence)
                self._await_page(sequence, mark)

    def _steady_steps(self) -> int:
        """Steps until a sequence ends or pages could run short."""
        while self.decoding.get(self._end_due[0][2]) != self._end_due[0][1]:
            heappop(self._end_due)
        to_page = self._page_due[0][0] - self.steps
        pages = self.cache.available
        if self.tiers.lower:  # Pages are saved only between runs of such steps.
            pages = min(pages, len(self.cache.free) + self.tiers.headroom // 2)
        spare = pages // len(self.decoding) * self.block_size
        return min(self._end_due[0][0] - self.steps, to_page + spare)

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _confirmed(self, sequence: Sequence, computed: int) -> int:
        """How many of a sequence's `computed` tokens are surely in its pages."""
        if self._unconfirmed is None:
            return computed
        return min(computed, self._unconfirmed.get(sequence, computed - 1))

    def _stop_decoding(self, sequence: Sequence) -> None:
        del self.decoding[sequence]
        sequence.generated += self.steps - sequence.since
        sequence.computed += self.steps - sequence.since
        self.decode_context -= sequence.length

    def _stop(self, sequence: Sequence) -> None:
        if sequence in self.decoding:
            self._stop_decoding(sequence)
        else:
            (self._ending if sequence in self._ending else self.prefilling).remove(sequence)
        loading = self.tiers.end_load(sequence)
        sequence.computed = 0 if loading else self._confirmed(sequence, sequence.computed)
        self.tables.publish(sequence)
        self.tables.close(sequence)
        sequence.anchor, sequence.pages, sequence.computed = None, [], 0


def build_scheduler(
    options: WorkerOptions, cache_tokens: int, host_tokens: int = 0, model_window: int | None = None
) -> Scheduler:
    """A worker's scheduler over an empty KV cache."""
    size = options.block_size
    device = PrefixCache(cache_tokens // size)
    tiers = Tiers(device, host_tokens // size, options.disk_cache_tokens // size)
    if window := options.sliding_window or model_window:
        tables: PageTables = WindowTables(tiers, size, window, options.sink_tokens)
    else:
        tables = PageTables(tiers, size)
    return Scheduler(tables, options.step_tokens, options.max_running, options.order == "prefix")
