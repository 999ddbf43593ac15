"""The leading gateway's hand-over and warming, on simulated workers."""

from collections.abc import Callable, Iterator, Mapping

from benchmark.simulator.clock import VirtualClock
from benchmark.simulator.gateways import Gateways
from benchmark.simulator.links import SimulatedPull
from benchmark.simulator.worker import SimulatedWorker
from router.scheduling import handover
from router.scheduling.target import Target
from router.tokenizer.blocks import cut_blocks

IDLE_INTERVAL = 0.25
Move = tuple[Target, Target, bytes]


class Handovers:
    def __init__(
        self, gateways: Gateways, workers: Mapping[str, SimulatedWorker], clock: VirtualClock
    ) -> None:
        self._gateways, self._workers, self._clock = gateways, workers, clock
        self._context, self._targets = gateways.pools[0].context, gateways.schedulers[0].targets

    def drain(self, worker: SimulatedWorker) -> None:
        self._gateways.drain(worker)
        leaver = self._targets[worker.name]
        deadline = self._clock.now + handover.MOST_SECONDS

        def when_idle() -> None:
            if leaver.load.requests and self._clock.now < deadline:
                self._clock.call_later(IDLE_INTERVAL, when_idle)
            else:
                self._run(self._live(leaver, deadline), lambda: self._gateways.remove(worker))

        self._run(self._live(leaver, deadline), when_idle)

    def warm(self, worker: SimulatedWorker) -> None:
        self._run(self._warming(self._targets[worker.name]), lambda: None)

    def _live(self, leaver: Target, deadline: float) -> Iterator[Move]:
        for hashes in self._prefixes(leaver) if leaver.connector else ():
            heir = handover.heir(self._context, leaver, hashes)
            if heir and self._clock.now < deadline:
                yield leaver, heir, hashes

    def _warming(self, newcomer: Target) -> Iterator[Move]:
        for peer in handover.warmers(self._context, newcomer):
            prefixes = self._prefixes(peer)
            for place, blocks in handover.hottest(self._context, newcomer, prefixes):
                yield peer, newcomer, cut_blocks(prefixes[place], 0, blocks)

    def _prefixes(self, target: Target) -> list[bytes]:
        caches = self._workers[target.name].scheduler.tiers.caches.values()
        return [run.prefix() for cache in caches for run in cache.newest_first()]

    def _run(self, moves: Iterator[Move], then: Callable[[], None]) -> None:
        if not (move := next(moves, None)):
            then()
            return
        source, target, hashes = move
        ends = self._workers[source.name], self._workers[target.name]

        def on_end(tokens: int, seconds: float) -> None:
            held = cut_blocks(hashes, 0, ends[1].scheduler.tiers.peek(hashes))
            handover.arrived(self._context, source, target, held, tokens, seconds)
            self._run(moves, then)

        SimulatedPull(self._clock, *ends, hashes, on_end, for_later=True)
