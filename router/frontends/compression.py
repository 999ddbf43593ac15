"""Compressed request bodies. None is unpacked past the limit on a body's size."""

import io
import zlib
from compression import zstd

from router.protocol.errors import ApiError, body_too_large

GZIP_FORMAT = 16 + zlib.MAX_WBITS


def decompress(body: bytes, encoding: str, limit: int) -> bytes:
    """It blocks, without holding the GIL."""
    if encoding not in _UNPACKERS:
        message = f"The Content-Encoding {encoding[:50]!r} is not supported: use gzip or zstd."
        raise ApiError(415, message, code="unsupported_encoding")
    try:
        plain = _UNPACKERS[encoding](body, limit + 1)
    except (zlib.error, zstd.ZstdError, EOFError) as error:
        message = f"The request body is not valid {encoding}: {error}"
        raise ApiError(400, message, code="invalid_encoding") from None
    if len(plain) > limit:
        raise body_too_large(limit)
    return plain


def _gzip(body: bytes, most: int) -> bytes:
    stream = zlib.decompressobj(GZIP_FORMAT)
    plain = stream.decompress(body, most)
    if len(plain) < most and (not stream.eof or stream.unused_data):
        raise zlib.error("it is cut off, or has more than one member")
    return plain


def _zstd(body: bytes, most: int) -> bytes:
    with zstd.ZstdFile(io.BytesIO(body)) as file:
        return file.read(most)


_UNPACKERS = {"gzip": _gzip, "zstd": _zstd}
