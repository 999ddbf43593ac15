import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.protocol.events import Tier
from router.tokenizer.blocks import BlockHasher, pack_tokens
from tests.worker.support import audit
from worker.engine.scheduler import Scheduler
from worker.kv.cache import PrefixCache
from worker.kv.sequence import Sequence
from worker.kv.tables import PageTables
from worker.kv.tiers import Tiers

BLOCK = 4


class Bench:
    """A scheduler under a stand-in model, whose slots remember the prefix they were written for."""

    def __init__(self, pages=64, step_tokens=16, max_running=8, by_prefix=False, lower=()):
        tables = PageTables(Tiers(PrefixCache(pages), *lower), BLOCK)
        self.scheduler = Scheduler(tables, step_tokens, max_running, by_prefix)
        self.tokens, self.slots, self.ends = {}, {}, {}

    def add(self, prompt, max_tokens=1):
        hasher, tokens = BlockHasher(BLOCK), [*prompt, *[0] * max_tokens]
        hashes = hasher.chain(hasher.root(), pack_tokens(tokens))
        sequence = Sequence(len(prompt), max_tokens, hashes)
        self.tokens[sequence] = tokens
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        scheduler = self.scheduler
        step = scheduler.plan()
        audit(scheduler)
        spans = [(s, scheduler.position(s), scheduler.position(s) + 1) for s in scheduler.decoding]
        spans += [(chunk.sequence, chunk.start, chunk.end) for chunk in step.chunks]
        assert spans or step.shape.copies
        assert sum(end - start for _, start, end in spans) <= scheduler.step_tokens
        assert scheduler.running <= scheduler.max_running
        read, written = set(), set()
        for sequence, start, end in spans:
            for at in range(end):
                page, prefix = (Tier.DEVICE, sequence.pages[at // BLOCK]), self.tokens[sequence]
                if at >= start:
                    self.slots[page, at % BLOCK] = prefix[: at + 1]
                assert self.slots[page, at % BLOCK] == prefix[: at + 1]
                (written if at >= start else read).add(page)
        for source, source_pages, target, target_pages in step.shape.copies:
            for old, new in zip(source_pages, target_pages, strict=True):
                assert (source, old) not in written and (target, new) not in read | written
                for at in range(BLOCK):
                    self.slots[(target, new), at] = self.slots[(source, old), at]
        self.advance(step, 1)
        return step.shape

    def advance(self, step, repeats):
        for sequence in self.scheduler.advance(step, repeats):
            assert sequence.generated == sequence.max_tokens
            self.ends[sequence] = self.scheduler.steps
        audit(self.scheduler)

    def drain(self):
        while not self.scheduler.idle:
            self.step()

    def prefill_cost(self, prompt, max_tokens=1):
        before = self.scheduler.prefilled_tokens
        sequence = self.add(prompt, max_tokens)
        self.drain()
        cost = self.scheduler.prefilled_tokens - before
        assert sequence.cached_tokens == len(prompt) - cost
        return cost


# Few symbols in long runs, so that prompts share prefixes with each other and with outputs.
prompts = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 7)), min_size=1, max_size=4).map(
    lambda runs: [token for token, length in runs for _ in range(length)]
)
requests = st.tuples(prompts, st.integers(1, 20))
shapes = st.tuples(st.integers(12, 30), st.integers(1, 24), st.integers(1, 6), st.booleans())
lower_tiers = st.tuples(*[st.sampled_from([0, 0, 1, 5, 40])] * 2)
events = st.one_of(
    st.tuples(st.just("add"), requests),
    st.tuples(st.just("add"), requests),
    st.tuples(st.just("step"), st.integers(1, 12)),
    st.tuples(st.just("cancel"), st.integers(0, 30)),
    st.tuples(st.just("clear"), st.none()),
)
examples = settings(max_examples=150)


