"""A request as plain bytes, to route by when its tokens cannot be known."""

from contextlib import suppress
from typing import Any

import msgspec

from router.protocol.errors import ApiError
from router.protocol.request import Fields
from router.tokenizer.dialect import Dialect
from router.tokenizer.messages import read_messages

# Templates put these near the start of the prompt, so they come first here too.
_PREAMBLE = ("chat_template", "tools", "documents", "chat_template_kwargs", "reasoning_effort")


def canonical_chat(fields: Fields, dialect: Dialect) -> bytes:
    """Left open at the end, so that each turn of a chat extends the one before."""
    preamble = {name: fields[name] for name in _PREAMBLE if fields.get(name)}
    messages = fields.get("messages")
    with suppress(ApiError):  # Messages that make no sense here may make sense to the worker.
        messages = read_messages(messages, dialect).messages
    return canonical_value([preamble, messages]).removesuffix(b"]]")


def canonical_value(value: Any) -> bytes:
    return msgspec.json.encode(value, order="sorted")
