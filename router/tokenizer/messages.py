"""OpenAI messages and tools, in the form that an engine hands to a chat template."""

from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest

from router.protocol.errors import ApiError
from router.tokenizer.dialect import Dialect

Message = dict[str, Any]

_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
BILLING_HEADER = "x-anthropic-billing-header"
"""Starts a line of Claude Code's system prompt that differs in every request."""


class Conversation(NamedTuple):
    messages: list[Message]
    has_media: bool


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, f"`{param}` {problem}", param=param)


def read_messages(raw: Any, dialect: Dialect, as_parts: bool = False) -> Conversation:
    """Checked messages, whose content is a list of text parts if `as_parts`, else a string."""
    if not isinstance(raw, list) or not raw:
        raise invalid("messages", "must be a list of at least one message.")
    messages, has_media = [], False
    for index, message in enumerate(raw):
        # Most of a long chat needs no change, and this loop runs over all of it at every turn.
        if (
            not as_parts
            and type(message) is dict
            and len(message) == 2
            and type(message.get("content")) is str
            and message.get("role") in ("user", "assistant")
        ):
            messages.append(message)
            continue
        rewritten, media = _read_message(message, f"messages[{index}]", dialect, as_parts)
        messages.append(rewritten)
        has_media |= media
    return Conversation(messages, has_media)


def _read_message(raw: Any, where: str, dialect: Dialect, as_parts: bool) -> tuple[Message, bool]:
    if not isinstance(raw, dict) or not isinstance(role := raw.get("role"), str):
        raise invalid(where, "must be an object with a `role`.")
    texts, has_media = _read_content(raw.get("content"), f"{where}.content")
    if role == "system":
        texts = _without_billing_header(texts)
    message: Message = {"role": role, "content": dialect.part_separator.join(texts)}
    if as_parts and (role != "tool" or has_media):
        message["content"] = [{"type": "text", "text": text} for text in texts]
    if role == "assistant":
        message |= _assistant_fields(raw, where)
    if role == "tool" and raw.get("tool_call_id") is not None:
        message["tool_call_id"] = raw["tool_call_id"]
    if isinstance(raw.get("name"), str):
        message["name"] = raw["name"]
    return message, has_media


def _read_content(content: Any, where: str) -> tuple[list[str], bool]:
    """The text of each part, and whether any of them stands for media."""
    if content is None:
        return [], False
    if isinstance(content, str):
        return [content], False
    if not isinstance(content, list):
        raise invalid(where, "must be a string, a list of parts or null.")
    texts, has_media = [], False
    for part in content:
        match part:
            case str():
                texts.append(part)
            case {"type": str(kind)} if kind not in _TEXT_KEYS:
                texts.append(_media_name(kind, part))
                has_media = True
            case {"type": str(kind)} if isinstance(text := part.get(_TEXT_KEYS[kind]), str):
                texts.append(text)
            case _:
                raise invalid(where, "has a part without a `type`, or a text part without text.")
    return texts, has_media


def _media_name(kind: str, part: dict[str, Any]) -> str:
    """Text that stands for an image, a video or a sound, so that its identity enters the prefix."""
    identity = part.get("uuid") or part.get(kind) or part
    return f"<media {xxh3_64_hexdigest(msgspec.json.encode([kind, identity], order='sorted'))}>"


def unbilled(text: str) -> str:
    """A system prompt without its billing line."""
    return text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text


def _without_billing_header(texts: list[str]) -> list[str]:
    return [unbilled(text) for text in texts if not text.startswith(BILLING_HEADER) or "\n" in text]


def _assistant_fields(raw: Message, where: str) -> Message:
    fields: Message = {}
    if calls := raw.get("tool_calls"):
        calls = _with_functions(calls, f"{where}.tool_calls")
        fields["tool_calls"] = [call | {"function": _parsed(call["function"])} for call in calls]
    reasoning = raw.get("reasoning")
    if reasoning is None:
        reasoning = raw.get("reasoning_content")
    if reasoning is not None:
        fields |= dict.fromkeys(("reasoning", "reasoning_content"), reasoning)
    return fields


def _parsed(function: dict[str, Any]) -> dict[str, Any]:
    """Templates expect a call's arguments as an object, and clients send them as JSON text."""
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments)
        except ValueError, RecursionError:
            arguments = None
    return function | {"arguments": arguments if isinstance(arguments, dict) else {}}


def _with_functions(items: Any, where: str) -> list[dict[str, Any]]:
    if isinstance(items, list) and all(
        isinstance(item, dict) and isinstance(item.get("function"), dict) for item in items
    ):
        return items
    raise invalid(where, "must be a list of objects, each with a `function` object.")


def read_tools(raw: Any, dialect: Dialect) -> list[dict[str, Any]] | None:
    if not raw:
        return None
    tools = _with_functions(raw, "tools")
    return list(map(_fixed_form, tools)) if dialect.rewrites_tools else tools


def _fixed_form(tool: dict[str, Any]) -> dict[str, Any]:
    function, deferred = tool["function"], tool.get("defer_loading")
    outer = {} if deferred is None else {"defer_loading": deferred}
    fixed = {key: function.get(key) for key in ("name", "description", "parameters")}
    fixed |= {
        key: function[key] for key in ("strict", "defer_loading") if function.get(key) is not None
    }
    return {"type": "function", "function": fixed | outer | fixed, **outer}


def merge_developer_role(messages: list[Message], as_parts: bool) -> list[Message]:
    """For a template without that role: all instructions become one opening system message."""
    if "developer" not in [message["role"] for message in messages]:
        return messages
    roles = ("system", "developer")
    contents = [message["content"] for message in messages if message["role"] in roles]
    if as_parts:
        contents = ["\n".join(part["text"] for part in parts) for parts in contents]
    text = "\n\n".join(filter(None, contents))
    system = {"role": "system", "content": [{"type": "text", "text": text}] if as_parts else text}
    return [system, *(message for message in messages if message["role"] not in roles)]
