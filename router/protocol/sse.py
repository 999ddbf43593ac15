"""Server-sent events, as OpenAI streams them."""

import re
from typing import Any

import msgspec

DONE = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"
"""A comment, which the clients of every API skip."""
_BARE_CR = re.compile(rb"\r\n?")


def encode_event(payload: Any) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(payload)


class Framer:
    """Regroups network reads into whole events, with every line ending made LF."""

    __slots__ = ("_after_cr", "_partial")

    def __init__(self) -> None:
        self._partial = bytearray()
        self._after_cr = False

    @property
    def buffered(self) -> int:
        return len(self._partial)

    def feed(self, read: bytes) -> bytes:
        """All the events that `read` completes, still joined."""
        if self._after_cr or 13 in read:
            read = read.removeprefix(b"\n") if self._after_cr else read
            self._after_cr = read.endswith(b"\r")
            read = _BARE_CR.sub(b"\n", read)
        partial = self._partial
        if not partial and read.endswith(b"\n\n"):
            return read
        searched = max(len(partial) - 1, 0)
        partial += read
        boundary = partial.rfind(b"\n\n", searched)
        if boundary < 0:
            return b""
        events = bytes(partial[: boundary + 2])
        del partial[: boundary + 2]
        return events


def split_events(events: bytes) -> list[bytes]:
    """Each event of a framer's output, with its blank line."""
    return [event + b"\n\n" for event in events.split(b"\n\n") if event.strip()]


def event_data(event: bytes) -> bytes:
    """An event's payload: empty for a comment."""
    lines = [line[5:].strip() for line in event.split(b"\n") if line.startswith(b"data:")]
    return b"\n".join(lines)
