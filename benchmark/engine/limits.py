"""python -m benchmark.engine.limits: the worker on this CPU, as a share of what the CPU can do."""

import torch

from worker.runners.torch.checks import speed
from worker.runners.torch.checks.shapes import Shape
from worker.runners.torch.cpu.memory import keep_freed_memory
from worker.runners.torch.model import PagedModel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = Shape(
    layers=30,
    hidden=576,
    intermediate=1536,
    tied=True,
    heads=9,
    key_heads=3,
    vocabulary=49_152,
    prompt_tokens=512,
    answer_tokens=32,
    batches=(1, 4, 16),
    step_tokens=1024,
    device="cpu",
)

if __name__ == "__main__":
    keep_freed_memory()
    with torch.inference_mode():
        model = PagedModel(SHAPE.options(model=MODEL, dtype="bfloat16"))
        timed = [("prefixgate", speed.time_steps(SHAPE, model))]
        for line in speed.table(SHAPE, SHAPE.build(), timed):
            print(line)
