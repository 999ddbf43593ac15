"""Pages on the wire between workers: a header and the pages of one `Piece`, again and again."""

import struct

from aiohttp import StreamReader
from xxhash import xxh3_64_intdigest

from worker.kv.copies import Piece

PIECE_BYTES = 16 << 20
PIECE_TOKENS = 2048
HEADER = struct.Struct("<IQ")
"""The block at which the piece ends, and its checksum."""


class Frames:
    """One answer's frames. A checksum covers the request and the place as well as the pages."""

    def __init__(self, request: bytes, page_bytes: int, block_size: int) -> None:
        self._seed, self._page_bytes = xxh3_64_intdigest(request), page_bytes
        self.most_blocks = max(min(PIECE_BYTES // (page_bytes or 1), PIECE_TOKENS // block_size), 1)

    def encode(self, piece: Piece) -> bytes:
        return (
            HEADER.pack(piece.end, self._checksum(piece.start, piece.end, piece.data)) + piece.data
        )

    async def read(self, stream: StreamReader, start: int, last: int) -> tuple[int, bytes] | None:
        """The end and the pages of the piece that begins at `start`. None if there are no more.

        Raises `ValueError` or `EOFError` for one that is corrupt, or ends after `last`.
        """
        if not (first := await stream.read(1)):
            return None
        end, checksum = HEADER.unpack(first + await stream.readexactly(HEADER.size - 1))
        if not start < end <= min(start + self.most_blocks, last):
            raise ValueError("a piece is out of place")
        data = await stream.readexactly((end - start) * self._page_bytes)
        if checksum != self._checksum(start, end, data):
            raise ValueError("a piece is corrupt")
        return end, data

    def _checksum(self, start: int, end: int, data: bytes | memoryview) -> int:
        return xxh3_64_intdigest(data, seed=self._seed ^ (start << 32 | end))
