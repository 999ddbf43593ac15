"""Prefixes on their way to or from another worker. This is the cache's side, and does no I/O.

A transfer keeps its prefix locked, and its pieces are copied with the steps' other copies. A piece
that comes in is found by no prompt until its step has ended well.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from router.protocol.events import Tier
from router.tokenizer.blocks import count_blocks
from worker.kv.cache import PageRun
from worker.kv.copies import Copy, Piece
from worker.kv.tiers import Tiers


@dataclass(eq=False, slots=True)
class Transfer:
    """One prefix in one tier, of which the blocks up to `anchor` are there and locked."""

    tier: Tier
    hashes: bytes
    anchor: PageRun
    incoming: bool
    writer: object = None
    """As in `CacheWatcher.stored`."""
    pages: list[int] = field(default_factory=list)
    """The anchor's, and then those that pieces are being copied into."""

    @property
    def end(self) -> int:
        return self.anchor.end


class Planned(NamedTuple):
    """A piece with its transfer."""

    transfer: Transfer
    piece: Piece


class Transfers:
    """A worker's transfers. Begin one, `submit` its pieces in order, and always `end` it."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self.open: set[Transfer] = set()
        self.queue: deque[Planned] = deque()
        self.sent_pages = self.received_pages = 0

    def begin_sending(self, hashes: bytes) -> Transfer:
        """From the tier that has most of the prefix."""
        return self._begin(self._fullest(hashes), hashes, incoming=False)

    def begin_receiving(self, hashes: bytes, writer: object, for_later: bool = False) -> Transfer:
        """Into the tier that has most of it already. Host memory takes what no request awaits."""
        tier, caches = self._fullest(hashes), self._tiers.caches
        missing = count_blocks(hashes) - caches[tier].peek(hashes)
        if Tier.HOST in caches and missing and (for_later or missing > caches[tier].available):
            tier = Tier.HOST
        return self._begin(tier, hashes, incoming=True, writer=writer)

    def submit(self, transfer: Transfer, piece: Piece) -> None:
        self.queue.append(Planned(transfer, piece))

    def end(self, transfer: Transfer, evict_first: bool = False) -> None:
        """Its pieces that are not done will fail. Ending twice is harmless."""
        if transfer in self.open:
            self.open.remove(transfer)
            self._tiers.caches[transfer.tier].release(transfer.anchor, transfer.pages, evict_first)

    def plan(self) -> list[Planned]:
        """Add pieces to the copies of the step being planned, as far as its budget goes."""
        planned = []
        while self.queue:
            transfer, piece = self.queue[0]
            if not self._is_possible(transfer, piece):
                self.queue.popleft()
                piece.on_done(piece, False)
                continue
            into = transfer.tier if transfer.incoming else None
            if not self._tiers.can_copy(into, piece.end - piece.start):
                break
            self._tiers.add_copy(self._copy(transfer, piece))
            planned.append(self.queue.popleft())
        return planned

    def confirm(self, planned: list[Planned]) -> None:
        """Their step has ended well."""
        for transfer, piece in planned:
            if (is_open := transfer in self.open) and transfer.incoming:
                cache, writer = self._tiers.caches[transfer.tier], transfer.writer
                transfer.anchor = cache.publish(
                    transfer.anchor, transfer.hashes, transfer.pages, piece.end, writer
                )
                self.received_pages += piece.end - piece.start
            elif is_open:
                self.sent_pages += piece.end - piece.start
            piece.on_done(piece, is_open)

    def abandon(self, planned: list[Planned]) -> None:
        """A step with copies has failed, so no tier's pages can be vouched for."""
        for transfer in list(self.open):
            self.end(transfer)
        self.confirm(planned)

    def _fullest(self, hashes: bytes) -> Tier:
        caches = self._tiers.caches
        return max(caches, key=lambda tier: caches[tier].peek(hashes))

    def _begin(self, tier: Tier, hashes: bytes, incoming: bool, writer: object = None) -> Transfer:
        cache = self._tiers.caches[tier]
        anchor = cache.lock(hashes, count_blocks(hashes))
        self.open.add(
            new := Transfer(tier, hashes, anchor, incoming, writer, cache.pages_to(anchor))
        )
        return new

    def _is_possible(self, transfer: Transfer, piece: Piece) -> bool:
        if transfer not in self.open:
            return False
        if not transfer.incoming:
            return piece.end <= transfer.end
        fits = piece.end - piece.start <= self._tiers.caches[transfer.tier].available
        return fits and piece.start == len(transfer.pages)

    def _copy(self, transfer: Transfer, piece: Piece) -> Copy:
        places = list(range(piece.end - piece.start))
        if not transfer.incoming:
            return Copy(transfer.tier, transfer.pages[piece.start : piece.end], piece, places)
        transfer.pages += (new := self._tiers.caches[transfer.tier].allocate(len(places)))
        return Copy(piece, places, transfer.tier, new)
