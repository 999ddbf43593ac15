"""Reads one chat completion, streamed or whole, and judges whether it is a success."""

from array import array
from typing import Any

import msgspec

from router.protocol.sse import Framer, event_data, split_events


class Failure(Exception):
    """A request failed. `cause` is what failures are counted by."""

    def __init__(self, cause: str, detail: object = "") -> None:
        super().__init__(" ".join(str(detail).split())[:200])
        self.cause = cause


# Typed, so that the decoder skips every other field without building it.
class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Any = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: dict[str, Any] | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class Answer:
    def __init__(self) -> None:
        self.times = array("d")
        """When each chunk with output came. One that holds only a role is not output."""
        self.content: list[str] = []
        self.reasoning: list[str] = []
        self.usage: dict[str, Any] = {}
        self.worker = ""
        self.ended = 0.0
        self._finish_reason: str | None = None
        self._framer = Framer()

    def feed(self, read: bytes, now: float) -> None:
        """Take the next bytes of a stream."""
        for event in split_events(self._framer.feed(read)):
            data = event_data(event)
            if data and data != b"[DONE]":
                self.take(data, now)

    def take(self, data: bytes, now: float) -> None:
        """Take one JSON chunk, or a whole response."""
        try:
            chunk = _decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Failure("malformed", error) from error
        if chunk.error:
            raise Failure("error event", chunk.error)
        if chunk.usage:
            self.usage = chunk.usage
        for choice in chunk.choices or ():
            if choice.finish_reason:
                self._finish_reason = choice.finish_reason
            if delta := choice.delta or choice.message:
                reasoning = delta.reasoning or delta.reasoning_content
                if reasoning:
                    self.reasoning.append(reasoning)
                if delta.content:
                    self.content.append(delta.content)
                if delta.content or reasoning or delta.tool_calls:
                    self.times.append(now)

    def end(self, now: float) -> None:
        """The body is over. Raises `Failure` unless it held a whole answer."""
        self.ended = now
        if self._finish_reason in ("error", "abort"):
            raise Failure("error event", f"the finish reason is {self._finish_reason}")
        if self._finish_reason == "length" and self.usage.get("completion_tokens"):
            # Tokens may have no text: special ones, or the first bytes of a character.
            self.times = self.times or array("d", [now])
        if not self.times:
            raise Failure("empty", "the response held no output")
        if not self._finish_reason:
            raise Failure("cut short", "the response ended without a finish reason")
