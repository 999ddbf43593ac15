"""Hit rates with and without events from vLLM's own cache manager. Skipped without vLLM.

Run it with -s for the figures. No model runs: each engine is a mock server round that manager.
"""

import asyncio
import contextlib
from itertools import count
from random import Random

import msgspec
import pytest
from xxhash import xxh3_128_digest

from router.fleet.subscriber import Subscriber
from router.tokenizer.model import ModelTokenizer
from tests.mocks import gateway, usage
from tests.publisher import Publisher
from tests.router.callers import smollm, words_of
from tests.router.fleet.test_engines import publishing_vllm
from tests.router.index.test_events import View
from tests.support import MODEL, eventually, free_port

pytest.importorskip("vllm")

WORKERS, SESSIONS, AT_ONCE, REQUESTS, SEEDS = 4, 72, 4, 1000, 3
CACHE_TOKENS = 48_000
STEP_TOKENS = 2048
OUTPUT_TOKENS = 40
LAYOUTS = {
    "full": (16, [None]),
    "gemma-3": (16, [1024] * 5 + [None]),
    "gpt-oss": (16, [128, None]),
    "qwen-3.5": (528, ["mamba"] * 3 + [None]),
    "window only": (16, [1024]),
}
"""The block size, and each group's window."""
WRONG = {
    "longer": lambda tokens: [*tokens[:40], 5, 6, 7, *tokens[40:]],
    "same length": lambda tokens: [*tokens[:40], 5, *tokens[41:]],
    "twice as long": lambda tokens: [each for token in tokens for each in (token, 5)],
}
"""What another template might make of the gateway's tokens."""


def digest(block):
    return xxh3_128_digest(msgspec.msgpack.encode(block))


