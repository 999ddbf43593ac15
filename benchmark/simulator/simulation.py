"""One run: a workload's clients, the gateways and the workers."""

import dataclasses
import math
from collections.abc import Iterator
from functools import partial
from itertools import count
from random import Random

from msgspec.structs import replace

from benchmark.driver import Conversation, Driver
from benchmark.results import Record, Summary, summarize
from benchmark.simulator.clock import VirtualClock
from benchmark.simulator.conditions import SLOWDOWN, Setup
from benchmark.simulator.gateways import Gateways
from benchmark.simulator.handover import Handovers
from benchmark.simulator.links import SimulatedPull
from benchmark.simulator.prompts import unfold
from benchmark.simulator.worker import SimulatedWorker, Task
from benchmark.workloads.model import Load, Workload
from router.protocol.errors import ApiError
from router.scheduling.job import Counts, Job
from router.scheduling.plan import Plan, PlanStep, Reservation
from router.scheduling.policy import Policy
from router.scheduling.queue import QueueEntry
from router.tokenizer.blocks import cut_blocks
from router.tokenizer.prompt import Prompt

NETWORK_DELAY = 0.001
"""From a gateway's decision to the worker, so that a request cannot join a step that just began."""
OVERRUN = 10.0
"""Load goes on this long past the judged time, so that the last requests get no quiet fleet."""
DRAIN = 600.0
"""What is still running this long after that is unfinished."""
CLIENT_ATTEMPTS = 3


class Simulation:
    def __init__(
        self, workload: Workload, policy: type[Policy], load: Load, setup: Setup, seed: int
    ) -> None:
        self.setup, self.clock, self.random = setup, VirtualClock(), Random(f"clients {seed}")
        self._block_size = workload.block_size
        self._load, self._seed = load, seed
        self.workers: dict[str, SimulatedWorker] = {}
        for _ in range(setup.workers):
            self._new_worker()
        self.gateways = Gateways(policy, list(self.workers.values()), setup, self.clock, seed)
        self._handovers = Handovers(self.gateways, self.workers, self.clock)
        duration, most = setup.duration + OVERRUN, setup.requests or math.inf
        self.driver = Driver(workload, load, seed, self.clock, self._send, duration, most)
        self._answers = count(1)
        for kind, time in setup.incidents:
            self.clock.call_at(time, self._incident, kind)

    def seconds(self) -> Iterator[float]:
        """Run it a simulated second at a time, for a caller that may stop early."""
        self.driver.start()
        while not self.driver.done and self.clock.now < self.setup.duration + OVERRUN + DRAIN:
            self.clock.run(self.clock.now + 1)
            yield self.clock.now

    def run(self) -> list[Record]:
        for _ in self.seconds():
            pass
        return self.driver.records

    def summary(self) -> Summary:
        records, setup = self.run(), self.setup
        last_due = max((record.due for record in records), default=0)
        # Traffic that ran out early is judged whole.
        if last_due < setup.duration * 0.9:
            end = max((record.ended or record.due for record in records), default=0)
            summary = summarize(records, setup.slo, 0, end, last_due if self._load.rate else None)
        else:
            summary = summarize(records, setup.slo, setup.warmup, setup.duration)
        with_idle = dict.fromkeys(self.workers, 0) | summary.requests_by_worker
        return dataclasses.replace(summary, requests_by_worker=with_idle)

    def _new_worker(self) -> SimulatedWorker:
        setup, number = self.setup, len(self.workers)
        random, sigma = Random(f"steps {number} {self._seed}"), setup.step_noise
        noise = partial(random.lognormvariate, -sigma * sigma / 2, sigma) if sigma else lambda: 1.0
        worker = self.workers[f"w{number}"] = SimulatedWorker(
            f"w{number}", setup.profile_of(number), self._block_size, self.clock, setup.order, noise
        )
        return worker

    def _incident(self, kind: str) -> None:
        in_service = self.gateways.in_service
        if kind in ("join", "replace"):
            role = self.setup.role_of(len(self.workers))
            if kind == "replace" and in_service:
                role = self.gateways.schedulers[0].targets[in_service[0].name].role
            self.gateways.add(worker := self._new_worker(), role)
            self._handovers.warm(worker)
            if kind == "replace" and len(in_service) > 1:
                self._handovers.drain(in_service[0])
        elif kind in ("slow", "recover"):
            self.workers["w0"].slowdown = SLOWDOWN if kind == "slow" else 1.0
        elif in_service and kind == "leave":
            self._handovers.drain(in_service[-1])
        elif in_service:
            self.gateways.remove(worker := in_service[-1])
            worker.fail()

    def _send(self, conversation: Conversation) -> None:
        context, direct = conversation.history or (None, self._direct_worker())
        prompt, context = unfold(conversation.turn, context, -next(self._answers), self._block_size)
        conversation.history = context, direct
        conversation.record.prompt_tokens = prompt.tokens
        Call(self, conversation, prompt, CLIENT_ATTEMPTS).begin()

    def _direct_worker(self) -> SimulatedWorker | None:
        if self.random.random() < self.setup.direct_share:
            return self.random.choice(list(self.workers.values()))
        return None


