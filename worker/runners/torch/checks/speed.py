"""Tokens a second: ours, transformers' continuous batching, and what the device allows."""

from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.utils.import_utils import is_flash_attn_2_available

from worker.engine.step import Work
from worker.runners.torch.checks.shapes import Shape
from worker.runners.torch.model import PagedModel

REPEATS = 2  # The last counts. The first compiles and warms up.
TIMED_CALLS = 10


class Speed(NamedTuple):
    prefill: float
    decode: float


def contenders(shape: Shape, module: Any) -> Iterator[tuple[str, list[Speed]]]:
    """Each has a speed for each batch. This leaves the module with transformers' attention."""
    for name, eager in (("prefixgate", False), ("prefixgate --eager", True)):
        yield name, time_steps(shape, PagedModel(shape.options(eager=eager), module, kernel=True))
    attention = "flash_attention_2" if is_flash_attn_2_available() else "sdpa"
    module.set_attn_implementation(attention)
    yield f"transformers, {attention}", _baseline(shape, module)


def table(shape: Shape, module: Any, timed: Iterable[tuple[str, list[Speed]]]) -> Iterator[str]:
    """Each speed beside its share of the device's limit, which is measured first."""
    bandwidth, rate = _bandwidth(shape), _matrix_rate(shape)
    most_prefill = _prefill_limit(shape, module, rate)
    limits = [_decode_limit(shape, module, count, bandwidth) for count in shape.batches]
    yield f"Tokens/s, and shares of {rate / 1e12:,.2f} TFLOP/s and {bandwidth / 1e9:,.0f} GB/s"
    yield f"{'':32}{'sequences':>10}{'prefill':>10}{'share':>7}{'decode':>10}{'share':>7}"
    for name, speeds in timed:
        for count, (prefill, decode), limit in zip(shape.batches, speeds, limits, strict=True):
            prefilling = f"{prefill:10,.0f}{prefill / most_prefill:7.0%}"
            yield f"{name:32}{count:10}{prefilling}{decode:10,.0f}{decode / limit:7.0%}"


def time_steps(shape: Shape, model: PagedModel) -> list[Speed]:
    return _each_batch(shape, lambda prompts: _time_ours(shape, model, prompts))


def _baseline(shape: Shape, module: Any) -> list[Speed]:
    batching = ContinuousBatchingConfig(
        max_batch_tokens=shape.step_tokens,
        allow_block_sharing=False,  # Or the repeat would find its prompts cached.
    )
    batching.auto_switch_to_flash = False  # That may download a kernel. Older versions lack it.
    page = getattr(batching, "page_size", None) or vars(batching)["block_size"]  # Its older name.
    batching.num_blocks = 2 * max(shape.batches) * shape.pages_each(page)
    with module.continuous_batching_context_manager(
        generation_config=GenerationConfig(do_sample=False, eos_token_id=-1),
        continuous_batching_config=batching,
    ) as manager:
        return _each_batch(shape, lambda prompts: _time_baseline(shape, manager, prompts))


def _bandwidth(shape: Shape) -> float:
    """Bytes read and written a second, in a copy too large for any cache."""
    size = min(2**30, 1024 * shape.hidden**2)
    source, target = torch.ones((2, size), dtype=torch.uint8, device=shape.device)
    return 2 * size / _seconds_each(lambda: target.copy_(source))


def _matrix_rate(shape: Shape) -> float:
    """Operations a second in a large matrix product."""
    side = min(8192, 4 * shape.hidden)
    left, right = torch.randn((2, side, side), dtype=shape.dtype, device=shape.device)
    return 2 * side**3 / _seconds_each(lambda: left @ right.T)


def _seconds_each(call: Callable[[], torch.Tensor]) -> float:
    call().view(-1)[0].item()  # Reading a value waits for the device.
    began = perf_counter()
    [call() for _ in range(TIMED_CALLS)][-1].view(-1)[0].item()
    return (perf_counter() - began) / TIMED_CALLS


def _prefill_limit(shape: Shape, module: Any, operations_a_second: float) -> float:
    """A token meets each weight of the layers, and on average half of its prompt's tokens."""
    weights: int = sum(parameter.numel() for parameter in module.model.layers.parameters())
    attention = shape.layers * shape.hidden * shape.prompt_tokens
    return operations_a_second / (2 * (weights + attention))


def _decode_limit(shape: Shape, module: Any, sequences: int, bytes_a_second: float) -> float:
    """A step must read the weights once, and every sequence's keys and values."""
    weights: int = sum(parameter.nbytes for parameter in module.parameters())
    if not shape.tied:
        weights -= module.get_input_embeddings().weight.nbytes  # Only a few rows are read.
    head_bytes = shape.hidden // shape.heads * shape.dtype.itemsize
    tokens = sequences * (shape.prompt_tokens + shape.answer_tokens / 2)
    cache = tokens * shape.layers * 2 * shape.key_heads * head_bytes
    return sequences * bytes_a_second / (weights + cache)


def _each_batch(shape: Shape, time: Callable[[list[Work]], Speed]) -> list[Speed]:
    return [[time(shape.prompts(count)) for _ in range(REPEATS)][-1] for count in shape.batches]


def _time_ours(shape: Shape, model: PagedModel, prompts: list[Work]) -> Speed:
    def step(batch: list[Work]) -> list[Work]:
        """Returns the decodes that follow."""
        tokens = model.forward(batch).argmax(-1).tolist()
        pairs = zip(batch, tokens, strict=True)
        return [Work([token], work.end, work.pages) for work, token in pairs]

    together, decodes = max(shape.step_tokens // shape.prompt_tokens, 1), []
    began = perf_counter()
    for first in range(0, len(prompts), together):
        decodes += step(prompts[first : first + together])
    prefilled = perf_counter()
    for _ in range(shape.answer_tokens - 1):
        decodes = step(decodes)
    return Speed(
        len(prompts) * shape.prompt_tokens / (prefilled - began),
        len(prompts) * (shape.answer_tokens - 1) / (perf_counter() - prefilled),
    )


def _time_baseline(shape: Shape, manager: Any, prompts: list[Work]) -> Speed:
    def token_times(tokens: int) -> list[list[float]]:
        inputs = [list(work.tokens) for work in prompts]
        manager.add_requests(inputs, max_new_tokens=tokens, record_timestamps=True)
        results = [manager.get_result(timeout=600) for _ in prompts]
        if not all(result and len(result.generated_tokens) == tokens for result in results):
            raise RuntimeError("transformers' continuous batching did not finish its requests")
        return [result.timestamps for result in results]

    began = perf_counter()
    token_times(1)
    prefill = len(prompts) * shape.prompt_tokens / (perf_counter() - began)
    # It decodes beside its prefills, so count from when the last prompt is done.
    answers = token_times(shape.answer_tokens)
    prefilled = max(times[0] for times in answers)
    later = [time for times in answers for time in times[1:] if time > prefilled]
    return Speed(prefill, len(later) / (max(later) - prefilled))