@examples
@given(shapes, lower_tiers, st.lists(events, min_size=10, max_size=50))
def test_no_schedule_loses_a_page_or_reads_a_wrong_one(shape, lower, schedule):
    bench, cancelled = Bench(*shape, lower), set()
    scheduler = bench.scheduler
    for event, argument in schedule:
        if event == "add":
            bench.add(*argument)
        elif event == "cancel" and bench.tokens:
            sequence = list(bench.tokens)[argument % len(bench.tokens)]
            cancelled.add(sequence)
            scheduler.finish(sequence)
        elif event == "clear":
            scheduler.cache.clear()
        elif event == "step":
            for _ in range(argument):
                if not scheduler.idle:
                    bench.step()
        audit(scheduler)
    bench.drain()
    assert set(bench.ends) | cancelled == set(bench.tokens)
    scheduler.cache.clear()
    assert len(scheduler.cache.free) == scheduler.cache.capacity


@examples
@given(shapes, st.lists(st.tuples(requests, st.integers(0, 25)), min_size=3, max_size=12))
def test_skipping_ahead_equals_single_steps(shape, arrivals):
    def replay(most):
        bench = Bench(*shape)
        scheduler = bench.scheduler
        for request, gap in [*arrivals[:-1], (arrivals[-1][0], 10**6)]:
            bench.add(*request)
            until = scheduler.steps + gap
            while scheduler.steps < until and not scheduler.idle:
                step = scheduler.plan()
                bench.advance(step, min(step.shape.repeats, most, until - scheduler.steps))
        each = [
            (bench.ends[s], s.cached_tokens, scheduler.cache.peek(s.hashes)) for s in bench.ends
        ]
        return each, scheduler.prefilled_tokens, scheduler.preemptions

    assert replay(most=10**6) == replay(most=1)


def test_a_lone_decode_can_be_skipped_to_its_end():
    bench = Bench()
    bench.add([1, 2, 3], max_tokens=100)
    bench.step()
    assert bench.scheduler.plan().shape.repeats == 99


@pytest.mark.parametrize(("length", "again"), [(1, 1), (3, 3), (4, 4), (5, 1), (8, 4), (21, 1)])
def test_a_repeated_prompt_computes_its_last_block_and_extensions_still_hit(length, again):
    bench, prompt = Bench(), list(range(1, length + 1))
    assert bench.prefill_cost(prompt) == length
    assert bench.prefill_cost(prompt) == again
    assert bench.prefill_cost([*prompt, 50, 51]) == length % BLOCK + 2


def test_generated_tokens_are_cached_except_the_last_which_was_never_computed():
    bench = Bench()
    bench.prefill_cost([1] * 4, max_tokens=12)
    assert bench.prefill_cost([1] * 4 + [0] * 12 + [7]) == 5


def test_eviction_takes_the_tail_of_the_least_recently_used():
    bench = Bench(pages=9)
    first, second = [1] * 17, [2] * 17
    for prompt in (first, second, first, [3] * 9):
        bench.prefill_cost(prompt)
    assert [bench.scheduler.cache.peek(s.hashes) for s in bench.tokens] == [4, 2, 4, 2]


def test_only_computed_blocks_of_a_cancelled_prompt_hit():
    bench = Bench(step_tokens=10)
    sequence = bench.add([1] * 30)
    bench.step()
    bench.scheduler.plan()  # Planned, but never run.
    bench.scheduler.finish(sequence)
    assert bench.prefill_cost([1] * 30) == 22


def test_decoding_goes_on_during_a_long_prefill():
    bench = Bench(step_tokens=8)
    short = bench.add([1], max_tokens=5)
    bench.add([2] * 100)
    bench.drain()
    assert bench.ends[short] == 5


def test_the_newest_sequence_is_preempted_and_still_finishes():
    bench = Bench(pages=6)
    older, newer = bench.add([1] * 4, max_tokens=20), bench.add([2] * 4, max_tokens=20)
    bench.drain()
    assert bench.scheduler.preemptions == 1
    assert bench.ends[older] == 20 < bench.ends[newer]


def test_a_sequence_that_could_never_fit_is_refused():
    with pytest.raises(ValueError, match="cannot fit"):
        Bench(pages=2).add([1] * 8, max_tokens=2)
