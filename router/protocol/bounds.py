"""The limits on a request's JSON, so that no body costs much time or memory.

Building a million objects holds the GIL for a second, even in a thread. So a large body is counted
before it is parsed.
"""

import asyncio
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from router.protocol.errors import ApiError
from router.protocol.request import Fields, parse_body

MOST_DEPTH = 128
MOST_MESSAGES = 20_000
MOST_PARTS = 20_000
MOST_TOOLS = 2048
MOST_FIELDS = 1000
"""At the top level."""
MOST_KEY_BYTES = 4096
KEY_FIELDS = ("model", "cache_salt", "extra_key", "lora_path")
"""They name a prompt's cache, and are hashed several times."""
MOST_STRUCTURE = 2**18
"""Objects, lists and strings together. A field's name counts twice, as it costs that much."""
MOST_VALUES = 1_250_000
"""Enough for a million token ids."""
MOST_TEXT_BYTES = 16 * 2**20
"""Some four million tokens. Rendering copies text several times, and inline media not at all."""

LARGE_BODY = 2**19
"""No smaller body can pass the last three limits."""
MANY_CONTAINERS = 4000
_PIECE = 2**18
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"{[:,'))
_CONTAINERS = frozenset({dict, list})
_find_media = re.compile(rb'"data(?::[\w/+.\\-]{1,64};base64,|"\s{0,8}:\s{0,8}")').search


class Parsed(NamedTuple):
    """A request's JSON, found to be within the limits."""

    fields: Fields
    heavy: bool
    """Whether work on all of it could hold the event loop for more than a few milliseconds."""


def parse_request(body: bytes) -> Parsed:
    if large := len(body) > LARGE_BODY:
        _check_counts(_outside_strings(body))
        _check(text_bytes(body), MOST_TEXT_BYTES, "bytes besides inline media")
    fields = parse_body(body)
    levels = list(_levels(fields))
    _check_fields(fields)
    if large:  # Templates are given these parsed.
        calls = (each for level in levels for each in level if type(each) is dict)
        texts = (call.get("arguments") for call in calls)
        _check_counts(text.encode() for text in texts if type(text) is str)
    return Parsed(fields, large or sum(map(len, levels)) > MANY_CONTAINERS)


def text_bytes(body: bytes) -> int:
    """A body's size without the images and sounds that are in it as base64."""
    size, end = len(body), 0
    while (found := _find_media(body, end)) and (end := body.find(b'"', found.end())) > 0:
        size -= end - found.end()
    return size


async def in_thread_if[T](heavy: bool, work: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.to_thread(work, *arguments) if heavy else work(*arguments)


def _outside_strings(body: bytes) -> Iterator[bytes]:
    """The punctuation of JSON text, with every string made empty, a piece at a time."""
    in_string, escape = False, b""
    for start in range(0, len(body), _PIECE):
        piece = (escape + body[start : start + _PIECE]).replace(b"\\\\", b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        runs = piece.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE).split(b'"')
        runs[not in_string :: 2] = [b""] * len(runs[not in_string :: 2])
        yield b'"'.join(runs)
        in_string ^= len(runs) % 2 == 0


def _check_counts(pieces: Iterator[bytes]) -> None:
    marks = quotes = values = 0
    for piece in pieces:
        marks += piece.count(b"{") + piece.count(b"[") + piece.count(b":")
        quotes, values = quotes + piece.count(b'"'), values + piece.count(b",")
        _check(marks + quotes // 2, MOST_STRUCTURE, "objects, lists and strings")
        _check(values, MOST_VALUES, "values")


def _levels(fields: Fields) -> Iterator[list[Any]]:
    """The objects and lists at each depth."""
    level: list[Any] = [fields]
    for _ in range(MOST_DEPTH):
        yield level
        level = [
            value
            for container in level
            for value in (container.values() if type(container) is dict else container)
            if type(value) in _CONTAINERS
        ]
        if not level:
            return
    message = f"The request body is nested too deeply: the limit is {MOST_DEPTH} levels."
    raise ApiError(400, message, code="invalid_json")


def _check_fields(fields: Fields) -> None:
    _check(len(fields), MOST_FIELDS, "top-level fields")
    for name in fields.keys() & KEY_FIELDS:
        _check(len(msgspec.json.encode(fields[name])), MOST_KEY_BYTES, f"bytes in `{name}`")
    _check(_length(fields.get("tools")), MOST_TOOLS, "tools")
    turns = fields.get("messages") or fields.get("input")
    messages = [each for each in turns if type(each) is dict] if type(turns) is list else []
    _check(len(messages), MOST_MESSAGES, "messages")
    parts = sum([_length(message.get("content")) for message in messages])
    _check(parts + _length(fields.get("system")), MOST_PARTS, "content parts")


def _length(value: object) -> int:
    return len(value) if type(value) is list else 0


def _check(count: int, most: int, what: str) -> None:
    if count > most:
        raise ApiError(413, f"The request is over the limit of {most:,} {what}.", code="too_large")
