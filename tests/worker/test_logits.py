"""The engine's float32 logits against plain transformers, at every generated position."""

import asyncio

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from router.protocol.errors import ApiError
from tests.support import MODEL, eventually
from tests.worker.rig import BLOCK, Rig, prompt
from tests.worker.support import save_tiny_model
from worker.runners.torch.loading import ARCHITECTURES
from worker.runners.torch.runner import TorchRunner
from worker.settings import WorkerOptions


@pytest.fixture(scope="module", params=ARCHITECTURES)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_tiny_model(folder, request.param)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny_model(folder, "llama")


async def test_cold_then_warm_then_on_from_the_answer(model):
    async with Rig(*model).running() as rig:
        (cold,) = await rig.check([prompt(30)])
        (warm,) = await rig.check([prompt(30)])
        (turn,) = await rig.check([[*warm.tokens, *prompt(5, seed=1)]])
        assert [g.cached_tokens for g in (cold, warm, turn)] == [0, 28, 32]
        assert rig.scheduler.prefilled_tokens == 30 + 2 + 9


async def test_chunked(model):
    async with Rig(*model, step_tokens=7).running() as rig:
        await rig.check([prompt(36)])
        assert rig.scheduler.steps == 6 + 5


async def test_batched_with_prefill_beside_decode(model):
    prompts = [prompt(1), prompt(13, 1), prompt(13, 1), prompt(150, 2), prompt(40, 2)]
    async with Rig(*model, step_tokens=64).running() as rig:
        await rig.check(prompts, tokens=8)
        assert rig.scheduler.steps == 3 + 7  # The last prompt fits in step 3: it is mostly cached.


async def test_preempted(model):
    async with Rig(*model, cache_tokens=32).running() as rig:
        await rig.check([prompt(4, seed) for seed in range(4)], tokens=20)
        assert rig.scheduler.preemptions >= 2


async def test_a_trained_model():
    plain = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    async with Rig(MODEL, plain, step_tokens=16).running() as rig:
        await rig.check([prompt(21), prompt(5, 1)], tokens=3, tolerance=2e-3)
        (warm,) = await rig.check([prompt(25)], tokens=2, tolerance=2e-3)
        assert warm.cached_tokens == 20


@pytest.mark.parametrize("length", [1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK])
async def test_a_wholly_cached_prompt_and_its_extension(llama, length):
    async with Rig(*llama).running() as rig:
        sizes = (length, length, length + 3)
        hits = [(await rig.check([prompt(size)], tokens=1))[0].cached_tokens for size in sizes]
        assert hits == [0, (length - 1) // BLOCK * BLOCK, length // BLOCK * BLOCK]


async def test_the_same_block_after_another_prefix_is_no_hit(llama):
    async with Rig(*llama).running() as rig:
        await rig.check([prompt(BLOCK, 1) + prompt(9)])
        moved = await rig.check([prompt(BLOCK, 2) + prompt(9), prompt(9)])
        assert [generation.cached_tokens for generation in moved] == [0, 0]


async def test_choices_compute_their_prompt_once(llama):
    async with Rig(*llama).running() as rig:
        await rig.check([prompt(41)], n=4)
        assert rig.scheduler.prefilled_tokens == 41 + 3


async def test_a_step_that_fails_leaves_only_computed_blocks(llama):
    async with Rig(*llama, cache_tokens=48, step_tokens=10).running() as rig:
        for seed in range(8):
            doomed_step = rig.scheduler.steps + 2

            def run_out_of_memory(doomed_step=doomed_step):
                if rig.scheduler.steps == doomed_step:
                    rig.before_step = lambda: None
                    raise MemoryError

            rig.before_step = run_out_of_memory
            with pytest.raises(ApiError, match="The model failed"):
                await rig.check([prompt(35, seed)])
            (resent,) = await rig.check([prompt(35, seed)])
            assert resent.cached_tokens == 20


async def test_cancelling_between_chunks_leaves_only_computed_blocks(llama):
    async with Rig(*llama, cache_tokens=48, step_tokens=10).running() as rig:
        for seed in range(8):
            with rig.job([prompt(35, seed)]):
                while not rig.scheduler.prefilling:
                    await asyncio.sleep(0)
            (resent,) = await rig.check([prompt(35, seed)])
            assert resent.cached_tokens == 8
            await eventually(lambda: rig.scheduler.idle)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"dtype": "float8"}, "Unknown dtype"),
        ({"device": "abacus"}, "no device"),
        ({"cache_tokens": 3}, "must hold a page"),
        ({"cache_tokens": 64, "context_tokens": 65}, "at most 64"),
    ],
)
def test_impossible_options_are_named(llama, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        TorchRunner(WorkerOptions(model=str(llama[0]), **options), None)


def test_an_unchecked_architecture_is_refused(tmp_path):
    AutoConfig.for_model("gemma2").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is a gemma2 model"):
        TorchRunner(WorkerOptions(model=str(tmp_path)), None)


@pytest.mark.parametrize(
    ("architecture", "changes", "named"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma3_text", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping=5.0"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention=True"),
        ("llama", {"is_causal": False}, "is_causal=False"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 32}, "layer_types=chunked_attention"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused(tmp_path, architecture, changes, named):
    AutoConfig.for_model(architecture, **changes).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=named):
        TorchRunner(WorkerOptions(model=str(tmp_path)), None)


def test_so_is_one_that_transformers_gains_later(tmp_path, monkeypatch):
    AutoConfig.for_model("llama", novelty=2).save_pretrained(tmp_path)
    plain = LlamaConfig.to_dict
    monkeypatch.setattr(LlamaConfig, "to_dict", lambda self: {"novelty": 1} | plain(self))
    with pytest.raises(ValueError, match="novelty=2"):
        TorchRunner(WorkerOptions(model=str(tmp_path)), None)


async def test_longrope_serves_only_the_length_at_which_keys_can_be_cached(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
    rope |= {"short_factor": [1.5] * 4, "long_factor": [4.0] * 4, "factor": 32.0}
    plain = save_tiny_model(tmp_path, "llama", rope_parameters=rope)
    async with Rig(tmp_path, plain, step_tokens=8).running() as rig:
        await rig.check([prompt(26)])
        with pytest.raises(ApiError, match="32"):
            await rig.check([prompt(27)])
