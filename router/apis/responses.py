"""OpenAI's Responses API."""

from typing import Any

from msgspec.structs import replace

from router.apis.agent import AgentCodec, named_event
from router.apis.codec import Asked
from router.apis.shapes import chat_counts, chat_tool, objects, present, tool_call
from router.protocol.errors import ApiError
from router.protocol.request import Fields
from router.protocol.usage import reported_cached, whole_number


class ResponsesCodec(AgentCodec):
    stores_responses = True
    envelope = "response"
    usage_events = last_events = ("response.completed", "response.incomplete")

    def read(self, fields: Fields) -> Asked:
        if fields.get("background"):
            message = "Background responses are not supported: use `stream` instead."
            raise ApiError(400, message, param="background")
        asked = super().read(fields)
        if previous := fields.get("previous_response_id"):  # Only its worker knows how it starts.
            return replace(asked, reads_cache=False, previous_response=previous)
        return asked

    def prompt_fields(self, fields: Fields) -> Fields:
        instructions, items = fields.get("instructions"), fields.get("input")
        messages = [{"role": "system", "content": instructions}] if instructions else []
        for item in [{"content": items}] if isinstance(items, str) else objects(items):
            _add_item(messages, item)
        tools = [chat_tool(tool, tool.get("parameters")) for tool in objects(fields.get("tools"))]
        reasoning = fields.get("reasoning")
        return present(
            messages=messages,
            tools=tools or None,
            reasoning_effort=reasoning.get("effort") if isinstance(reasoning, dict) else None,
            chat_template_kwargs=fields.get("chat_template_kwargs"),
        )

    def chat_usage(self, usage: Fields) -> Fields:
        return chat_counts(
            whole_number(usage.get("input_tokens")) or 0,
            reported_cached({"prompt_tokens_details": usage.get("input_tokens_details")}),
            whole_number(usage.get("output_tokens")) or 0,
        )

    def own_usage(self, chat_usage: Fields) -> Fields:
        prompt, output = chat_usage["prompt_tokens"], chat_usage["completion_tokens"]
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": reported_cached(chat_usage) or 0},
            "output_tokens": output,
            "total_tokens": prompt + output,
        }

    def error_event(self, error: ApiError) -> bytes:
        # The API's event is flat, but OpenAI's clients raise only on a field named `error`.
        nested = error.payload()
        return named_event(nested["error"] | nested | {"type": "error"})


def _add_item(messages: list[Fields], item: Fields) -> None:
    kind = item.get("type")
    if kind == "function_call":
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        call = tool_call(item.get("call_id"), item.get("name"), item.get("arguments"))
        messages[-1].setdefault("tool_calls", []).append(call)
    elif kind == "function_call_output":
        result = _content(item.get("output"))
        messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": result})
    elif kind in (None, "message"):
        messages.append(
            {"role": item.get("role", "user"), "content": _content(item.get("content"))}
        )


def _content(content: Any) -> Any:
    return content if isinstance(content, str) else [_part(part) for part in objects(content)]


def _part(part: Fields) -> Fields:
    if part.get("type") == "input_image":
        return {"type": "image_url", "image_url": {"url": part.get("image_url")}}
    return {"type": "text", "text": part["text"]} if "text" in part else part
