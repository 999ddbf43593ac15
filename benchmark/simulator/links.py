"""A prefix's way between two simulated workers: out of one cache, over a link, into the other."""

from collections.abc import Callable

from benchmark.simulator.clock import VirtualClock
from benchmark.simulator.worker import SimulatedWorker
from worker.kv.copies import Piece

PIECE_TOKENS = 2048
LATENCY = 0.002
"""To ask for a prefix and get its first byte."""


class SimulatedPull:
    """It begins when it is made. A worker sends one piece at a time, and receives one."""

    def __init__(
        self,
        clock: VirtualClock,
        source: SimulatedWorker,
        target: SimulatedWorker,
        hashes: bytes,
        on_end: Callable[[int, float], None],
        moves: bool = False,
        for_later: bool = False,
    ) -> None:
        """`on_end` is given the tokens that arrived, and the seconds that it all took."""
        self._clock, self._source, self._target = clock, source, target
        self._on_end, self._moves, self._began = on_end, moves, clock.now
        self._size = target.scheduler.block_size
        self._out = source.scheduler.transfers.begin_sending(hashes)
        self._in = target.scheduler.transfers.begin_receiving(hashes, None, for_later)
        self._first, self._over = self._in.end, False
        clock.call_later(LATENCY, self._begin)

    def _begin(self) -> None:
        source, step = self._source, max(PIECE_TOKENS // self._size, 1)
        if not (source.alive and self._target.alive) or self._out.end <= self._first:
            self._end()
            return
        for worker in (source, self._target):
            worker.on_failure[self] = self._end
        for start in range(self._first, self._out.end, step):
            piece = Piece(start, min(start + step, self._out.end), self._was_read)
            source.scheduler.transfers.submit(self._out, piece)
        source.wake()

    def _was_read(self, piece: Piece, copied: bool) -> None:
        if not copied:
            self._clock.call_later(0, self._end)
            return
        source, target = self._source, self._target
        a_token = max(source.profile.link_token, target.profile.link_token)
        start = max(self._clock.now, source.sending_until, target.receiving_until)
        arrival = start + a_token * (piece.end - piece.start) * self._size
        source.sending_until = target.receiving_until = arrival
        self._clock.call_at(arrival, self._arrive, Piece(piece.start, piece.end, self._was_written))

    def _arrive(self, piece: Piece) -> None:
        if not self._over:
            self._target.scheduler.transfers.submit(self._in, piece)
            self._target.wake()

    def _was_written(self, piece: Piece, copied: bool) -> None:
        if not copied or piece.end == self._out.end:
            self._clock.call_later(0, self._end)

    def _end(self) -> None:
        if self._over:
            return
        self._over, tokens = True, (self._in.end - self._first) * self._size
        self._source.scheduler.transfers.end(self._out, evict_first=self._moves)
        self._target.scheduler.transfers.end(self._in)
        self._on_end(tokens, self._clock.now - self._began)
        for worker in (self._source, self._target):
            worker.on_failure.pop(self, None)
            if worker.scheduler.waiting:  # They may have waited for the pages that were locked.
                worker.wake()
