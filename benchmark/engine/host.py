"""python -m benchmark.engine.host: what the worker's host does in a step, beside a GPU's step.

The real server, engine and GPU-side planning run with a runner that computes nothing. Another
process streams the answers. Its vocabulary is tiny, as sampling is the device's work.
"""

import asyncio
import gc
import multiprocessing
import time
from random import Random

import aiohttp
import torch
import uvloop
from aiohttp.test_utils import unused_port
from uvicorn import Config, Server

from router.tokenizer.model import ModelTokenizer
from worker.api.reader import RequestReader
from worker.api.server import build_app
from worker.engine.runner import ModelSpec
from worker.engine.sampling import Draw
from worker.engine.step import Sample, Step
from worker.runners.torch.cpu.floors import floors_by_ranking
from worker.runners.torch.gpu.batch import KernelBatch
from worker.runners.torch.gpu.layout import KernelLayout
from worker.runners.torch.gpu.tables import DeviceTables
from worker.runners.torch.penalties import Penalties
from worker.runners.torch.sampler import Sampler
from worker.settings import WorkerOptions

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, OUTPUT, PAGE = 32_000, 600, 16
FIRST_WORD, WORDS = 1000, 8


class HollowRunner:
    """Does a GPU runner's work on the host, and then waits as if the GPU took `seconds`."""

    def __init__(self, sequences: int, seconds: float, vocabulary: int) -> None:
        longest, cpu = CONTEXT + OUTPUT + PAGE, torch.device("cpu")
        self.spec = ModelSpec(longest, sequences * longest, vocabulary, frozenset(), overlaps=True)
        layout = KernelLayout(torch.empty(1, 2, PAGE, 8, 128), PAGE, heads=32)
        tables = DeviceTables(sequences, longest // PAGE, cpu)
        self._batch = KernelBatch(layout, tables, sequences, sequences)
        self._sampler = Sampler(Penalties(sequences, WORDS, cpu), floors_by_ranking)
        self._logits, self._seconds = torch.randn(sequences, WORDS), seconds
        self._free_at = self._sampled_at = 0.0
        self.full_steps: list[tuple[float, float]] = []
        """The time, and this thread's CPU time, at each step in which every sequence decodes."""

    async def start(self, step: Step) -> None:
        if step.shape.decodes == len(self._logits):
            self._batch.load(step.batch)
            self.full_steps.append((time.monotonic(), time.thread_time()))
        self._free_at = max(self._free_at, time.monotonic()) + self._seconds

    async def sample(self, draws: list[Draw]) -> None:
        self._drawn = self._sampler.sample(self._logits[: len(draws)], draws)
        self._free_at = self._sampled_at = max(self._free_at, time.monotonic())

    async def tokens(self) -> list[list[Sample]]:
        await asyncio.sleep(self._sampled_at - time.monotonic())
        samples = self._drawn.read()
        for sample in samples:
            sample.token += FIRST_WORD
        return [samples]

    def interrupt(self, received_at: float) -> None:
        """No step is repeated."""

    def close(self) -> None:
        """There is nothing to give up."""


def _read_streams(port: int, sequences: int) -> None:
    async def stream(session: aiohttp.ClientSession, number: int) -> None:
        prompt = Random(number).choices(range(100), k=CONTEXT)
        body = {"prompt": prompt, "max_tokens": OUTPUT, "stream": True}
        async with session.post(f"http://127.0.0.1:{port}/v1/completions", json=body) as reply:
            await reply.read()

    async def all_streams() -> None:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
            await asyncio.gather(*(stream(session, number) for number in range(sequences)))

    uvloop.run(all_streams())


async def measure(tokenizer: ModelTokenizer, sequences: int, seconds: float) -> tuple[float, float]:
    """The host's CPU time a step, and the share of the time that the runner was busy."""
    options = WorkerOptions(
        model=MODEL, max_running=sequences, step_tokens=2**30, cache_events=False
    )
    runner, port = HollowRunner(sequences, seconds, len(tokenizer.hf)), unused_port()
    app = build_app(options, runner, RequestReader(options, tokenizer))
    server = Server(Config(app, port=port, log_config=None, access_log=False))
    gc.freeze()  # As `prefixgate worker` does, with its threshold.
    gc.set_threshold(50_000)
    serving = asyncio.create_task(server.serve())
    client = multiprocessing.get_context("spawn").Process(
        target=_read_streams, args=(port, sequences)
    )
    client.start()
    await asyncio.to_thread(client.join)
    server.should_exit = True
    await serving
    (began, cpu_began), *steps = runner.full_steps[10:]
    ended, cpu_ended = steps[-1]
    return (cpu_ended - cpu_began) / len(steps), seconds * len(steps) / (ended - began)


if __name__ == "__main__":
    torch.set_num_threads(1)
    loaded = ModelTokenizer.load(MODEL)
    print(f"{'sequences':>10}{'step':>8}{'host':>10}{'busy':>7}")
    for count in (64, 256):
        for wait in (0, 0.007):
            host, busy = uvloop.run(measure(loaded, count, wait))
            print(f"{count:10}{wait * 1000:5.0f} ms{host * 1000:7.2f} ms{busy:7.0%}", flush=True)
