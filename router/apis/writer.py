"""Writes a chat's answer in an API whose answers are a list of blocks: Messages or Responses."""

import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from router.apis.continuation import Resumption
from router.apis.shapes import objects
from router.protocol.request import Fields

Kind = Literal["reasoning", "text", "call"]


@dataclass(eq=False, slots=True)
class Block:
    """A stretch of reasoning or of text, or one tool call with its arguments as the text."""

    kind: Kind
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    name: str = ""
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Fields | None:
        """A call's, once they are a whole JSON object."""
        try:
            return msgspec.json.decode(self.text, type=Fields)
        except ValueError, RecursionError:
            return None


class Ending(NamedTuple):
    """How a chat's answer ended."""

    finish_reason: str
    stop_text: str | None
    usage: Fields
    """In the writer's own API."""


class Writer(ABC):
    """One answer. Give it the chat's deltas and then its ending, and take `events` as they come.

    Blocks follow one another, but a chat may interleave its calls. So whatever comes while a call
    is unfinished waits for the end.
    """

    def __init__(self) -> None:
        self.events: list[Fields] = []
        self._blocks: list[Block] = []
        self._calls: dict[object, Block] = {}
        self._waiting: list[Block] = []

    @abstractmethod
    def begin(self, answer_id: str, prompt_tokens: int) -> None: ...

    def resume(self, sent: Resumption) -> None:
        """In place of `begin`: the client has had the opening events, and the start of a text."""
        self._blocks.append(Block("text", pieces=list(sent.chunks)))

    def add(self, delta: Fields) -> None:
        """A whole message counts as one delta."""
        reasoning = delta.get("reasoning") or delta.get("reasoning_content")
        self._add_text("reasoning", reasoning)
        self._add_text("text", delta.get("content") or delta.get("refusal"))
        for position, call in enumerate(objects(delta.get("tool_calls"))):
            function = call["function"] if isinstance(call.get("function"), dict) else {}
            if (block := self._calls.get(index := call.get("index", position))) is None:
                block = self._calls[index] = Block("call", name=str(function.get("name") or ""))
                block.call_id = str(call.get("id") or f"call_{block.id}")
                self._start(block)
            self._extend(block, function.get("arguments"))

    def end(self, ending: Ending) -> Fields:
        """Returns the whole answer."""
        for block in self._waiting or ([] if self._blocks else [Block("text")]):
            pieces, block.pieces = block.pieces, []
            self._open(block)
            self._extend(block, "".join(pieces))
        self._closed(self._blocks[-1], ending.finish_reason != "length")
        return self._ended(ending)

    def _add_text(self, kind: Kind, text: object) -> None:
        if text:
            blocks = self._waiting or self._blocks
            if not blocks or blocks[-1].kind != kind:
                self._start(Block(kind))
            self._extend((self._waiting or self._blocks)[-1], text)

    def _start(self, block: Block) -> None:
        last = self._blocks[-1] if self._blocks else None
        if self._waiting or (last and last.kind == "call" and last.arguments is None):
            self._waiting.append(block)
        else:
            self._open(block)

    def _open(self, block: Block) -> None:
        if self._blocks:
            self._closed(self._blocks[-1], True)
        self._blocks.append(block)
        self._opened(block)

    def _extend(self, block: Block, text: object) -> None:
        if text and isinstance(text, str):
            block.pieces.append(text)
            if block is self._blocks[-1]:
                self._grew(block, text)

    @abstractmethod
    def _opened(self, block: Block) -> None: ...

    @abstractmethod
    def _grew(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def _closed(self, block: Block, complete: bool) -> None:
        """These three are called for the last of `_blocks`, and add to `events`."""

    @abstractmethod
    def _ended(self, ending: Ending) -> Fields: ...
