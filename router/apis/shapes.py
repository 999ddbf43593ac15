"""Pieces of the chat API's shapes, which the other APIs are read into."""

from typing import Any

import msgspec

from router.protocol.request import Fields


def objects(value: Any) -> list[Fields]:
    """The objects in a list. Whether the rest is valid is for the worker to say."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def present(**fields: Any) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


def tool_call(call_id: Any, name: Any, arguments: Any) -> Fields:
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def chat_tool(tool: Fields, parameters: Any) -> Fields:
    about = present(name=tool.get("name"), description=tool.get("description"))
    return {"type": "function", "function": about | present(parameters=parameters)}


def chat_counts(prompt: int, cached: int | None, output: int) -> Fields:
    details = {"prompt_tokens_details": present(cached_tokens=cached)}
    return {"prompt_tokens": prompt, "completion_tokens": output, **details}
