"""API keys on the wire."""

import ipaddress

from starlette.types import Scope

from router.protocol.errors import ApiError


def presented_key(scope: Scope) -> bytes:
    """From `Authorization: Bearer`, or from `x-api-key`, which Anthropic's clients use."""
    for name, value in scope["headers"]:
        if name == b"authorization" and value[:7].lower() == b"bearer ":
            return bytes(value[7:].strip())
        if name == b"x-api-key":
            return bytes(value)
    return b""


def wrong_key(key: bytes, kind: str = "API key") -> ApiError:
    message = f"The {kind} is not valid." if key else f"Send an {kind}: Authorization: Bearer KEY."
    return ApiError(401, message, code="invalid_api_key")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
