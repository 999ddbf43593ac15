"""Resuming the encoding of a prompt from the longest prefix that has been seen.

A prompt's bytes are divided into pages, and each page's key digests the key before it:

    |---- page ----|---- page ----|-- tip --|..|
                 ^ cut          ^ cut     ^ cut

A checkpoint holds the encoding up to the last safe cut in its page, but only the part that the
page before it lacks, so a conversation is stored once however many turns it has. The last,
partial page gets a checkpoint too, the tip, from which the next turn carries on. A cut depends
only on the bytes that its key digests, so checkpoints made by different requests fit together.
"""

import math
import secrets
from collections import OrderedDict
from collections.abc import Callable, Iterator
from hashlib import blake2b
from threading import Lock
from typing import NamedTuple

from xxhash import xxh3_128_digest

from router.tokenizer.encoders import Encoder

PAGE_BYTES = 2048
TIP_STEP = 64
"""Tips end at multiples of this, so that a few probes find one."""
_INSIDE_A_CHARACTER = bytes(range(0x80, 0xC0))
_ENTRY_BYTES = 420
"""Python's own cost of one entry: its key, its objects and its slot in the table."""

Fold = Callable[[bytes, bytes], tuple[bytes, bytes]]
"""From what was carried over and more packed tokens, to what is carried on and more output."""


class Checkpoint(NamedTuple):
    cut: int
    token_bytes: int
    carry: bytes
    output: bytes
    tokens: bytes = b""

    @property
    def size(self) -> int:
        return _ENTRY_BYTES + len(self.carry) + len(self.output) + len(self.tokens)


class EncodingLimits(NamedTuple):
    """What keeps a huge prompt cheap, for a reader that can do without its exact tokens."""

    token_bytes: float = math.inf
    """Past this many, the rest is left unread."""
    piece_bytes: float = math.inf
    """Text that goes on this long with no safe cut is cut anyway."""


class CheckpointCache:
    """Least recently used checkpoints, bounded in bytes. Threads may share it."""

    def __init__(self, limit: int, keeps_tokens: bool = False) -> None:
        self.size, self.keeps_tokens = 0, keeps_tokens
        self.seed = secrets.randbits(64)
        self._limit = limit
        self._entries: OrderedDict[bytes, Checkpoint] = OrderedDict()
        self._lock = Lock()
        self.get = self._entries.get

    def keep(self, path: list[tuple[bytes, Checkpoint]]) -> None:
        """Store or refresh one prompt's checkpoints, so that its end is forgotten first."""
        entries = self._entries
        with self._lock:
            for key, checkpoint in reversed(path):
                if key in entries:
                    entries.move_to_end(key)
                else:
                    entries[key] = checkpoint
                    self.size += checkpoint.size
            while self.size > self._limit:
                self.size -= entries.popitem(last=False)[1].size


