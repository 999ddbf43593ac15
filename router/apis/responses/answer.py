"""A chat's answer as a Response, and as its events."""

import re
import time
from itertools import count

from router.apis.continuation import Resumption
from router.apis.responses.tools import Flattened, flatten
from router.apis.shapes import inner, present
from router.apis.writer import Block, Ending, Writer
from router.protocol.request import Fields

ECHOED: Fields = {
    **dict.fromkeys(("model", "instructions", "metadata", "max_output_tokens", "reasoning")),
    **dict.fromkeys(("temperature", "top_p", "text", "user", "previous_response_id")),
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "truncation": "disabled",
}
"""The request's fields that a response repeats, each with its default."""
INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
PARTS = {"text": "output_text", "reasoning": "reasoning_text"}

_sequence_numbers = re.compile(rb'"sequence_number":\s*(\d{1,15})').findall


def next_sequence_number(latest: bytes) -> int:
    """After the events that a client was last sent."""
    return max(map(int, _sequence_numbers(latest)), default=-1) + 1


class ResponseWriter(Writer):
    """Calls go back under the names and kinds that the request gave its tools."""

    def __init__(self, fields: Fields) -> None:
        super().__init__()
        given = present(**{name: fields.get(name) for name in ECHOED})
        self._response: Fields = ECHOED | given | {"object": "response", "store": False}
        self._tools = {tool.name: tool for tool in flatten(fields)}
        self._items: list[Fields] = []
        self._item_id = ""
        self._numbers = count()

    def begin(self, answer_id: str, prompt_tokens: int) -> None:
        self._response |= {"id": answer_id, "created_at": int(time.time()), "status": "in_progress"}
        self._response |= {"output": [], "usage": None, "error": None, "incomplete_details": None}
        self._emit("created", response=self._response)
        self._emit("in_progress", response=self._response)

    def resume(self, sent: Resumption) -> None:
        super().resume(sent)
        self._numbers = count(next_sequence_number(sent.latest))
        for event in sent.opening:
            self._response = inner(event, "response") or self._response
            self._item_id = inner(event, "item").get("id") or self._item_id

    def _opened(self, block: Block) -> None:
        prefix = {"text": "msg", "reasoning": "rs", "call": "fc"}[block.kind]
        self._item_id = f"{prefix}_{block.id}"
        item = self._item(block, "in_progress")
        if block.kind in PARTS:
            item["content"] = []
        self._emit("output_item.added", output_index=len(self._items), item=item)
        if block.kind in PARTS:
            self._about_item("content_part.added", content_index=0, part=_part(block))

    def _grew(self, block: Block, text: str) -> None:
        if block.kind in PARTS:
            self._about_text(block, "delta", delta=text)
        elif not self._tool(block).is_custom:  # Its input is known only once its JSON is whole.
            self._about_item("function_call_arguments.delta", delta=text)

    def _closed(self, block: Block, complete: bool) -> None:
        item = self._item(block, "completed" if complete else "incomplete")
        if block.kind in PARTS:
            self._about_text(block, "done", text=block.text)
            self._about_item("content_part.done", content_index=0, part=_part(block))
        elif "input" in item:
            self._about_item("custom_tool_call_input.delta", delta=item["input"])
            self._about_item("custom_tool_call_input.done", input=item["input"])
        else:
            item["arguments"] = arguments = item["arguments"] or "{}"
            self._about_item("function_call_arguments.done", name=item["name"], arguments=arguments)
        self._emit("output_item.done", output_index=len(self._items), item=item)
        self._items.append(item)

    def _ended(self, ending: Ending) -> Fields:
        reason = INCOMPLETE.get(ending.finish_reason)
        status = "incomplete" if reason else "completed"
        response = self._response | {"status": status, "output": self._items, "usage": ending.usage}
        response["incomplete_details"] = reason and {"reason": reason}
        self._emit(status, response=response)
        return response

    def _tool(self, call: Block) -> Flattened:
        return self._tools.get(call.name) or Flattened(call.name, {"name": call.name})

    def _item(self, block: Block, status: str) -> Fields:
        item: Fields = {"id": self._item_id, "status": status}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        known = self._tool(block)
        item |= present(
            call_id=block.call_id, name=known.tool.get("name"), namespace=known.namespace
        )
        if not known.is_custom:
            return item | {"type": "function_call", "arguments": block.text}
        text = (block.arguments or {}).get("input")
        return item | {
            "type": "custom_tool_call",
            "input": text if type(text) is str else block.text,
        }

    def _about_text(self, block: Block, what: str, **fields: object) -> None:
        logprobs: Fields = {"logprobs": []} if block.kind == "text" else {}
        self._about_item(f"{PARTS[block.kind]}.{what}", content_index=0, **fields, **logprobs)

    def _about_item(self, kind: str, **fields: object) -> None:
        self._emit(kind, item_id=self._item_id, output_index=len(self._items), **fields)

    def _emit(self, kind: str, **fields: object) -> None:
        number = next(self._numbers)
        self.events.append({"type": f"response.{kind}", "sequence_number": number, **fields})


def _part(block: Block) -> Fields:
    part: Fields = {"type": PARTS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part
