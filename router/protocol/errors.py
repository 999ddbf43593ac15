"""Errors in OpenAI's shape."""

from typing import Any

import msgspec

_STATUS_OF_TYPE = {"invalid_request_error": 400, "rate_limit_error": 429, "overloaded_error": 503}


class ApiError(Exception):
    """A refusal or failure that the client is told of. `message` names the cause."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self.retry_after = retry_after

    @property
    def type(self) -> str:
        if self.status >= 500:
            return "server_error"
        named = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        return named.get(self.status, "invalid_request_error")

    def payload(self) -> dict[str, Any]:
        fields = {"message": self.message, "type": self.type, "param": self.param}
        return {"error": {**fields, "code": self.code}}

    def body(self) -> bytes:
        return msgspec.json.encode(self.payload())


def workers_error(payload: object, status: int | None = None) -> ApiError:
    """Read a worker's error, in any engine's shape. One in a stream has no `status` but its own."""
    fields = payload if isinstance(payload, dict) else {"message": payload}
    if isinstance(inner := fields.get("error"), dict):
        fields = inner
    message, code = str(fields.get("message") or inner or "no cause given"), fields.get("code")
    told = code if type(code) is int and 400 <= code < 600 else None
    status = status or told or _STATUS_OF_TYPE.get(str(fields.get("type")), 502)
    if status >= 500:
        return ApiError(status, f"The worker failed: {message}", code="worker_failed")
    return ApiError(status, message, code=code if isinstance(code, str) else None)


class ClientLeft(Exception):
    """The client closed its connection, or stopped reading, before the answer was complete."""


def body_too_large(limit: int) -> ApiError:
    return ApiError(413, f"The request body is over the limit of {limit} bytes.", code="too_large")


class UnknownModel(ApiError):
    """A request has named a model that is not served."""

    def __init__(self, name: str, served: list[str]) -> None:
        message = f"The model {name[:200]!r} is not served here. Served: {', '.join(served)}."
        super().__init__(404, message, code="model_not_found", param="model")
        self.name = name


def prompt_too_long(tokens: int, limit: int, at_least: bool = False) -> ApiError:
    message = (
        f"This model's maximum context length is {limit} tokens, "
        f"but the request needs {'at least ' if at_least else ''}{tokens}. "
        "Shorten the prompt or ask for fewer tokens."
    )
    return ApiError(400, message, code="context_length_exceeded")
