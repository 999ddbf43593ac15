"""Errors in OpenAI's shape."""

from typing import Any

import msgspec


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


class ClientLeft(Exception):
    """The client closed its connection, or stopped reading, before the answer was complete."""


def unknown_model(name: str, served: list[str]) -> ApiError:
    message = f"The model {name[:200]!r} is not served here. Served: {', '.join(served)}."
    return ApiError(404, message, code="model_not_found", param="model")


def prompt_too_long(tokens: int, limit: int, at_least: bool = False) -> ApiError:
    message = (
        f"This model's maximum context length is {limit} tokens, "
        f"but the request needs {'at least ' if at_least else ''}{tokens}. "
        "Shorten the prompt or ask for fewer tokens."
    )
    return ApiError(400, message, code="context_length_exceeded")
