"""A Messages request as a chat. It makes the same messages and tools of one as vLLM does."""

from collections.abc import Iterator
from typing import Any

from router.apis.shapes import (
    chat_tool,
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
from router.tokenizer.dialect import Habits
from router.tokenizer.messages import BILLING_HEADER, unbilled

TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
KNOWN_BLOCKS = (
    *("text", "image", "tool_use", "tool_result", "tool_reference"),
    *("thinking", "redacted_thinking"),
)


def prompt_fields(fields: Fields, habits: Habits) -> Fields:
    """All that bears on its tokens. What a chat has no form for is left out."""
    turns, separator = objects(fields.get("messages")), habits.system_separator
    system = _system_texts(fields.get("system"))
    if not habits.takes_late_system:
        late = [turn for turn in turns if turn.get("role") == "system"]
        system += [text for turn in late for text in _system_texts(turn.get("content"))]
        turns = [turn for turn in turns if turn.get("role") != "system"]
    messages = [{"role": "system", "content": separator.join(system)}] if system else []
    tools = [chat_tool(tool, tool.get("input_schema")) for tool in objects(fields.get("tools"))]
    thinks = inner(fields, "thinking").get("type") != "disabled"
    effort = inner(fields, "output_config").get("effort") if thinks else habits.least_effort
    return present(
        messages=messages + [each for turn in turns for each in _chat_messages(turn, separator)],
        tools=tools or None,
        reasoning_effort=effort,
        chat_template_kwargs=fields.get("chat_template_kwargs"),
    )


def as_chat(fields: Fields, habits: Habits) -> Fields:
    _check(fields)
    chat = prompt_fields(fields, habits) | sampling(fields)
    choice, form = inner(fields, "tool_choice"), inner(inner(fields, "output_config"), "format")
    if choice and "tools" in chat:
        named = {"type": "function", "function": {"name": choice.get("name")}}
        chat["tool_choice"] = TOOL_CHOICES.get(str(choice.get("type")), named)
        chat["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
    if schema := form.get("schema"):
        described = {"name": "answer", "schema": schema}
        chat["response_format"] = {"type": "json_schema", "json_schema": described}
    if chat["messages"] and chat["messages"][-1]["role"] == "assistant":
        chat |= {"continue_final_message": True, "add_generation_prompt": False}
    return chat | present(max_tokens=fields.get("max_tokens"), stop=fields.get("stop_sequences"))


def without_billing_line(fields: Fields) -> Fields:
    """The changes that drop it, for engines that would compute every prompt anew."""
    match system := fields.get("system"):
        case str() if system.startswith(BILLING_HEADER):
            return {"system": unbilled(system)}
        case list() if any(text.startswith(BILLING_HEADER) for text in _texts(system)):
            blocks = (each | {"text": unbilled(str(each.get("text")))} for each in objects(system))
            return {"system": [block for block in blocks if block["text"]]}
    return {}


def _check(fields: Fields) -> None:
    for name in ("mcp_servers", "container"):
        if fields.get(name):
            raise untranslatable(name, f"`{name}`")
    for tool in objects(fields.get("tools")):
        if "input_schema" not in tool:
            raise untranslatable("tools", "A tool of type", tool.get("type"))
    blocks = [b for turn in objects(fields.get("messages")) for b in objects(turn.get("content"))]
    within = [each for block in blocks for each in objects(block.get("content"))]
    for block in blocks + within:
        if block.get("type") not in KNOWN_BLOCKS:
            raise untranslatable("messages", "Content of type", block.get("type"))
        if (source := inner(block, "source").get("type")) not in (None, "base64", "url"):
            raise untranslatable("messages", "An image of type", source)


def _chat_messages(turn: Fields, separator: str) -> Iterator[Fields]:
    """A turn's tool results, which are messages of their own in a chat, and then the rest."""
    role, content = turn.get("role"), turn.get("content")
    if role == "system":
        if texts := _system_texts(content):
            yield {"role": role, "content": separator.join(texts)}
        return
    if isinstance(content, str):
        yield {"role": role, "content": content}
        return
    for result in _blocks(content, "tool_result"):
        yield from _tool_messages(result)
    parts = _parts(content, "text", "image")
    calls = [
        tool_call(block.get("id"), block.get("name"), block.get("input") or {})
        for block in _blocks(content, "tool_use")
    ]
    thoughts = [str(block.get("thinking")) for block in _blocks(content, "thinking")]
    said = parts[0].get("text", parts) if len(parts) == 1 else parts or None
    message = present(role=role, content=said, tool_calls=calls or None)
    if thoughts:
        with_reasoning(message, "".join(thoughts))
    if said or role != "user":
        yield message


def _tool_messages(result: Fields) -> Iterator[Fields]:
    content = result.get("content")
    texts = [content] if isinstance(content, str) else _texts(content)
    yield {"role": "tool", "tool_call_id": result.get("tool_use_id"), "content": "\n".join(texts)}
    if images := _parts(content, "image"):  # Chat templates show none in a tool's message.
        yield {"role": "user", "content": images}


def _blocks(content: Any, *kinds: str) -> list[Fields]:
    return [block for block in objects(content) if block.get("type") in kinds]


def _texts(content: Any) -> list[str]:
    return [str(block.get("text")) for block in _blocks(content, "text")]


def _system_texts(content: Any) -> list[str]:
    texts = [content] if isinstance(content, str) else _texts(content)
    return list(filter(None, map(unbilled, texts)))


def _parts(content: Any, *kinds: str) -> list[Fields]:
    parts = []
    for block in _blocks(content, *kinds):
        if source := inner(block, "source"):
            url = (
                source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}"
            )
            parts.append(image_part(url))
        elif text := block.get("text"):
            parts.append({"type": "text", "text": text})
    return parts
