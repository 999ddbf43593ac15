"""Tiers, order, pins and windows on tiny models: the same logits, and exact savings."""

import asyncio
import os
import random

import pytest

from benchmark.simulator.clock import VirtualClock
from benchmark.simulator.worker import SimulatedWorker, Task
from router.tokenizer.blocks import BlockHasher, pack_tokens
from tests.worker.rig import BLOCK, Rig, prompt
from tests.worker.support import audit, save_tiny_model
from worker.api.pins import pinning
from worker.kv.tiers import Tier
from worker.runners.emulated.timing import Profile


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Llama attends to everything. Every layer of this Mistral has a window of 9."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("llama", "mistral")}
    return {name: (folder, save_tiny_model(folder, name)) for name, folder in folders.items()}


async def hits(rig, *prompts):
    return [(await rig.check([tokens], tokens=1))[0].cached_tokens for tokens in prompts]


async def random_client(rig, chance, history):
    for _ in range(10):
        start = chance.choice(history)[: chance.randint(8, 32)]
        tokens, kind = [*start, *prompt(chance.randint(1, 6), chance.random())], chance.random()
        if kind < 0.2:
            with rig.job([tokens]):
                await rig.check([[7]], tokens=chance.randint(1, 3))
        elif kind < 0.35 and not rig.engine.pins.by_id:
            with pinning(rig.engine, tokens[:12], "") as pin:
                await rig.check([tokens[:12]], tokens=1)
            assert pin.locked
            await rig.check([tokens])
            rig.engine.unpin(pin.id)
        else:
            (generation,) = await rig.check([tokens], tokens=chance.randint(1, 10))
            history.append(generation.tokens)


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize(
    ("host", "disk", "order"),
    [
        (0, 0, "prefix"),
        (64, 0, "arrival"),
        (200, 0, "prefix"),
        (0, 120, "arrival"),
        (24, 160, "prefix"),
    ],
)
async def test_no_schedule_changes_a_logit_or_loses_a_page(
    models, tmp_path, name, host, disk, order
):
    chance = random.Random(f"{name} {host} {disk} {order}")
    tiers = {"host_cache_tokens": host, "disk_cache_tokens": disk, "disk_cache_folder": tmp_path}
    rig = Rig(
        *models[name], cache_tokens=64, step_tokens=chance.randint(8, 40), order=order, **tiers
    )
    plan = rig.scheduler.plan

    def audited_plan():
        step = plan()
        audit(rig.scheduler)
        return step

    rig.scheduler.plan = audited_plan
    history = [prompt(32, seed) for seed in range(4)]
    async with rig.running():
        await asyncio.gather(*(random_client(rig, chance, history) for _ in range(3)))
    assert bool(rig.engine.tiers.loaded_pages) == bool(host or disk)
    rig.engine.reset_cache()
    assert all(len(cache.free) == cache.capacity for cache in rig.engine.tiers.caches.values())


@pytest.mark.parametrize(
    ("host", "disk", "hit"), [(0, 0, 0), (160, 0, 32), (0, 160, 32), (32, 160, 32)]
)
async def test_evicted_prompts_come_back(models, tmp_path, host, disk, hit):
    tiers = {"host_cache_tokens": host, "disk_cache_tokens": disk, "disk_cache_folder": tmp_path}
    prompts = [prompt(33, seed) for seed in range(4)]
    async with Rig(*models["llama"], cache_tokens=36, **tiers).running() as rig:
        assert await hits(rig, *prompts, *prompts) == [0] * 4 + [hit] * 4
        assert rig.scheduler.prefilled_tokens == 8 * 33 - 4 * hit
        assert not os.listdir(tmp_path)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("name", ["llama", "mistral"])
