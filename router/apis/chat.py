"""OpenAI's chat and completions APIs. Of a stream, only the few events at its end are decoded."""

import re

import msgspec
from msgspec.structs import replace

from router.apis.codec import Asked, Codec
from router.apis.conceal import conceal
from router.apis.continuation import BETWEEN, Splicer, Transcript
from router.apis.editor import AnswerEditor, Edits
from router.protocol.errors import workers_error
from router.protocol.request import ABSENT, Fields, wants_usage, with_fields
from router.protocol.sse import DONE, encode_event, event_data, split_events
from router.protocol.usage import BYTES_PER_TOKEN, whole_number
from router.tokenizer.dialect import Habits
from router.tokenizer.messages import BILLING_HEADER, unbilled

# Quotes inside JSON strings are escaped, so generated text cannot imitate these. If it could,
# it would only be decoded needlessly. Apart, they run several times faster than as one pattern.
_finishes = re.compile(rb'_reason"\s*:\s*"').search
_has_usage = re.compile(rb'usage"\s*:\s*\{').search
_has_error = re.compile(rb'error"').search
_is_done = re.compile(rb"\[DONE\]").search
_is_aborted = re.compile(rb'"finish_reason"\s*:\s*"(?:abort|error)"').search
_is_empty = re.compile(rb'"delta": ?\{(?:"role": ?"\w+"|"\w+": ?(?:""|null)|, ?)*\}').search
_shape_of = re.compile(
    rb'(data: .*"(content|text|reasoning\w*)": ?")[^"\n]*("[^\n]*\n\n)'
).fullmatch
_NO_SHAPE = b"\xff"
"""No UTF-8 starts with this."""
QUOTE = ord('"')
ABORTED = "it aborted the request"


def _is_notable(events: bytes) -> bool:
    return bool(_finishes(events) or _has_usage(events) or _has_error(events) or _is_done(events))


class _Completion(msgspec.Struct):
    usage: Fields | None = None
    choices: msgspec.Raw = msgspec.Raw()
    error: object = None


_decode_completion = msgspec.json.Decoder(_Completion).decode


class ChatCodec(Codec):
    """`/v1/chat/completions`."""

    universal = True
    salted_by = None
    one_token = {"max_tokens": 1} | dict.fromkeys(
        ("max_completion_tokens", "min_tokens", "n", "best_of"), ABSENT
    )

    def read(self, fields: Fields) -> Asked:
        asked, changes = super().read(fields), _without_billing_line(fields)
        if not asked.streamed:
            return replace(asked, changes=changes) if changes else asked
        # Workers report usage in a stream only when asked, so the gateway always asks.
        wanted, options = wants_usage(fields), fields.get("stream_options") or {}
        if not wanted and isinstance(options, dict):
            changes["stream_options"] = options | {"include_usage": True}
        choices = whole_number(fields.get("n")) or 1
        return replace(asked, changes=changes, wants_usage=wanted, choices=choices)

    def prompt_fields(self, fields: Fields, habits: Habits) -> Fields:
        return fields

    def editor(self, asked: Asked, edits: Edits) -> AnswerEditor:
        kind = ChatEditor if edits.conceal_beyond is None and not edits.resumption else Rewriter
        return kind(edits, asked.wants_usage, asked.choices)


class CompletionsCodec(ChatCodec):
    templated = False

    def read(self, fields: Fields) -> Asked:
        asked = super().read(fields)
        match fields.get("prompt"):
            case [str() | list(), *others] if others:
                further = sum(map(_guess_tokens, others))
                choices = asked.choices * (1 + len(others))
                return replace(asked, choices=choices, further_tokens=further)
        return asked


def _without_billing_line(fields: Fields) -> Fields:
    """Proxies that make chats of Claude Code's requests keep it."""
    match fields.get("messages"):
        case [{"role": "system", "content": str(text)} as first, *rest]:
            if text.startswith(BILLING_HEADER):
                return {"messages": [first | {"content": unbilled(text)}, *rest]}
        case [{"role": "system", "content": [{"text": str(text)} as part, *parts]} as first, *rest]:
            if text.startswith(BILLING_HEADER):
                kept = [part | {"text": unbilled(text)}] if "\n" in text else []
                return {"messages": [first | {"content": kept + parts}, *rest]}
    return {}


def _guess_tokens(prompt: object) -> int:
    if isinstance(prompt, str):
        return len(prompt) // BYTES_PER_TOKEN
    return len(prompt) if isinstance(prompt, list) else 0


