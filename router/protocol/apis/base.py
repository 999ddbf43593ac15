"""What sets one API apart from another on the one request path."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec

from router.protocol.errors import ApiError
from router.protocol.request import Fields
from router.protocol.sse import encode_event


class Api:
    """OpenAI's chat API, from which the others differ."""

    chat = True
    """Whether the prompt goes through the chat template."""
    native = True
    """Every worker serves it, and its usage is in the form that the gateway keeps."""
    salted_by: tuple[str, ...] | None = None
    """The engines known to honour `cache_salt` here. None for all that have salts."""

    def prompt_fields(self, fields: Fields) -> Fields | None:
        """The request as the prompt reader takes it, or None if it has no prefix to route by."""
        return fields

    def error_body(self, error: ApiError) -> bytes:
        return error.body()

    def error_event(self, error: ApiError) -> bytes:
        return encode_event(error.payload())

    def worker_error(self, status: int, body: bytes) -> bytes:
        """A worker's own error, as this API's clients can read it."""
        return body


class Completions(Api):
    chat = False


class ByLoad(Api):
    """A call that generates nothing, and goes to the worker with the least to do."""

    native = False

    def __init__(self, salted_by: tuple[str, ...] = (), errors: Api | None = None) -> None:
        self.salted_by, self._errors = salted_by, errors or Api()

    def prompt_fields(self, fields: Fields) -> None:
        return None

    def error_body(self, error: ApiError) -> bytes:
        return self._errors.error_body(error)

    def worker_error(self, status: int, body: bytes) -> bytes:
        return self._errors.worker_error(status, body)


class AgentApi(Api, ABC):
    """An API with usage fields of its own, whose stream is made of named events."""

    native = False
    salted_by = ("vllm",)
    envelope: str
    """The field in which an event carries the whole answer so far."""
    usage_events: tuple[str, ...]
    last_events: tuple[str, ...]

    @abstractmethod
    def chat_usage(self, usage: Fields) -> Fields:
        """Its usage under the chat API's names."""

    @abstractmethod
    def own_usage(self, chat_usage: Fields) -> Fields:
        """The reverse, with only the counts that the API requires."""


def named_event(payload: Fields) -> bytes:
    return b"event: %b\n%b" % (str(payload.get("type")).encode(), encode_event(payload))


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
