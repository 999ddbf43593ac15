"""A chat's answer as a Message, and as its events."""

from router.apis.writer import Block, Ending, Writer
from router.protocol.request import Fields

DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}


class MessageWriter(Writer):
    """Thinking gets a signature because clients require one. Nothing checks it."""

    def __init__(self, model: object) -> None:
        super().__init__()
        self._message: Fields = {"type": "message", "role": "assistant", "model": model}

    def begin(self, answer_id: str, prompt_tokens: int) -> None:
        self._message |= {"id": answer_id, "stop_reason": None, "stop_sequence": None}
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        message = self._message | {"content": [], "usage": usage}
        self.events.append({"type": "message_start", "message": message})

    def _opened(self, block: Block) -> None:
        self._about_block("start", content_block=_content(block))

    def _grew(self, block: Block, text: str) -> None:
        kind, name = DELTAS[block.kind]
        self._about_block("delta", delta={"type": kind, name: text})

    def _closed(self, block: Block, complete: bool) -> None:
        if block.kind == "reasoning":
            self._about_block("delta", delta={"type": "signature_delta", "signature": block.id})
        self._about_block("stop")

    def _ended(self, ending: Ending) -> Fields:
        calls = [block for block in self._blocks if block.kind == "call"]
        reason = STOP_REASONS.get(ending.finish_reason)
        if not reason and any(call.pieces and call.arguments is None for call in calls):
            raise ValueError("a call's arguments are not a JSON object")
        usual = "tool_use" if calls else "stop_sequence" if ending.stop_text else "end_turn"
        stop = {
            "stop_reason": reason or usual,
            "stop_sequence": None if calls else ending.stop_text,
        }
        self.events.append({"type": "message_delta", "delta": stop, "usage": ending.usage})
        self.events.append({"type": "message_stop"})
        content = list(map(_content, self._blocks))
        return self._message | stop | {"content": content, "usage": ending.usage}

    def _about_block(self, what: str, **fields: object) -> None:
        index = len(self._blocks) - 1
        self.events.append({"type": f"content_block_{what}", "index": index, **fields})


def _content(block: Block) -> Fields:
    if block.kind == "call":
        named = {"id": block.call_id, "name": block.name}
        return {"type": "tool_use", **named, "input": block.arguments or {}}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": block.id}
    return {"type": "text", "text": block.text}
