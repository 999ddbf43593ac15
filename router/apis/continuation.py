"""Continuing a chat or a completion on another worker, from the text that its client has had.

That text becomes the end of the prompt: as token ids where they are known, because text does not
always tokenize as it was generated. Whatever depends on where the answer began would go wrong: a
grammar starts again, a seed draws other tokens, and parsers lose their place.
"""

from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

import msgspec

from router.protocol.request import Fields
from router.protocol.sse import event_data, split_events
from router.protocol.usage import whole_number

UNCONTINUABLE = (
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("json_schema", "regex", "ebnf", "grammar", "functions"),
    *("presence_penalty", "frequency_penalty", "use_beam_search", "thinking_token_budget"),
    *("echo", "suffix", "return_token_ids", "prompt_logprobs"),
    *("truncate_prompt_tokens", "input_ids", "prompt_embeds"),
)
LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "n_predict", "min_tokens")
DEFAULT_COMPLETION_TOKENS = 16
BETWEEN = b'","'


class Resumption(NamedTuple):
    """What a client has had of an answer, as the attempt that continues it needs to know."""

    chunks: list[str]
    """The text of each. Most are one token."""
    identity: Fields
    """Their `id` and `created`."""
    opening: list[Fields]
    latest: bytes
    """Of a Messages or Responses stream: the events before its text, and the last ones sent."""
    tokens: int = 0
    counted: bool = True
    """False if no tokenizer was at hand, so that `tokens` is a count of chunks."""
    prompt_ids: list[int] | None = None
    """The first prompt's tokens and then the chunks', where both are known."""
    overlap: str = ""
    """White space at the end, which is left out of a chat's text as templates may trim it."""


class _Choice(msgspec.Struct):
    index: int = 0
    text: str | None = None
    delta: Fields = {}
    finish_reason: str | None = None


class _Chunk(msgspec.Struct):
    id: Any = None
    created: Any = None
    choices: list[_Choice] = []


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class Transcript:
    """The text of one attempt's stream."""

    __slots__ = ("escaped", "identity", "latest", "open", "opening")

    def __init__(self) -> None:
        self.escaped = bytearray()
        """Each chunk's text as in JSON, then `BETWEEN`. So most are added without being decoded."""
        self.identity: Fields = {}
        self.opening: list[Fields] = []
        self.latest = b""
        """These three are as in a `Resumption`."""
        self.open = True
        """False once the stream has finished, or has held anything but one choice's text."""

    @property
    def chunks(self) -> list[str]:
        return msgspec.json.decode(b'["' + self.escaped + b'"]', type=list[str])[:-1]

    def add(self, events: bytes) -> None:
        try:
            for data in filter(None, map(event_data, split_events(events))):
                self._add_chunk(_decode_chunk(data))
        except ValueError, RecursionError:
            self.open = False

    def _add_chunk(self, chunk: _Chunk) -> None:
        if not self.identity:
            self.identity = {"id": chunk.id, "created": chunk.created}
        for choice in chunk.choices:
            text = choice.delta.pop("content", None) or choice.text or ""
            choice.delta.pop("role", None)
            if choice.index or choice.finish_reason or any(choice.delta.values()):
                self.open = False
            if text:
                self.escaped += msgspec.json.encode(str(text))[1:-1] + BETWEEN


def can_continue(fields: Fields, chat: bool) -> bool:
    if any(map(fields.get, UNCONTINUABLE)) or fields.get("seed") is not None:
        return False
    plain = (
        fields.get("n") in (None, 1)
        and fields.get("best_of") in (None, 1)
        and (fields.get("logprobs") is None or fields["logprobs"] is False)
        and fields.get("response_format") in (None, {"type": "text"})
        and fields.get("tool_choice") in (None, "auto", "none")
    )
    match fields:
        case {"continue_final_message": True, "messages": [*_, {"content": str()}]} if chat:
            return plain
        case {"continue_final_message": True} | {"add_generation_prompt": False}:
            return False
        case {"messages": list()} if chat:
            return plain
        case {"prompt": str() | [str()]} if not chat:
            return plain
    return False


def prompt_with(fields: Fields, chat: bool, text: str) -> Fields:
    """The changes that make a request go on after `text`."""
    if not text:
        return {}
    if not chat:
        return {"prompt": "".join(fields["prompt"]) + text}
    messages = fields["messages"]
    if fields.get("continue_final_message"):
        messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + text}]
    else:
        messages = [*messages, {"role": "assistant", "content": text}]
    return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


def lengths_after(fields: Fields, chat: bool, tokens: int) -> Fields:
    """The changes that leave a request what remains of its limits on output."""
    given = fields if chat else {"max_tokens": DEFAULT_COMPLETION_TOKENS} | fields
    return {
        name: max(length - tokens, int(name != "min_tokens"))
        for name in LENGTH_FIELDS
        if (length := whole_number(given.get(name)))
    }


class Splicer:
    """Makes the chunks of a continuation look like more of the same answer."""

    def __init__(self, resumption: Resumption) -> None:
        self._identity, self._overlap = resumption.identity, resumption.overlap

    def edit(self, chunk: Fields) -> None:
        chunk |= {name: value for name, value in self._identity.items() if value is not None}
        for choice in chunk.get("choices") or ():
            if not isinstance(choice, dict) or not isinstance(delta := choice.get("delta"), dict):
                continue
            delta.pop("role", None)
            if self._overlap and isinstance(text := delta.get("content"), str):
                repeated = len(list(takewhile(bool, map(eq, self._overlap, text, strict=False))))
                delta["content"] = text[repeated:]
                self._overlap = "" if text[repeated:] else self._overlap[repeated:]


def as_one_request(usage: Fields, resumption: Resumption) -> None:
    """Move the repeated text from a continuation's prompt to its output."""
    whole = whole_number(usage.get("prompt_tokens")) or 0
    usage["prompt_tokens"] = prompt = max(whole - resumption.tokens, 0)
    usage["completion_tokens"] = (
        (whole_number(usage.get("completion_tokens")) or 0) + whole - prompt
    )
    usage["prefix_cached_tokens"] = min(usage["prefix_cached_tokens"], prompt)
    details = usage.get("prompt_tokens_details")
    if isinstance(details, dict) and (whole_number(details.get("cached_tokens")) or 0) > prompt:
        details["cached_tokens"] = prompt
    for name in ("queue_time", "prefill_time", "decoding_time"):
        usage.pop(name, None)
    if not resumption.counted:
        usage["usage_estimated"] = True
