"""Random schedules, with each step planned while the one before is still running."""

import asyncio
import contextlib
import random

import pytest
import torch

from router.protocol.errors import ApiError
from tests.worker.rig import Rig, prompt
from tests.worker.support import KERNEL_DEVICE, audit, save_tiny_model

POISON = 1
"""No prompt has this token by chance."""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("llama", "mistral")}
    return [(folder, save_tiny_model(folder, name)) for name, folder in folders.items()]


class Alternating:
    """A grammar under which odd and even tokens take turns, so a mask must see the latest."""

    failure = None

    def copy(self):
        return self

    def mask(self, tokens, prompt_tokens):
        return (b"\x55" if tokens[-1] % 2 else b"\xaa") * 13


async def greedy_request(rig, chance, earlier):
    """It may continue an earlier text, stop at a token, follow a grammar or be cancelled."""
    while rig.scheduler.steps < chance.randrange(40) and not rig.scheduler.idle:
        await asyncio.sleep(0)
    text = chance.choice(earlier)[: chance.randrange(30)] + prompt(
        chance.randint(1, 9), chance.random()
    )
    stops = chance.sample(range(3, 100), chance.choice([0, 12]))
    guide, leaves_after = chance.choice([None, None, Alternating()]), chance.randrange(60)
    job = rig.job([text], chance.randint(1, 20), guide, temperature=0, stop_token_ids=stops)
    (generation,) = job.generations
    with job:
        for _ in range(leaves_after):
            if job.unfinished:
                await job.next_delta()
    earlier.append(generation.tokens.tolist())
    return generation, not job.unfinished


def check_greedy(rig, generation, finished):
    answer = generation.tokens[generation.prompt_tokens :].tolist()
    for at, logits in enumerate(rig.compare(generation), generation.prompt_tokens):
        if generation.guide:
            logits[generation.tokens[at - 1] % 2 :: 2] = -torch.inf
        assert generation.tokens[at] == logits.argmax()
    assert not generation.stop_tokens & set(answer[:-1])
    assert (
        not finished or len(answer) == generation.max_tokens or answer[-1] in generation.stop_tokens
    )


@pytest.mark.parametrize("seed", range(16))
async def test_logits_and_text_are_those_of_the_plain_model(models, seed):
    chance = random.Random(seed)
    sizes = {
        "cache_tokens": chance.choice([64, 96, 400]),
        "step_tokens": chance.choice([5, 12, 40]),
    }
    sizes |= {"host_cache_tokens": chance.choice([0, 200]), "max_running": chance.choice([3, 8])}
    async with Rig(*models[seed % 2], overlap=True, **sizes).running() as rig:
        failing, earlier = seed % 4 > 1, [[]]

        def before_step():
            audit(rig.scheduler)
            if failing and chance.random() < 0.02:
                raise MemoryError

        async def client(chance):
            for _ in range(4):
                with contextlib.suppress(*[ApiError] * failing):
                    results.append(await greedy_request(rig, chance, earlier))

        rig.before_step, results = before_step, []
        await asyncio.gather(*(client(random.Random(f"{seed}/{n}")) for n in range(6)))
    assert len(results) >= (20 if failing else 24)
    for result in results:
        check_greedy(rig, *result)


@pytest.mark.parametrize("overlap", [False, True])
async def test_a_request_that_breaks_its_steps_fails_alone(models, overlap):
    async with Rig(*models[0], overlap=overlap).running() as rig:
        texts = [prompt(9, seed) for seed in range(5)]
        undisturbed = [(await rig.check([text], tokens=12))[0].tokens for text in texts]
        sample = rig.runner.sample

        async def sample_or_fail(draws):
            if any(draw.tokens[0] == POISON and len(draw.tokens) > 4 for draw in draws):
                raise RuntimeError
            await sample(draws)

        rig.runner.sample = sample_or_fail
        jobs = (rig.check([text], tokens=12) for text in [[POISON], *texts, [POISON, 7]])
        first, *others, last = await asyncio.gather(*jobs, return_exceptions=True)
        assert [error.status for error in (first, last)] == [500, 500]
        assert [generation.tokens for (generation,) in others] == undisturbed


@pytest.mark.skipif(KERNEL_DEVICE != "cuda", reason="there is no GPU")
async def test_a_step_is_queued_without_waiting_for_the_gpu(models):
    fields = {"top_p": 0.9, "min_p": 0.01, "frequency_penalty": 1, "logit_bias": {5: 1}}
    rig = Rig(*models[0], overlap=True)
    del rig.runner.model.forward  # The rig's own copies the logits to the host.
    async with rig.running():
        torch.cuda.set_sync_debug_mode("error")
        try:
            with (
                (plain := rig.job([prompt(9)], temperature=0)),
                (job := rig.job([prompt(30)], 6, Alternating(), **fields)),
            ):
                while job.unfinished:
                    await job.next_delta()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert [each.generations[0].output_tokens for each in (plain, job)] == [6, 6]
