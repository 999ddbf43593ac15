"""A Responses request as a chat. It makes the same messages and tools of one as vLLM does."""

from typing import Any

from router.apis.responses.tools import flat_name, flatten
from router.apis.shapes import (
    image_part,
    inner,
    objects,
    present,
    sampling,
    tool_call,
    untranslatable,
    with_reasoning,
)
from router.protocol.request import Fields

CALLS = ("function_call", "custom_tool_call")
RESULTS = ("function_call_output", "custom_tool_call_output")
KNOWN_ITEMS = (None, "message", "reasoning", *CALLS, *RESULTS)
KNOWN_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "input_image")
STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt")
KNOWN_TOOLS = ("function", "custom", "namespace", "web_search", "web_search_preview")
"""Agents offer a web search unasked, so that is left out and not refused, as vLLM does."""


def prompt_fields(fields: Fields) -> Fields:
    """All that bears on its tokens. What a chat has no form for is left out."""
    instructions, given = fields.get("instructions"), fields.get("input")
    messages = [{"role": "system", "content": instructions}] if instructions else []
    items = [{"content": given}] if isinstance(given, str) else objects(given)
    for item in items:
        _add_item(messages, item)
    last = items[-1] if items else {}
    unfinished = last.get("status") in ("in_progress", "incomplete") and last.get("role")
    return present(
        messages=messages,
        tools=[tool.for_chat for tool in flatten(fields)] or None,
        reasoning_effort=inner(fields, "reasoning").get("effort"),
        chat_template_kwargs=fields.get("chat_template_kwargs"),
    ) | ({"continue_final_message": True, "add_generation_prompt": False} if unfinished else {})


def as_chat(fields: Fields) -> Fields:
    _check(fields)
    chat = prompt_fields(fields) | sampling(fields)
    choice, form = fields.get("tool_choice"), inner(inner(fields, "text"), "format")
    if isinstance(choice, dict):
        name = flat_name(choice, choice.get("namespace"))
        choice = {"type": "function", "function": {"name": name}}
    if "tools" in chat or choice not in ("auto", "none"):
        chat |= present(tool_choice=choice)
    if "tools" in chat:
        chat |= present(parallel_tool_calls=fields.get("parallel_tool_calls"))
    if form.get("type") == "json_schema":
        described = {name: value for name, value in form.items() if name != "type"}
        chat["response_format"] = {"type": "json_schema", "json_schema": described}
    elif form.get("type") == "json_object":
        chat["response_format"] = form
    return chat | present(max_tokens=fields.get("max_output_tokens"))


def _check(fields: Fields) -> None:
    for name in (*STATEFUL_FIELDS, "top_logprobs"):
        if fields.get(name):
            raise untranslatable(name, f"`{name}`")
    for tool in objects(fields.get("tools")):
        if tool.get("type") not in KNOWN_TOOLS:
            raise untranslatable("tools", "A tool of type", tool.get("type"))
        for each in objects(tool.get("tools")):
            if each.get("type") != "function":
                raise untranslatable("tools", "In a namespace, a tool of type", each.get("type"))
    if (kind := inner(fields, "tool_choice").get("type")) not in (None, "function", "custom"):
        raise untranslatable("tool_choice", "A `tool_choice` of type", kind)
    for item in objects(fields.get("input")):
        if item.get("type") not in KNOWN_ITEMS:
            raise untranslatable("input", "An item of type", item.get("type"))
        for part in objects(item.get("content") or item.get("output")):
            if part.get("type") not in KNOWN_PARTS:
                raise untranslatable("input", "Content of type", part.get("type"))
            if part.get("file_id"):
                raise untranslatable("input", "An image given by `file_id`")


def _add_item(messages: list[Fields], item: Fields) -> None:
    kind, content = item.get("type"), item.get("content")
    if kind in CALLS:
        custom = kind == "custom_tool_call"
        arguments = {"input": item.get("input") or ""} if custom else item.get("arguments")
        call = tool_call(item.get("call_id"), flat_name(item, item.get("namespace")), arguments)
        _assistant(messages).setdefault("tool_calls", []).append(call)
    elif kind in RESULTS:
        result = _content(item.get("output"))
        messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": result})
    elif kind == "reasoning":
        with_reasoning(_assistant(messages, "reasoning"), _text(content or item.get("summary")))
    elif item.get("role") == "assistant":
        _assistant(messages, "content")["content"] = _text(content)
    elif kind in (None, "message"):
        messages.append({"role": item.get("role", "user"), "content": _content(content)})


def _assistant(messages: list[Fields], without: str = "") -> Fields:
    """The message that an item adds to: the items of one turn are one message in a chat."""
    if not messages or messages[-1]["role"] != "assistant" or without in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "".join(str(part.get("text") or part.get("refusal") or "") for part in objects(content))


def _content(content: Any) -> Any:
    return content if isinstance(content, str) else [_part(part) for part in objects(content)]


def _part(part: Fields) -> Fields:
    if part.get("type") == "input_image":
        return image_part(part.get("image_url"))
    return {"type": "text", "text": part["text"]} if "text" in part else part
