"""Anthropic's Messages API."""

from typing import Any

import msgspec

from router.apis.agent import AgentCodec, named_event
from router.apis.shapes import chat_counts, chat_tool, objects, present, tool_call
from router.protocol.errors import ApiError
from router.protocol.request import Fields, parse_body
from router.protocol.usage import reported_cached, whole_number

BILLING_HEADER = "x-anthropic-billing-header"
"""Starts a system block that differs in every request, and that engines drop."""
PROMPT_PARTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class MessagesCodec(AgentCodec):
    envelope = "message"
    usage_events = ("message_delta",)
    last_events = ("message_stop",)

    def prompt_fields(self, fields: Fields) -> Fields:
        turns = [{"role": "system", "content": fields.get("system")}]
        turns += objects(fields.get("messages"))
        tools = [chat_tool(tool, tool.get("input_schema")) for tool in objects(fields.get("tools"))]
        return present(
            messages=[message for turn in turns for message in _chat_messages(turn)],
            tools=tools or None,
            chat_template_kwargs=fields.get("chat_template_kwargs"),
        )

    def chat_usage(self, usage: Fields) -> Fields:
        return chat_counts(
            sum(whole_number(usage.get(part)) or 0 for part in PROMPT_PARTS),
            whole_number(usage.get("cache_read_input_tokens")),
            whole_number(usage.get("output_tokens")) or 0,
        )

    def own_usage(self, chat_usage: Fields) -> Fields:
        cached = reported_cached(chat_usage)
        return present(
            input_tokens=chat_usage["prompt_tokens"] - (cached or 0),
            cache_read_input_tokens=cached,
            output_tokens=chat_usage["completion_tokens"],
        )

    def error_body(self, error: ApiError) -> bytes:
        return msgspec.json.encode(_error(error))

    def error_event(self, error: ApiError) -> bytes:
        return named_event(_error(error))

    def worker_error(self, status: int, body: bytes) -> bytes:
        try:
            fields = parse_body(body)
        except ApiError:
            fields = {}
        if fields.get("type") == "error":
            return body
        cause = fields["error"] if isinstance(fields.get("error"), dict) else fields
        message = cause.get("message") or body.decode(errors="replace")
        return self.error_body(ApiError(status, str(message)))


def _error(error: ApiError) -> Fields:
    general = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = ERROR_TYPES.get(error.status, general)
    return {"type": "error", "error": present(type=kind, message=error.message, code=error.code)}


def _chat_messages(turn: Fields) -> list[Fields]:
    """A turn's tool results, which are messages of their own in a chat, and then the rest."""
    role, content = turn.get("role"), turn.get("content")
    if isinstance(content, str):
        return [{"role": role, "content": content}] if content or role != "system" else []
    if role == "system":
        kept = (text for text in _texts(content) if not text.startswith(BILLING_HEADER))
        return _chat_messages({"role": role, "content": "".join(kept)})
    results = [_tool_result(block) for block in _blocks(content, "tool_result")]
    parts = [_part(block) for block in _blocks(content, "text", "image")]
    calls = [
        tool_call(block.get("id"), block.get("name"), block.get("input") or {})
        for block in _blocks(content, "tool_use")
    ]
    thoughts = "".join(str(block.get("thinking")) for block in _blocks(content, "thinking"))
    said = parts[0].get("text", parts) if len(parts) == 1 else parts or None
    rest = present(content=said, tool_calls=calls or None, reasoning=thoughts or None)
    return [*results, {"role": role, **rest}] if rest else results


def _blocks(content: Any, *kinds: str) -> list[Fields]:
    return [block for block in objects(content) if block.get("type") in kinds]


def _texts(content: Any) -> list[str]:
    return [str(block.get("text")) for block in _blocks(content, "text")]


def _part(block: Fields) -> Fields:
    if block["type"] == "text":
        return {"type": "text", "text": block.get("text")}
    return {"type": "image_url", "image_url": {"url": str(block.get("source"))}}


def _tool_result(block: Fields) -> Fields:
    content = block.get("content")
    text = content if isinstance(content, str) else "\n".join(_texts(content))
    return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text}
