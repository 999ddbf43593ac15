"""From an engine's cache events to the tree."""

import asyncio
import contextlib
import time
from itertools import product
from random import Random

import msgspec
import pytest

from router.fleet.subscriber import Subscriber
from router.index.mirror import Mirror
from router.index.rehash import TokenRehasher
from router.protocol.events import decode_batch, encode_batch
from router.replication.changes import decode_changes
from router.replication.shared_tree import SharedTree
from router.tokenizer.blocks import BlockHasher, pack_tokens
from tests.publisher import Publisher, batch, removed, stored
from tests.router.index.test_tree import audit
from tests.support import eventually, free_port
from worker.engine.scheduler import build_scheduler
from worker.kv.events import watch
from worker.kv.sequence import Sequence
from worker.settings import WorkerOptions

HASHER = BlockHasher(2)
A, B, C = [1, 2, 3, 4], [5, 6, 7, 8], [1, 2, 9, 9]
"""An engine's blocks are two of ours, and A and C begin alike."""


def hashes(tokens, model="base", salt=""):
    return HASHER.chain(HASHER.root(model, salt), pack_tokens(tokens))


class View:
    def __init__(self):
        self.tree = SharedTree(1000)
        self.shelf = self.tree.shelf("w")
        self.mirror = Mirror(
            self.tree, self.shelf, 2, TokenRehasher(HASHER, "base"), time.monotonic
        )

    def hear(self, *events):
        self.mirror.apply(decode_batch(batch(*events)))
        audit(self.tree)

    def held(self, tokens, **namespace):
        """In the engine's blocks."""
        return self.tree.match(hashes(tokens, **namespace)).get(self.shelf, 0) // 2

    @contextlib.asynccontextmanager
    async def following(self, engine, replay=True):
        addresses = engine.endpoint, engine.replay_endpoint if replay else None
        task = asyncio.create_task(Subscriber(self.mirror, "127.0.0.1", *addresses).run())
        try:
            await engine.subscribed()
            await eventually(lambda: engine.replays or not replay)
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])


@pytest.fixture
def view():
    return View()


@pytest.mark.parametrize("names", [(2**64 - 1, 7), (-5, -(2**63)), (b"a" * 32, b"b" * 32)])
def test_blocks_are_stored_removed_and_cleared(view, names):
    view.hear(stored(names[:1], A), stored(names[1:], B, names[0]))
    assert view.held(A + B) == 2
    view.hear({"type": "Novel", "size": 1}, removed(names[1]))
    assert view.held(A + B) == 1
    view.hear({"type": "AllBlocksCleared"})
    assert view.shelf.size == 0


def test_a_block_that_begins_like_an_evicted_one_stays(view):
    view.hear(stored([1], A), stored([2], C), removed(1))
    assert (view.held(A), view.held(C)) == (0, 1)


@pytest.mark.parametrize("copy", [stored([1], A), stored([1], [], medium="CPU")])
def test_a_block_is_held_until_its_last_copy_goes(view, copy):
    view.hear(stored([1], A, medium="GPU"), copy, removed(1, medium="GPU"))
    view.hear(removed(1, group_idx=1))
    assert view.held(A) == 1
    view.hear(removed(1, medium=copy.get("medium", "GPU")))
    assert view.held(A) == 0


@pytest.mark.parametrize("seed", range(10))
def test_every_gateway_knows_which_blocks_are_below_the_device(view, seed):
    """Against the real worker's tiers, whose every change is an event."""
    rng, other = Random(seed), View()
    options = WorkerOptions(model="m", block_size=4)
    scheduler, tokens, events = build_scheduler(options, 24, host_tokens=48), {}, []
    watch(scheduler.tables, events.append, lambda writer, a, b: (tokens[writer][a:b], ""))
    prompts = [[*a, *b, *c] for a, b, c in product((A, B), repeat=3)]
    own_hashes = {tuple(p): BlockHasher(4).chain(b"root", pack_tokens(p)) for p in prompts}
    view.mirror.begin()
    for now in range(60):
        prompt = rng.choice(prompts)
        sequence = Sequence(len(prompt) + 1, 1, own_hashes[tuple(prompt)])
        tokens[sequence] = prompt
        scheduler.add(sequence)
        while step := scheduler.plan():
            scheduler.advance(step)
        view.mirror.apply(decode_batch(encode_batch(events, now)))
        events.clear()
        view.tree.post_confirmed()
        for change in decode_changes(msgspec.msgpack.encode(view.tree.outbox)):
            other.tree.apply("leader", change, now)
        view.tree.outbox.clear()
        for each, (prompt, own) in product((view, other), own_hashes.items()):
            audit(each.tree)
            held, on_device = scheduler.tiers.peek(own), scheduler.cache.peek(own)
            below = each.tree.below_device(each.shelf, hashes(prompt)) // 2
            assert (each.held(prompt), below) == (held, held - on_device)
    assert scheduler.tiers.loaded_pages