class Encoding:
    """One prompt's way through the cache. Making it finds what is known; `finish` does the rest."""

    def __init__(
        self,
        cache: CheckpointCache,
        namespace: tuple[str, ...],
        encoder: Encoder,
        data: bytes,
        fold: Fold,
        carry: bytes = b"",
        limits: EncodingLimits | None = None,
    ) -> None:
        self._limits = limits or EncodingLimits()
        self._cache, self._encoder, self._data, self._fold = cache, encoder, data, fold
        # Every key starts with this, so not even a clash of the fast digest crosses namespaces.
        self._scope = blake2b(ascii((encoder.name, namespace)).encode(), digest_size=16).digest()
        self._pages: list[tuple[bytes, Checkpoint]] = []
        self._start = self._at = Checkpoint(0, len(encoder.head), *fold(carry, encoder.head))
        self._key = b""
        self._offset = 0
        self._unpaged = self._unpaged_tokens = b""  # Since the last whole page.
        self._skip_pages()
        self._skip_tip()

    @property
    def is_small(self) -> bool:
        """Whether `finish` would be brief enough for an event loop."""
        return self._is_over or len(self._data) - self._at.cut <= self._encoder.inline_bytes

    @property
    def _is_over(self) -> bool:
        return self._at.token_bytes > self._limits.token_bytes

    def take_turn(self) -> bool:
        """Encode a few pages, holding the GIL. False if the rest is better left to `finish`."""
        most, cut = self._encoder.inline_bytes, self._at.cut
        end = self._offset + most
        # Text with no cuts piles up, and would have to be encoded all at once.
        if end > len(self._data) or end - cut > 2 * most:
            return False
        if quick := self._encoder.is_quick(self._data[cut:end]):
            self._add_pages(end, hold_gil=True)
        return quick

    def first_pages(self) -> Iterator[tuple[int, bytes]]:
        """Encode a few more pages. After each: as `finish`, with a guess at the whole size."""
        stop = min(self._at.cut + self._encoder.inline_bytes, len(self._data))
        while (end := self._offset + PAGE_BYTES) <= stop and not self.is_small:
            self._add_pages(end, hold_gil=True)
            if cut := self._at.cut:
                yield self._at.token_bytes * len(self._data) // cut, self._output()

    def finish(self) -> tuple[int, bytes]:
        """The size of the whole prompt's packed tokens, and all the fold's output."""
        size, hold_gil = len(self._data), self.is_small
        self._add_pages(size, hold_gil)
        if not self._is_over:
            tip_end = size - size % TIP_STEP
            tip = [self._checkpoint(tip_end, hold_gil)] if tip_end > self._offset else []
            self._cache.keep(self._pages + tip)
            self._encode_to(size, hold_gil, self._encoder.tail)
        return self._at.token_bytes, self._output()

    def tokens(self) -> bytes:
        """After `finish`, if the cache `keeps_tokens`."""
        paged = [checkpoint.tokens for _, checkpoint in self._pages]
        return b"".join([self._encoder.head, *paged, self._unpaged_tokens])

    def _output(self) -> bytes:
        paged = [checkpoint.output for _, checkpoint in self._pages]
        return b"".join([self._start.output, *paged, self._unpaged])

    def _add_pages(self, stop: int, hold_gil: bool) -> None:
        while (end := self._offset + PAGE_BYTES) <= stop and not self._is_over:
            self._pages.append(self._checkpoint(end, hold_gil))
            self._key, self._offset = self._pages[-1][0], end
            self._unpaged = self._unpaged_tokens = b""

    def _key_to(self, end: int) -> bytes:
        page = self._data[self._offset : end]
        return self._scope + xxh3_128_digest(self._key + page, self._cache.seed)

    def _skip_pages(self) -> None:
        for end in range(PAGE_BYTES, len(self._data) + 1, PAGE_BYTES):
            key = self._key_to(end)
            if (checkpoint := self._cache.get(key)) is None:
                return
            self._pages.append((key, checkpoint))
            self._key, self._offset, self._at = key, end, checkpoint

    def _skip_tip(self) -> None:
        furthest = min(len(self._data), self._offset + PAGE_BYTES - 1)
        for end in range(furthest - furthest % TIP_STEP, self._offset, -TIP_STEP):
            if checkpoint := self._cache.get(self._key_to(end)):
                self._at, self._unpaged = checkpoint, checkpoint.output
                self._unpaged_tokens = checkpoint.tokens
                return

    def _checkpoint(self, end: int, hold_gil: bool) -> tuple[bytes, Checkpoint]:
        page = self._data[self._offset : end]
        cut = self._encoder.last_cut(page)
        if cut is None and end - self._at.cut > self._limits.piece_bytes:
            cut = len(page.rstrip(_INSIDE_A_CHARACTER)) - 1
        if cut is not None and self._offset + cut > self._at.cut:
            self._encode_to(self._offset + cut, hold_gil)
        at, new = self._at, (self._unpaged, self._unpaged_tokens)
        return self._key_to(end), Checkpoint(at.cut, at.token_bytes, at.carry, *new)

    def _encode_to(self, cut: int, hold_gil: bool, then: bytes = b"") -> None:
        at = self._at
        tokens = self._encoder.encode(self._data[at.cut : cut], at.cut == 0, hold_gil) + then
        self._at = Checkpoint(cut, at.token_bytes + len(tokens), *self._fold(at.carry, tokens))
        self._unpaged += self._at.output
        if self._cache.keeps_tokens:
            self._unpaged_tokens += tokens
