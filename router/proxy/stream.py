"""Passes a worker's event stream on, decoding only the few events at its end."""

import re
from collections.abc import Callable

import msgspec

from router.protocol.request import Fields
from router.protocol.sse import DONE, Framer, encode_event, event_data, split_events

# Quotes inside JSON strings are escaped, so generated text cannot imitate these. If it could,
# it would only be decoded needlessly. Apart, they run several times faster than as one pattern.
_finishes = re.compile(rb'_reason"\s*:\s*"').search
_has_usage = re.compile(rb'usage"\s*:\s*\{').search
_has_error = re.compile(rb'error"').search
_is_done = re.compile(rb"\[DONE\]").search
_shape_of = re.compile(rb'(data: .*"(?:content|text|reasoning\w*)": ?")[^"\n]*(".*\n\n)').fullmatch
_NO_SHAPE = b"\xff"
"""No UTF-8 starts with this."""
QUOTE = ord('"')


class CompletionStream:
    """Rewrites the end of a stream so that annotated usage is where the client expects it."""

    def __init__(
        self, annotate: Callable[[Fields | None, int], Fields], wants_usage: bool, choices: int
    ) -> None:
        self._annotate = annotate
        self._wants_usage = wants_usage
        self._unfinished = choices
        self.framer = Framer()
        self.events = 0
        self.failed = False
        """The worker sent an error event."""
        self.closed = False
        self._usage: Fields | None = None
        self._usage_chunk: Fields = {}
        self._finishing: Fields = {}
        self._held: Fields | None = None
        self._head = self._tail = _NO_SHAPE

    @property
    def complete(self) -> bool:
        """Whether the client has been told the outcome, or `close` can tell it."""
        return self.closed or self.failed or self._unfinished <= 0

    def feed(self, read: bytes) -> bytes:
        """The bytes to send on for one network read."""
        # Most events differ from the one before only inside one string, and need no search.
        head, tail = self._head, self._tail
        if read.startswith(head) and read.endswith(tail):
            text = read[len(head) : -len(tail)]
            if text and QUOTE not in text:
                self.events += 1
                return read
        self._head = _NO_SHAPE
        events = self.framer.feed(read)
        if self._held or _finishes(events) or _has_usage(events):
            return b"".join(map(self._rewrite, split_events(events)))
        if _has_error(events) or _is_done(events):
            return b"".join(map(self._rewrite, split_events(events)))
        self.events += events.count(b"data:")
        if events is read and (shape := _shape_of(events)):
            self._head, self._tail = shape.groups()
        return events

    def close(self) -> bytes:
        """The last events: whatever was held back, with usage, and then `[DONE]`."""
        if self.closed:
            return b""
        self.closed = True
        if self.failed:
            return DONE
        usage = self._annotate(self._usage, self.events)
        if self._held and (not self._wants_usage or self._held.get("usage")):
            self._held = self._usage_chunk | self._held | {"usage": usage}
        if not self._wants_usage:
            return self.flush() + DONE
        last = (self._usage_chunk or self._finishing) | {"choices": [], "usage": usage}
        return self.flush() + encode_event(last) + DONE

    def flush(self) -> bytes:
        held, self._held = self._held, None
        return encode_event(held) if held else b""

    def _rewrite(self, event: bytes) -> bytes:
        if not (self._held or _finishes(event) or _has_usage(event) or _has_error(event)):
            if _is_done(event) and event_data(event) == b"[DONE]":
                return self.close()
            self.events += event.startswith(b"data:")
            return event
        data = event_data(event)
        if data == b"[DONE]":
            return self.close()
        try:
            chunk = msgspec.json.decode(data, type=Fields)
        except (ValueError, RecursionError):
            return event
        return self._rewrite_chunk(chunk, event)

    def _rewrite_chunk(self, chunk: Fields, event: bytes) -> bytes:
        self.failed |= bool(chunk.get("error"))
        choices, usage = chunk.get("choices"), chunk.get("usage")
        if isinstance(usage, dict):
            self._usage = usage
            if not choices and not self.failed:
                self._usage_chunk = chunk
                return b""
        self.events += 1
        choices = choices if isinstance(choices, list) else []
        finished = sum(isinstance(c, dict) and bool(c.get("finish_reason")) for c in choices)
        earlier = self.flush()
        if finished:
            self._unfinished -= finished
            self._finishing = chunk
            if usage or not self._wants_usage:
                self._held = chunk
                return earlier
        return earlier + event