def test_a_tier_larger_than_the_described_cache_is_kept(view):
    view.shelf.capacity = 2
    view.mirror.begin()
    for name in range(20):
        view.hear(stored([name], [name] * 4, medium="CPU"))
    assert all(view.held([name] * 4) for name in range(20))


@pytest.mark.parametrize(
    ("fields", "namespace"),
    [
        ({"extra_keys": [["s"], None]}, {"salt": "s"}),
        ({"cache_salt": "s"}, {"salt": "s"}),
        ({"lora_name": "l", "extra_keys": [["l"], ["l"]]}, {"model": "l"}),
        ({"lora_name": "l", "extra_keys": [["l", "s"], ["l"]]}, {"model": "l", "salt": "s"}),
    ],
)
def test_salts_and_adapters_have_prefixes_of_their_own(view, fields, namespace):
    view.hear(stored([1, 2], A + B, **fields))
    assert (view.held(A + B, **namespace), view.held(A + B)) == (2, 0)


@pytest.mark.parametrize(
    ("event", "blocks"),
    [
        (stored([1, 2], A + B, extra_keys=[None, [["image", 0]]]), 1),
        (stored([1, 2], [[token, 0] for token in A + B]), 2),
        (stored([1, 2], A + B, lora_id=3), 0),
        (stored([2], A + B) | {"block_size": 4}, 0),
        (stored([1, 2], A + B, parent=99), 0),
    ],
    ids=["media", "token pairs", "unnamed adapter", "sliding window", "unknown parent"],
)
def test_only_blocks_that_can_be_named_are_stored(view, event, blocks):
    view.hear(event)
    assert view.held(A + B) == blocks


def test_an_eviction_spares_only_what_a_request_will_compute_again(view):
    view.hear(stored([1, 2], A + B))
    lock = view.tree.lock(view.shelf, hashes(A), 0)
    view.hear(removed(2), removed(1))
    view.tree.unlock(lock, 0, 0)
    assert view.held(A + B) == 1


class PlainEngine:
    """A set of prefixes, which evicts any that has no longer one."""

    def __init__(self, rng):
        self.rng, self.blocks = rng, set()

    def held(self, prompt):
        return sum(prompt[:end] in self.blocks for end in range(4, len(prompt) + 1, 4))

    def serve(self, prompt):
        known, events = prompt[: self.held(prompt) * 4], []
        if new := [prompt[:end] for end in range(len(known) + 4, len(prompt) + 1, 4)]:
            self.blocks.update(new)
            events.append(stored(new, prompt[len(known) : len(new[-1])], known or None))
        while len(self.blocks) > 8:
            leaf = self.rng.choice(sorted(self.blocks - {block[:-4] for block in self.blocks}))
            self.blocks.remove(leaf)
            events.append(removed(leaf))
        return events


@pytest.mark.parametrize("seed", range(10))
def test_the_tree_and_another_gateways_copy_equal_the_engines_cache(view, seed):
    rng, other = Random(seed), View()
    engine = PlainEngine(rng)
    prompts = [bytes(a + b + c) for a, b, c in product((A, B, C), repeat=3)]
    for now in range(150):
        prompt = rng.choice(prompts)[: rng.randint(1, 12)]
        if rng.random() < 0.7:  # The rest goes round the gateway.
            view.tree.unlock(view.tree.lock(view.shelf, hashes(list(prompt)), now), 0, now)
        view.hear(*engine.serve(prompt))
        expected = [engine.held(prompt) for prompt in prompts]
        assert [view.held(list(prompt)) for prompt in prompts] == expected
        if rng.random() < 0.3:
            view.tree.post_confirmed()
            while view.tree.outbox:
                other.tree.apply("leader", view.tree.outbox.pop(0), now)
            assert [other.held(list(prompt)) for prompt in prompts] == expected