class Cache:
    """One engine's KV cache, which serves a request at a time."""

    def __init__(self, layout):
        import torch
        from vllm.v1 import kv_cache_interface as kv
        from vllm.v1.core.kv_cache_manager import KVCacheManager
        from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash

        def spec(window):
            if window == "mamba":
                state = {"shapes": ((1, 1),), "dtypes": (torch.float32,)}
                return kv.MambaSpec(block_size=size, mamba_cache_mode="align", **state)
            shape = {"block_size": size, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
            if window:
                return kv.SlidingWindowSpec(sliding_window=window, **shape)
            return kv.FullAttentionSpec(**shape)

        init_none_hash(digest)
        size, windows = LAYOUTS[layout]
        groups = [kv.KVCacheGroupSpec([str(n)], spec(each)) for n, each in enumerate(windows)]
        config = kv.KVCacheConfig(CACHE_TOKENS // size * len(groups), [], groups)
        self.manager = KVCacheManager(config, 32_768, size, size, enable_kv_cache_events=True)
        self.size, self._hasher, self._ids = size, get_request_block_hasher(size, digest), count()

    def serve(self, tokens):
        from vllm import SamplingParams
        from vllm.v1.request import Request

        manager, length = self.manager, len(tokens)
        request = Request(
            str(next(self._ids)), tokens, SamplingParams(), None, block_hasher=self._hasher
        )
        blocks, hit, request.shared_prefix_boundary = manager.get_computed_blocks(request)
        aligned = STEP_TOKENS // self.size * self.size
        # As vLLM's scheduler does, it stops where a recurrent state is worth keeping.
        stops = {*range(hit, length, aligned), request.shared_prefix_boundary, length}
        stops.add((length - 1) // self.size * self.size)
        found = (hit, blocks)
        for stop in sorted(stop for stop in stops if stop > hit):
            manager.new_step_starts()
            assert manager.allocate_slots(
                request, stop - max(request.num_computed_tokens, hit), *found
            )
            request.num_computed_tokens, found = stop, ()
        manager.new_step_starts()
        request.append_output_token_ids([9] * OUTPUT_TOKENS)
        assert manager.allocate_slots(request, OUTPUT_TOKENS)
        request.num_computed_tokens += OUTPUT_TOKENS
        manager.free(request)
        return hit, msgspec.to_builtins(manager.take_events())


@contextlib.asynccontextmanager
async def engine(layout, events, retokenize, root):
    async def behaviour(request, body):
        tokens = list(smollm().chat_token_ids(body))
        tokens = retokenize(tokens) if len(body["messages"]) > 1 else tokens  # Not the warm-up.
        hit, news = cache.serve(tokens)
        if news:
            await publisher.send(*news)
        await asyncio.sleep((len(tokens) - hit) * 2e-6)
        worker.usage = usage(len(tokens), hit, OUTPUT_TOKENS)
        return await worker.answer(request, body)

    cache = Cache(layout)
    async with Publisher() as publisher, publishing_vllm(publisher, root) as worker:
        sizes = f'block_size="{cache.size}",kv_cache_size_tokens="{CACHE_TOKENS}"'
        worker.pages["/metrics"] = f"vllm:cache_config_info{{{sizes}}} 1.0\n"
        worker.behaviour = behaviour
        if not events:
            worker.pages["/kv_event_sources"] = {}
        yield worker


async def hit_rate(seed, layout, events, retokenize=list, root=MODEL):
    """Sessions of up to 12 turns, on four system prompts, that outgrow the caches."""
    rng, words, totals = Random(seed), list(words_of(smollm().hf)), [0, 0]

    def message(role, tokens):
        return {"role": role, "content": "".join(rng.choices(words, k=tokens))}

    def session():
        messages = [rng.choice(systems), message("user", rng.randint(300, 1500))]
        for _ in range(rng.randint(3, 12)):
            yield {"model": "mock", "messages": list(messages)}
            messages += [message("assistant", OUTPUT_TOKENS), message("user", rng.randint(50, 400))]

    async def client():
        for number, body in work:
            counts = (await front.post(body)).json()["usage"]
            if number >= REQUESTS // 4:
                totals[0] += counts["prompt_tokens_details"]["cached_tokens"]
                totals[1] += counts["prompt_tokens"]

    systems = [message("system", 600) for _ in range(4)]
    sessions, bodies = [session() for _ in range(SESSIONS)], []
    while len(bodies) < REQUESTS:
        if body := next(sessions[place := rng.randrange(SESSIONS)], None):
            bodies.append(body)
        else:
            sessions[place] = session()
    work = enumerate(bodies)
    async with contextlib.AsyncExitStack() as stack:
        starting = (engine(layout, events, retokenize, root) for _ in range(WORKERS))
        workers = [await stack.enter_async_context(each) for each in starting]
        async with gateway(*workers, health={"interval": 1}) as front:
            await asyncio.sleep(0.5)
            await asyncio.gather(*(client() for _ in range(AT_ONCE)))
    return totals[0] / totals[1]


async def mean(name, *arguments):
    rates = [await hit_rate(seed, *arguments) for seed in range(SEEDS)]
    print(f"\n{name}: {sum(rates) / SEEDS:.1%} of", *(f"{rate:.1%}" for rate in rates))
    return sum(rates) / SEEDS


@pytest.fixture(autouse=True)
def one_tokenizer(monkeypatch):
    tokenizer = smollm()
    monkeypatch.setattr(ModelTokenizer, "load", lambda name, _: {MODEL: tokenizer}[name])


NOISE = 0.015


@pytest.mark.timeout(900)
@pytest.mark.parametrize("layout", LAYOUTS)
async def test_events_do_no_harm_on_any_layout(layout):
    assert await mean("events", layout, True) > await mean("none", layout, False) - NOISE


@pytest.mark.timeout(900)
@pytest.mark.parametrize("wrong", WRONG)
async def test_a_wrong_template_does_no_harm(wrong):
    followed = await mean("events", "full", True, WRONG[wrong])
    assert followed > await mean("none", "full", False, WRONG[wrong]) - NOISE
    assert followed > await mean("no tokenizer", "full", False, WRONG[wrong], "absent") - NOISE


async def test_a_long_replay_from_vllms_own_publisher_is_whole():
    from vllm.distributed.kv_events import BlockStored, KVEventBatch, ZmqEventPublisher

    view, (live, replay) = View(), (f"tcp://127.0.0.1:{free_port()}" for _ in range(2))
    view.shelf.capacity, batches = 10**6, 9000
    publisher = ZmqEventPublisher(0, live, replay)
    for name in range(batches):
        event = BlockStored([name], None, [name] * 200, 200, None, "GPU", None)
        publisher.publish(KVEventBatch(name, [event]))
    await asyncio.sleep(2)
    task = asyncio.create_task(Subscriber(view.mirror, "127.0.0.1", live, replay).run())
    try:
        await eventually(lambda: view.held([batches - 1] * 200), 60)
    finally:
        task.cancel()
        publisher.shutdown()
    assert view.shelf.exact and view.shelf.size == batches * 100
