"""A real engine on a tiny model, with the means to check its logits."""

import asyncio
import contextlib
import random
import time
from dataclasses import replace

import torch

from tests.support import eventually
from tests.worker.support import KERNEL_DEVICE, NO_TEXT, audit
from worker.api.group import GenerationGroup
from worker.api.parameters import Parameters
from worker.engine.loop import Engine
from worker.engine.scheduler import Scheduler
from worker.runners.torch.runner import TorchRunner
from worker.settings import WorkerOptions

BLOCK = 4


class Rig:
    """A real engine that keeps the logits of every step."""

    def __init__(self, folder, plain, overlap=False, **options):
        options = {"cache_tokens": 1024, "block_size": BLOCK, "threads": 1, **options}
        options = {"device": KERNEL_DEVICE, "dtype": "float32", "step_tokens": 320, **options}
        options = WorkerOptions(model=str(folder), **options)
        self.plain, self.runner = plain, TorchRunner(options, None)
        self.runner.spec = replace(self.runner.spec, overlaps=overlap)
        self.runner.model.store.fill_(torch.nan)  # Reading an unwritten slot must show.
        self.engine = Engine(self.runner, options, time.monotonic)
        self.scheduler = self.engine.scheduler
        self.logits, self.before_step = {}, lambda: None
        self.scheduler.spans = self._note_spans
        self._forward, self.runner.model.forward = self.runner.model.forward, self._record

    def _record(self, batch):
        self.before_step()
        logits = self._forward(batch)
        yielding = [span for span, w in zip(self._spans, batch, strict=True) if w.yields_token]
        for (generation, _, end), row in zip(yielding, logits, strict=True):
            self.logits.setdefault(generation, {})[end] = row.to("cpu", copy=True)
        return logits

    def _note_spans(self, schedule):
        self._spans = Scheduler.spans(self.scheduler, schedule)
        return self._spans

    @contextlib.asynccontextmanager
    async def running(self):
        task = asyncio.create_task(self.engine.run())
        yield self
        await eventually(lambda: self.scheduler.idle)
        audit(self.scheduler)
        assert self.scheduler.info().used_tokens == 0
        task.cancel()
        self.runner.close()

    def job(self, prompts, tokens=6, guide=None, **fields):
        parameters = Parameters(max_tokens=tokens, ignore_eos=True, seed=0, **fields)
        return GenerationGroup(self.engine, NO_TEXT, parameters, prompts, time.monotonic(), guide)

    async def check(self, prompts, tokens=6, tolerance=1e-4, **fields):
        job = self.job(prompts, tokens, **fields)
        with job:
            while job.unfinished:
                await job.next_delta()
        for generation in job.generations:
            self.compare(generation, tolerance)
        return job.generations

    @torch.no_grad()
    def compare(self, generation, tolerance=1e-4):
        """Returns the logits from which each token of the answer should have been drawn."""
        tokens, first = generation.tokens.tolist(), generation.prompt_tokens
        expected = self.plain(torch.tensor([tokens])).logits[0, first - 1 : -1]
        for end, row in enumerate(expected, first):
            torch.testing.assert_close(self.logits[generation][end], row, atol=tolerance, rtol=0)
        return expected


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, 100), k=length)