@pytest.mark.parametrize("topic_in_replay", [True, False])
async def test_a_late_start_and_a_gap_are_replayed_once(view, topic_in_replay):
    async with Publisher(topic_in_replay) as engine:
        engine.lose(stored([1], A))
        async with view.following(engine):
            await engine.deliver(0)
            engine.lose(removed(1), stored([2], B))
            await engine.send(stored([3], C, parent=2))
            await eventually(lambda: view.held(B + C) == 2)
    assert view.shelf.exact and not view.held(A)


async def test_a_gap_without_replay_makes_the_view_approximate_until_a_clearing(view, caplog):
    async with Publisher() as engine, view.following(engine, replay=False):
        await engine.send(stored([1], A))
        await eventually(lambda: view.shelf.exact)
        engine.lose(removed(1))
        await engine.send(stored([2], B))
        await eventually(lambda: view.held(B))
        assert not view.shelf.exact and "events 1 to 1 cannot be had" in caplog.text
        await engine.send({"type": "AllBlocksCleared"})
        await eventually(lambda: view.shelf.exact and not view.shelf.size)


async def test_a_restart_empties_the_view_even_straight_after_a_replay(view):
    async with Publisher() as engine:
        engine.lose(stored([1], A))
        async with view.following(engine):
            await eventually(lambda: view.held(A))
            engine.history.clear()
            await engine.send(stored([1], B))
            await eventually(lambda: view.held(B))
    assert view.shelf.exact and not view.held(A)


async def test_an_engine_that_dials_is_heard_and_a_malformed_event_is_survived(view, caplog):
    engine = Publisher(dials=f"tcp://127.0.0.1:{free_port()}")
    async with engine, view.following(engine):
        await engine.send({"type": "BlockStored"})
        await engine.send(stored([1], A))
        await eventually(lambda: view.held(A))
    assert not view.shelf.exact and "unknown form" in caplog.text


def test_a_hybrid_model_is_followed_by_its_full_attention_layers(view):
    window, full = (
        {"kv_cache_spec_kind": "sliding_window"},
        {"kv_cache_spec_kind": "full_attention"},
    )
    view.mirror.begin()
    view.hear(stored([1], A, group_idx=0, **window))
    assert not view.shelf.exact  # So far it could be a model with nothing but windows.
    view.hear(stored([2], B, 1, group_idx=0, **window), stored([1, 2], A + B, group_idx=5, **full))
    view.hear(removed(1, 2, group_idx=0))
    assert view.shelf.exact and view.held(A + B) == 2
    view.hear(removed(2, group_idx=5))
    assert view.held(A + B) == 1


async def test_a_replay_with_holes_is_asked_for_again(view):
    async with Publisher(burst=7) as engine:
        for name in range(30):
            engine.lose(stored([name], [name] * 4))
        async with view.following(engine):
            await eventually(lambda: view.held([29] * 4))
    assert view.shelf.exact and all(view.held([name] * 4) for name in range(30))


def test_a_view_that_missed_a_system_prompt_is_exact_again_once_the_cache_has_turned_over(view):
    engine, system = PlainEngine(Random(0)), bytes(A + B)
    engine.serve(system)
    view.shelf.capacity = 16
    view.mirror.lose_track()
    prompts = [system + bytes([number] * 8) for number in range(20)]
    for now, prompt in enumerate(prompts):
        lock = view.tree.lock(view.shelf, hashes(list(prompt)), now)
        computed, *evicted = engine.serve(prompt)
        view.hear(computed)
        view.tree.unlock(lock, 0, now)
        view.hear(*evicted)
        assert now > 3 or not view.shelf.exact
    assert view.shelf.exact
    assert [view.held(list(each)) for each in prompts] == [engine.held(each) for each in prompts]