class Call:
    """One attempt at one turn."""

    def __init__(
        self, simulation: Simulation, conversation: Conversation, prompt: Prompt, attempts: int
    ) -> None:
        self._simulation, self._conversation, self._attempts = simulation, conversation, attempts
        self._record, self._clock = conversation.record, simulation.clock
        self._pool = simulation.random.choice(simulation.gateways.pools)
        # Real clients do not know how long an answer will be, so the gateway is not told.
        self._job = Job(prompt, self._clock.now, streamed=simulation.setup.streamed)
        self._entry: QueueEntry | None = None
        self._reservation: Reservation | None = None
        self._steps: list[PlanStep] = []
        """Those after the one in progress."""
        self._pulled: tuple[int | None, float | None] = None, None
        self._prefill_hit: int | None = None
        self._running: tuple[SimulatedWorker, Task] | None = None
        self._over = False

    def begin(self) -> None:
        if timeout := self._simulation.setup.client_timeout:
            self._clock.call_later(timeout, self._time_out)
        if direct := self._conversation.history[1]:
            self._clock.call_later(NETWORK_DELAY, self._reach, direct)
        else:
            self._entry = self._simulation.gateways.submit(self._pool, self._job, self._decided)

    def _decided(self, verdict: Plan | ApiError) -> None:
        if isinstance(verdict, ApiError):
            if verdict.__cause__:  # The policy is at fault, so the run would mean nothing.
                raise verdict.__cause__
            self._clock.call_later(NETWORK_DELAY, self._end, "refused")
            return
        self._steps, self._prefill_hit = list(verdict), None
        self._next_step()

    def _next_step(self) -> None:
        self._reservation, self._pulled = self._steps.pop(0).reservation, (None, None)
        workers, pull = self._simulation.workers, self._reservation.pull
        worker = workers[self._reservation.target.name]
        if pull is None:
            self._clock.call_later(NETWORK_DELAY, self._reach, worker)
            return

        def on_end(tokens: int, seconds: float) -> None:
            self._pulled = tokens, seconds
            self._reach(worker)

        blocks = (self._job.prompt.tokens - 1) // worker.scheduler.block_size
        hashes = cut_blocks(self._conversation.history[0].hashes, 0, blocks)
        SimulatedPull(self._clock, workers[pull.source.name], worker, hashes, on_end, pull.moves)

    def _leave_pool(self, counts: Counts | None) -> None:
        steps, self._steps = self._steps, []
        for step in steps:
            self._pool.release(step.reservation, None)
        if self._reservation:
            self._pool.release(self._reservation, counts)
        elif self._entry:
            self._pool.withdraw(self._entry)

    def _reach(self, worker: SimulatedWorker) -> None:
        tokens = self._job.prompt.tokens
        if self._over or tokens >= worker.longest:
            self._end("too long")
            return
        if not worker.alive:
            self._broken()
            return
        output = min(max(self._conversation.turn.output_tokens, 1), worker.longest - tokens)
        task = Task(
            tokens,
            1 if self._steps else output,
            self._conversation.history[0].hashes,
            on_first_token=None if self._steps else self._first_token,
            on_end=self._prefilled if self._steps else self._end,
            on_broken=self._broken,
        )
        self._running, self._record.worker = (worker, task), worker.name
        worker.submit(task)

    def _prefilled(self) -> None:
        if self._over or not (self._running and self._reservation):
            return
        counts, self._running = self._counts(self._running[1]), None
        self._prefill_hit = counts.cached
        self._pool.release(self._reservation, counts)
        self._next_step()

    def _counts(self, task: Task) -> Counts:
        counts = Counts(task.prompt_tokens, task.cached_tokens, task.generated)
        return counts._replace(pulled=self._pulled[0], pull_time=self._pulled[1])

    def _first_token(self) -> None:
        if not self._over:
            self._record.first_token = self._clock.now
            if self._reservation and self._job.streamed:
                self._pool.first_token(self._reservation)

    def _broken(self) -> None:
        """The gateway tries another worker, unless the client has had some of the answer."""
        reservation, self._running = self._reservation, None
        if self._over or reservation is None or reservation.first_token is not None:
            self._end("cut short")
            return
        self._leave_pool(None)
        self._job = replace(self._job, avoid=self._job.avoid | {reservation.target})
        self._reservation = self._record.first_token = None
        self._entry = self._simulation.gateways.submit(self._pool, self._job, self._decided)

    def _time_out(self) -> None:
        if self._over or self._record.first_token is not None:
            return
        if self._running:
            self._running[0].cancel(self._running[1])
        if self._attempts == 1:
            self._end("timed out")
            return
        self._over = True
        self._leave_pool(None)
        Call(self._simulation, self._conversation, self._job.prompt, self._attempts - 1).begin()

    def _end(self, failure: str | None = None) -> None:
        if self._over:
            return
        self._over = True
        record, counts = self._record, None
        record.ended, record.failure = self._clock.now, failure
        if self._running and not failure:
            counts = self._counts(self._running[1])
            hits = (hit for hit in (counts.cached, self._prefill_hit) if hit is not None)
            record.cached_tokens, record.output_tokens = min(hits), counts.output
        self._running = None
        self._leave_pool(counts)
        self._simulation.driver.answered(self._conversation)