class ChatEditor(AnswerEditor):
    """Puts annotated usage where the client expects it, and leaves every other byte alone."""

    transcript: Transcript

    def __init__(self, edits: Edits, wants_usage: bool, choices: int) -> None:
        super().__init__(edits)
        self._wants_usage = wants_usage
        self._unfinished = choices
        self._usage: Fields | None = None
        self._usage_chunk: Fields = {}
        self._finishing: Fields = {}
        self._unsent: Fields | None = None
        self._head = self._tail = _NO_SHAPE
        self.transcript = Transcript()

    def whole(self, body: bytes) -> bytes:
        answer = _decode_completion(body)
        if answer.error or _is_aborted(answer.choices):
            self.error = workers_error({"error": answer.error or ABORTED})
            return body
        usage = self._annotated(answer.usage, len(answer.choices) // BYTES_PER_TOKEN)
        return with_fields(body, {"usage": usage})

    def passes(self, read: bytes) -> bool:
        # Most events differ from the one before only inside one string, and need no search.
        head, tail = self._head, self._tail
        if read.startswith(head) and read.endswith(tail):
            text = read[len(head) : -len(tail)]
            if text and QUOTE not in text:
                self.events += 1
                self.transcript.escaped += text + BETWEEN
                return True
        return False

    def feed(self, read: bytes) -> bytes:
        if self.passes(read):
            return read
        self._head = _NO_SHAPE
        events, transcript = self._edited(self.framer.feed(read)), self.transcript
        if transcript.open:
            transcript.add(events)
        if not self.has_output:
            payloads = filter(None, map(event_data, split_events(events)))
            self.has_output = not all(map(_is_empty, payloads))
        shape = self.has_output and events is read and not _is_notable(read) and _shape_of(read)
        if shape and not (transcript.open and shape[2].startswith(b"reasoning")):
            self._head, _, self._tail = shape.groups()
        return events

    def close(self) -> bytes | None:
        return self._last_events() if self._unfinished <= 0 and not self.error else None

    def _edited(self, events: bytes) -> bytes:
        if not (self._unsent or _is_notable(events)):
            self.events += events.count(b"data:")
            return events
        return b"".join([self._rewrite(each) for each in split_events(events) if not self.error])

    def _last_events(self) -> bytes:
        """Whatever was kept back, with usage, and then `[DONE]`."""
        if self._unfinished > 0:
            self.error = workers_error("its stream ended early")
        if self.closed or self.error:
            return b""
        self.closed = True
        usage = self._annotated(self._usage, self.events)
        if self._unsent and (not self._wants_usage or self._unsent.get("usage")):
            self._unsent = self._usage_chunk | self._unsent | {"usage": usage}
        if not self._wants_usage:
            return self._flush() + DONE
        last = (self._usage_chunk or self._finishing) | {"choices": [], "usage": usage}
        return self._flush() + encode_event(last) + DONE

    def _flush(self) -> bytes:
        unsent, self._unsent = self._unsent, None
        return encode_event(unsent) if unsent else b""

    def _rewrite(self, event: bytes) -> bytes:
        if not (self._unsent or _is_notable(event)):
            self.events += event.startswith(b"data:")
            return event
        data = event_data(event)
        if data == b"[DONE]":
            return self._last_events()
        try:
            chunk = msgspec.json.decode(data, type=Fields)
        except ValueError, RecursionError:
            return event
        return self._rewrite_chunk(chunk, event)

    def _rewrite_chunk(self, chunk: Fields, event: bytes) -> bytes:
        if chunk.get("error") or chunk.get("object") == "error":
            self.error = workers_error(chunk)
        elif _is_aborted(event):
            self.error = workers_error(ABORTED)
        if self.error:
            return b""
        choices, usage = chunk.get("choices"), chunk.get("usage")
        if isinstance(usage, dict):
            self._usage = usage
            if not choices:
                self._usage_chunk = chunk
                return b""
        self.events += 1
        choices = choices if isinstance(choices, list) else []
        finished = sum(isinstance(c, dict) and bool(c.get("finish_reason")) for c in choices)
        earlier = self._flush()
        if finished:
            self._unfinished -= finished
            self._finishing = chunk
            if usage or not self._wants_usage:
                self._unsent = chunk
                return earlier
        return earlier + event


class Rewriter(ChatEditor):
    """Decodes every event: to conceal other tenants' hits, or to continue another's stream."""

    def __init__(self, edits: Edits, wants_usage: bool, choices: int) -> None:
        super().__init__(edits, wants_usage, choices)
        self._splicer = Splicer(edits.resumption) if edits.resumption else None

    def whole(self, body: bytes) -> bytes:
        return self._rewritten(super().whole(body))

    def close(self) -> bytes | None:
        return (events := super().close()) and self._rewritten_events(events)

    def _edited(self, events: bytes) -> bytes:
        return self._rewritten_events(super()._edited(events))

    def _rewritten_events(self, events: bytes) -> bytes:
        if not self._splicer and self._edits.conceal_beyond is None:
            return events
        payloads = filter(None, map(event_data, split_events(events)))
        return b"".join(b"data: %b\n\n" % self._rewritten(data) for data in payloads)

    def _rewritten(self, answer: bytes) -> bytes:
        if answer == b"[DONE]":
            return answer
        fields = msgspec.json.decode(answer, type=Fields)
        if self._edits.conceal_beyond is not None:
            conceal(fields, self._edits.conceal_beyond)
        if self._splicer:
            self._splicer.edit(fields)
        return msgspec.json.encode(fields)
