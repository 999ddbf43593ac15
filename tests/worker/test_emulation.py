import asyncio
import contextlib
import selectors

import httpx
import pytest

from router.tokenizer.blocks import pack_tokens
from router.tokenizer.model import ModelTokenizer
from tests.support import MODEL, serving
from tests.worker.support import NO_TEXT
from worker.api.emulation import emulated_apps
from worker.api.group import GenerationGroup
from worker.api.parameters import Parameters
from worker.engine.loop import Engine
from worker.engine.scheduler import Scheduler
from worker.kv.cache import PrefixCache
from worker.kv.hashing import PageHasher
from worker.kv.sequence import Sequence
from worker.kv.tables import PageTables
from worker.kv.tiers import Tiers
from worker.runners.emulated.runner import EmulatedRunner
from worker.runners.emulated.timing import Profile
from worker.settings import WorkerOptions

PROFILE = Profile(video_tokens=320)
LATE = 0.002


class LateLoop(asyncio.SelectorEventLoop):
    """An event loop on a virtual clock, whose every timer fires late."""

    def __init__(self):
        self.now = 0.0
        selector = selectors.SelectSelector()
        selector.select = self._pass_time
        super().__init__(selector)

    def time(self):
        return self.now

    def _pass_time(self, timeout):
        self.now += timeout + LATE if timeout else 0
        return []


def emulate(requests):
    """For each (arrival, prompt tokens, output tokens): when it came, then each chunk's time."""

    async def ask(engine, index, arrival, prompt, output):
        await asyncio.sleep(arrival)
        times = [engine.clock()]
        job = GenerationGroup(
            engine, NO_TEXT, Parameters(max_tokens=output), [[index] * prompt], times[0]
        )
        with job:
            text = ""
            while job.unfinished:
                text += "".join(delta.text for delta in await job.next_deltas())
                times.append(engine.clock())
        assert len(text) == output
        return times

    async def main():
        clock = asyncio.get_running_loop().time
        options = WorkerOptions(model="m", step_tokens=PROFILE.step_tokens)
        engine = Engine(EmulatedRunner(PROFILE, [1, 2], 100, clock), options, clock)
        task = asyncio.create_task(engine.run())
        times = await asyncio.gather(*(ask(engine, i, *each) for i, each in enumerate(requests)))
        task.cancel()
        return times

    with asyncio.Runner(loop_factory=LateLoop) as runner:
        return runner.run(main())


def step_by_step(requests):
    """The times of each request's first and last token, with no steps skipped and no timers."""
    scheduler = Scheduler(PageTables(Tiers(PrefixCache(20_000)), 16), PROFILE.step_tokens, 64)
    sequences = [Sequence(prompt, output, b"") for _, prompt, output in requests]
    due = [(request[0], sequence) for request, sequence in zip(requests, sequences, strict=True)]
    now, first, last = 0.0, {}, {}
    while due or not scheduler.idle:
        now = max(now, due[0][0]) if scheduler.idle else now
        while due and due[0][0] <= now:
            scheduler.add(due.pop(0)[1])
        step = scheduler.plan()
        now += PROFILE.decode_time(len(scheduler.decoding), scheduler.decode_context)
        now += sum(PROFILE.prefill_time(chunk.start, chunk.end) for chunk in step.chunks)
        first |= {c.sequence: now for c in step.chunks if c.end == c.sequence.length}
        last |= dict.fromkeys(scheduler.advance(step), now)
    return [(first[sequence], last[sequence]) for sequence in sequences]


def test_first_and_last_tokens_keep_to_the_profile_though_every_timer_is_late():
    requests = [(0, 20_000, 2000), (1.51, 300, 40), (3.333, 9000, 500), (4, 50, 1), (60, 64, 300)]
    emulated = emulate(requests)
    came = [(times[0], *rest) for times, (_, *rest) in zip(emulated, requests, strict=True)]
    for times, (first, last) in zip(emulated, step_by_step(came), strict=True):
        assert times[1] == pytest.approx(first + LATE / 2, abs=LATE)
        assert times[-1] == pytest.approx(last + LATE / 2, abs=LATE)


def test_tokens_between_the_first_and_the_last_are_bundled():
    ((_, *chunks),) = emulate([(0, 100, 1000)])
    assert (chunks[-1] - chunks[0]) / len(chunks) == pytest.approx(0.05, abs=0.01)


@pytest.mark.parametrize("block_size", [16, 7])
def test_a_prompt_has_the_same_hashes_however_much_of_it_was_seen(block_size):
    hasher = PageHasher(block_size)
    for length in (700, 3000, 3001, 1500):
        tokens = pack_tokens(range(length))
        assert hasher.of_prompt(tokens, "salt") == hasher.chain(hasher.root("salt"), tokens)


@pytest.fixture(scope="module")
def tokenizer():
    return ModelTokenizer.load(MODEL)


@contextlib.asynccontextmanager
async def connected(tokenizer, **options):
    (app,) = emulated_apps(WorkerOptions(model=MODEL, **options), PROFILE.faster(100), tokenizer)
    async with serving(app) as url, httpx.AsyncClient(base_url=url) as http:
        yield http


async def chat(http, *contents, **fields):
    roles = ["user", "assistant", "user"]
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    answer = await http.post("/v1/chat/completions", json={"messages": messages, **fields})
    return answer.json()


def text_of(answer):
    return answer["choices"][0]["message"]["content"]


async def test_a_next_turn_finds_the_answer_cached(tokenizer):
    async with connected(tokenizer, block_size=1) as http:
        first = await chat(http, "Hello")
        second = await chat(http, "Hello", text_of(first), "Go on", max_tokens=1)
    assert first["usage"]["completion_tokens"] == len(text_of(first).split()) == 256
    assert second["usage"]["prefix_cached_tokens"] == first["usage"]["total_tokens"] - 1


async def test_a_stop_string_ends_an_answer_inside_a_bundle(tokenizer):
    async with connected(tokenizer) as http:
        words = text_of(await chat(http, "Hello")).split()
        stopped = await chat(http, "Hello", stop=f" {words[20]} {words[21]}")
    assert text_of(stopped).split() == words[:20]
    assert stopped["usage"]["completion_tokens"] == 22


@pytest.mark.parametrize(("kind", "price"), [("video_url", 320), ("image_url", 20)])
async def test_media_is_priced_and_cached_by_its_identity(tokenizer, kind, price):
    async def usage(name):
        part = {"type": kind, kind: {"url": f"data:;base64,{name}"}}
        return (await chat(http, [part], max_tokens=1))["usage"]

    async with connected(tokenizer, block_size=1) as http:
        bare = (await chat(http, "", max_tokens=1))["usage"]["prompt_tokens"]
        first, other, again = [await usage(name) for name in ("AAAA", "BBBB", "AAAA")]
        refused = await chat(http, [{"type": kind}])
    assert first["prompt_tokens"] == bare + price
    assert other["prefix_cached_tokens"] < bare
    assert again["prefix_cached_tokens"] == bare + price - 1
    assert refused["error"]["param"] == "messages"


@pytest.mark.parametrize(
    ("options", "sizes"), [({}, (440_000, 131_072)), ({"cache_tokens": 1000}, (992, 992))]
)
async def test_sizes_are_the_profiles_unless_given(tokenizer, options, sizes):
    async with connected(tokenizer, **options) as http:
        info = (await http.get("/info")).json()
        longest = {"prompt": [5] * (sizes[1] - 1), "max_tokens": 1}
        assert (await http.post("/v1/completions", json=longest)).status_code == 200
    assert (info["cache_tokens"], info["context_tokens"]) == sizes
