"""Pieces of the chat API's shapes, which the other APIs are read into."""

from typing import Any

import msgspec

from router.protocol.errors import ApiError
from router.protocol.request import Fields

JSON_STRING = rb'"([^"\\]*(?:\\.[^"\\]*)*)"'
SHARED_FIELDS = (
    *("model", "stream", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "user"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
    *("stop_token_ids", "ignore_eos", "min_tokens", "structured_outputs", "cache_salt"),
)
"""They mean the same in a chat. Many are engines' additions."""


def objects(value: Any) -> list[Fields]:
    """The objects in a list. Whether the rest is valid is for the worker to say."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def inner(fields: Fields, name: str) -> Fields:
    """A field that should be an object, or else an empty one."""
    return value if isinstance(value := fields.get(name), dict) else {}


def sampling(fields: Fields) -> Fields:
    return present(**{name: fields.get(name) for name in SHARED_FIELDS})


def untranslatable(param: str, what: str, kind: object = "") -> ApiError:
    named = f"{what} `{str(kind)[:50]}`" if kind != "" else what
    message = f"{named} needs an engine that serves this API, and this model's has only chat."
    return ApiError(400, message, code="unsupported_parameter", param=param)


def with_reasoning(message: Fields, text: str) -> None:
    """Engines read it under one name or the other."""
    message["reasoning"] = message["reasoning_content"] = text


def image_part(url: Any) -> Fields:
    return {"type": "image_url", "image_url": {"url": url}}


def present(**fields: Any) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


def tool_call(call_id: Any, name: Any, arguments: Any) -> Fields:
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def chat_tool(tool: Fields, parameters: Any) -> Fields:
    about = present(name=tool.get("name"), description=tool.get("description"))
    options = present(strict=tool.get("strict"), defer_loading=tool.get("defer_loading"))
    return {"type": "function", "function": about | present(parameters=parameters) | options}


def chat_counts(prompt: int, cached: int | None, output: int) -> Fields:
    details = {"prompt_tokens_details": present(cached_tokens=cached)}
    return {"prompt_tokens": prompt, "completion_tokens": output, **details}
