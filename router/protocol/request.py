"""Reading a request's JSON, and changing a field without disturbing the others."""

from typing import Any

import msgspec

from router.protocol.errors import ApiError

Fields = dict[str, Any]
ABSENT = object()
"""As a change: leave the field out."""
_decode_fields = msgspec.json.Decoder(Fields).decode
_decode_raw = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def parse_body(body: bytes) -> Fields:
    try:
        return _decode_fields(body)
    except RecursionError:
        raise ApiError(400, "The request body is nested too deeply.", code="invalid_json") from None
    except ValueError as error:
        message = f"The request body is not a JSON object: {error}"
        raise ApiError(400, message, code="invalid_json") from None


def with_fields(body: bytes, changes: Fields) -> bytes:
    """`body` with some top-level fields replaced. Every other value keeps its exact bytes."""
    fields = _decode_raw(body) | changes
    return msgspec.json.encode(
        {name: value for name, value in fields.items() if value is not ABSENT}
    )


def wants_usage(fields: Fields) -> bool:
    options = fields.get("stream_options")
    return isinstance(options, dict) and bool(options.get("include_usage"))