async def test_a_disk_that_keeps_failing_costs_hits_and_fails_no_request(
    models, tmp_path, name, overlap
):
    tiers = {"disk_cache_tokens": 400, "disk_cache_folder": tmp_path}
    async with Rig(*models[name], overlap, cache_tokens=36, **tiers).running() as rig:
        prompts = [prompt(33, seed) for seed in range(4)]
        assert await hits(rig, *prompts, prompts[0]) == [0, 0, 0, 0, 32]

        def fail(_):
            raise OSError("no space left")

        rig.runner.stores.copy = fail
        assert (await hits(rig, *prompts[1:], *prompts))[-4:] == [0, 0, 0, 0]
        del rig.runner.stores.copy
        assert (await hits(rig, *prompts, *prompts))[-1] == 32


@pytest.mark.parametrize(("order", "prefilled"), [("prefix", 2 * 40 + 6 * 3), ("arrival", 6 * 43)])
async def test_requests_that_wait_together_compute_a_prefix_once(models, order, prefilled):
    prompts = [prompt(40, index % 2) + prompt(3, 10 + index) for index in range(6)]
    async with Rig(*models["llama"], order=order).running() as rig:
        await rig.check(prompts)
        assert rig.scheduler.prefilled_tokens == prefilled


@pytest.mark.parametrize("name", ["llama", "mistral"])
async def test_a_pin_survives_eviction(models, name):
    async with Rig(*models[name], cache_tokens=96).running() as rig:
        pin = rig.engine.pin(prompt(24), "")
        others = [prompt(60, seed) for seed in (1, 2, 3)]
        assert await hits(rig, prompt(24), *others, prompt(30)) == [0, 0, 0, 0, 24]
        rig.engine.unpin(pin.id)
        assert await hits(rig, *others, prompt(30)) == [0, 0, 0, 0]


async def test_a_window_frees_what_it_has_passed_and_reuses_what_remains(models):
    async with Rig(*models["mistral"], cache_tokens=64).running() as rig:
        first, _ = await rig.check([prompt(5), prompt(5, 1)], tokens=56)
        assert rig.scheduler.preemptions == 0  # Kept whole, the two would need 120 tokens.
        assert await hits(rig, first.tokens, first.tokens[:13]) == [60, 0]


@pytest.mark.parametrize(("name", "flag"), [("mistral", None), ("llama", 8)])
async def test_sinks_stay_beside_the_window(models, name, flag):
    async def answer(**options):
        async with Rig(
            *models[name], sliding_window=flag, sink_tokens=3, **options
        ).running() as rig:
            jobs = [rig.job([prompt(30, seed)], 20, temperature=0) for seed in (0, 1, 0)]
            for job in jobs:
                with job:
                    while job.unfinished:
                        await job.next_deltas()
            return [job.generations[0] for job in jobs]

    roomy, tight = await answer(), await answer(cache_tokens=52, host_cache_tokens=200)
    assert [g.tokens for g in tight] == [g.tokens for g in roomy]
    assert tight[0].tokens == tight[2].tokens
    assert tight[2].cached_tokens == roomy[2].cached_tokens == 28


def test_a_simulated_worker_pays_for_copies_and_not_for_computing():
    clock, hasher = VirtualClock(), BlockHasher(BLOCK)
    profile = Profile(cache_tokens=404, host_tokens=2000)
    worker = SimulatedWorker("worker", profile, BLOCK, clock)
    ends = []
    for start, token in enumerate([1, 2, 1]):
        hashes = hasher.chain(hasher.root(), pack_tokens([token] * 401))
        task = Task(401, 1, hashes, on_first_token=None, on_end=lambda: ends.append(clock.now))
        clock.call_at(start, worker.submit, task)
    clock.run(until=3)
    saving_and_loading = 2 * 400 * profile.host_load_token
    expected = saving_and_loading + profile.step + profile.prefill_time(400, 401)
    assert ends[2] - 2 == pytest.approx(expected)
    assert worker.scheduler.tiers.lower[Tier.HOST].capacity * BLOCK == 2000
