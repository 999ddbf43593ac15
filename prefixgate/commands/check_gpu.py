"""Check and time the worker's GPU path on a model with random weights."""

import gc
import logging
import os
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from prefixgate.commands.worker import require_torch
from prefixgate.errors import UserError, summary

if TYPE_CHECKING:
    from worker.runners.torch.checks.shapes import Shape


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--shape",
        choices=["1b", "8b", "tiny"],
        default="1b",
        help="the model's size; tiny runs on the CPU, in Triton's interpreter (default: 1b)",
    )


def run(args: Namespace) -> None:
    interpreted = args.shape == "tiny"
    if interpreted:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported.
    require_torch(otherwise="")

    import torch

    if not (interpreted or torch.cuda.is_available()):
        raise UserError("torch finds no CUDA GPU. --shape tiny runs the checks on the CPU")
    if not find_spec("triton"):
        raise UserError("the GPU path needs Triton, which runs on Linux: pip install triton")

    from worker.runners.torch.checks.shapes import SHAPES

    shape = SHAPES[args.shape]
    place = "the CPU, where no graph is captured and speeds mean nothing"
    print(f"Shape {args.shape} on {place if interpreted else torch.cuda.get_device_name()}")
    try:
        with torch.no_grad():
            module = shape.build()
            _check(shape, module)
            _report_cache(shape, module)
            _time_serving(shape, module)
            _time_steps(shape, module)
    except torch.OutOfMemoryError as error:
        raise UserError(f"shape {args.shape} does not fit: {summary(error)}") from error


def _check(shape: Shape, module: Any) -> None:
    from worker.runners.torch.checks.accuracy import checks

    print(f"\n{'Against the plain path':36}{'error':>9}{'limit':>9}")
    passed = True
    for check in checks(shape, module):
        verdict = "ok" if check.passed else "FAILED"
        print(f"{check.name:36}{check.error:9.1e}{check.limit:9.0e}  {verdict}", flush=True)
        passed &= check.passed
    if not passed:
        raise UserError("the GPU path disagrees with the plain one")


def _report_cache(shape: Shape, module: Any) -> None:
    import torch

    from worker.runners.torch.model import PagedModel

    if shape.device == "cuda":
        _free_memory()
        model = PagedModel(shape.options(cache_tokens=None), module)
        model.forward(shape.prompts(shape.step_tokens // shape.prompt_tokens))
        free = torch.cuda.mem_get_info()[0] / 2**30
        print(f"\nA cache sized from memory: {model.cache_tokens:,} tokens, {free:.1f} GiB left")


def _time_serving(shape: Shape, module: Any) -> None:
    from worker.runners.torch.checks.serving import serve_cases

    _free_memory()
    title = f"Through the engine, {max(shape.batches)} at once"
    print(f"\n{title:36}{'requests/s':>12}{'ms a token':>12}")
    for case, rate, seconds in serve_cases(shape, module):
        print(f"{case:36}{rate:12,.1f}{seconds * 1000:12,.1f}", flush=True)


def _time_steps(shape: Shape, module: Any) -> None:
    from worker.runners.torch.checks import speed

    _free_memory()
    logging.getLogger("ContinuousBatchingLogger").setLevel(logging.ERROR)  # Not in the table.
    print()
    for line in speed.table(shape, module, speed.contenders(shape, module)):
        print(line, flush=True)


def _free_memory() -> None:
    import torch

    gc.collect()  # A model and its graphs refer to each other, and so keep their cache.
    torch.cuda.empty_cache()
