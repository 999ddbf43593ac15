"""OpenAI's chat and completions APIs. Of a stream, only the few events at its end are decoded."""

import re

import msgspec

from router.apis.codec import Asked, Codec
from router.apis.conceal import conceal
from router.apis.editor import AnswerEditor, Edits
from router.protocol.request import ABSENT, Fields, wants_usage, with_fields
from router.protocol.sse import DONE, encode_event, event_data, split_events
from router.protocol.usage import BYTES_PER_TOKEN, whole_number

# Quotes inside JSON strings are escaped, so generated text cannot imitate these. If it could,
# it would only be decoded needlessly. Apart, they run several times faster than as one pattern.
_finishes = re.compile(rb'_reason"\s*:\s*"').search
_has_usage = re.compile(rb'usage"\s*:\s*\{').search
_has_error = re.compile(rb'error"').search
_is_done = re.compile(rb"\[DONE\]").search
_shape_of = re.compile(rb'(data: .*"(?:content|text|reasoning\w*)": ?")[^"\n]*(".*\n\n)').fullmatch
_NO_SHAPE = b"\xff"
"""No UTF-8 starts with this."""
QUOTE = ord('"')


class _Completion(msgspec.Struct):
    usage: Fields | None = None
    choices: msgspec.Raw = msgspec.Raw()


_decode_completion = msgspec.json.Decoder(_Completion).decode


class ChatCodec(Codec):
    universal = True
    salted_by = None
    one_token = {"max_tokens": 1} | dict.fromkeys(
        ("max_completion_tokens", "min_tokens", "n", "best_of"), ABSENT
    )

    def read(self, fields: Fields) -> Asked:
        asked = super().read(fields)
        if not asked.streamed:
            return asked
        # Workers report usage in a stream only when asked, so the gateway always asks.
        wanted, options, changes = wants_usage(fields), fields.get("stream_options") or {}, {}
        if not wanted and isinstance(options, dict):
            changes["stream_options"] = options | {"include_usage": True}
        choices = whole_number(fields.get("n")) or 1
        return msgspec.structs.replace(asked, changes=changes, wants_usage=wanted, choices=choices)

    def prompt_fields(self, fields: Fields) -> Fields:
        return fields

    def editor(self, asked: Asked, edits: Edits) -> AnswerEditor:
        kind = ChatEditor if edits.conceal_beyond is None else _ConcealingEditor
        return kind(edits, asked.wants_usage, asked.choices)


class CompletionsCodec(ChatCodec):
    templated = False


class ChatEditor(AnswerEditor):
    """Puts annotated usage where the client expects it, and leaves every other byte alone."""

    def __init__(self, edits: Edits, wants_usage: bool, choices: int) -> None:
        super().__init__(edits)
        self._wants_usage = wants_usage
        self._unfinished = choices
        self._usage: Fields | None = None
        self._usage_chunk: Fields = {}
        self._finishing: Fields = {}
        self._unsent: Fields | None = None
        self._head = self._tail = _NO_SHAPE

    def whole(self, body: bytes) -> bytes:
        answer = _decode_completion(body)
        usage = self._annotated(answer.usage, len(answer.choices) // BYTES_PER_TOKEN)
        return with_fields(body, {"usage": usage})

    def feed(self, read: bytes) -> bytes:
        # Most events differ from the one before only inside one string, and need no search.
        head, tail = self._head, self._tail
        if read.startswith(head) and read.endswith(tail):
            text = read[len(head) : -len(tail)]
            if text and QUOTE not in text:
                self.events += 1
                return read
        self._head = _NO_SHAPE
        events = self.framer.feed(read)
        if self._unsent or _finishes(events) or _has_usage(events):
            return b"".join(map(self._rewrite, split_events(events)))
        if _has_error(events) or _is_done(events):
            return b"".join(map(self._rewrite, split_events(events)))
        self.events += events.count(b"data:")
        if events is read and (shape := _shape_of(events)):
            self._head, self._tail = shape.groups()
        return events

    def close(self) -> bytes | None:
        return self._last_events() if self.failed or self._unfinished <= 0 else None

    def _last_events(self) -> bytes:
        """Whatever was kept back, with usage, and then `[DONE]`."""
        if self.closed:
            return b""
        self.closed = True
        if self.failed:
            return DONE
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
        if not (self._unsent or _finishes(event) or _has_usage(event) or _has_error(event)):
            if _is_done(event) and event_data(event) == b"[DONE]":
                return self._last_events()
            self.events += event.startswith(b"data:")
            return event
        data = event_data(event)
        if data == b"[DONE]":
            return self._last_events()
        try:
            chunk = msgspec.json.decode(data, type=Fields)
        except (ValueError, RecursionError):
            return event
        return self._rewrite_chunk(chunk, event)

    def _rewrite_chunk(self, chunk: Fields, event: bytes) -> bytes:
        self.failed |= bool(chunk.get("error"))
        choices, usage = chunk.get("choices"), chunk.get("usage")
        if isinstance(usage, dict):
            self._usage = usage
            if not choices and not self.failed:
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


class _ConcealingEditor(ChatEditor):
    """Decodes every event, as any of them may tell of another tenant's hit."""

    def whole(self, body: bytes) -> bytes:
        return self._concealed(super().whole(body))

    def feed(self, read: bytes) -> bytes:
        return self._concealed_events(super().feed(read))

    def close(self) -> bytes | None:
        return (events := super().close()) and self._concealed_events(events)

    def _concealed_events(self, events: bytes) -> bytes:
        payloads = filter(None, map(event_data, split_events(events)))
        return b"".join(b"data: %b\n\n" % self._concealed(data) for data in payloads)

    def _concealed(self, answer: bytes) -> bytes:
        if answer == b"[DONE]":
            return answer
        fields = msgspec.json.decode(answer, type=Fields)
        conceal(fields, self._edits.conceal_beyond or 0)
        return msgspec.json.encode(fields)
