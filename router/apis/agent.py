"""What the Responses and Messages APIs have in common: their own usage, and named events."""

import contextlib
import re
from abc import abstractmethod
from typing import Any, ClassVar

import msgspec

from router.apis.codec import Asked, Codec
from router.apis.conceal import TELLING_FIELDS
from router.apis.continuation import BETWEEN, Transcript
from router.apis.editor import AnswerEditor, Edits
from router.apis.shapes import chat_counts, present
from router.apis.writer import Writer
from router.protocol.errors import ApiError, workers_error
from router.protocol.request import Fields, parse_body
from router.protocol.sse import encode_event, event_data, split_events
from router.protocol.usage import BYTES_PER_TOKEN

ADDED_FIELDS = ("prefix_cached_tokens", "prefix_cached_tokens_estimated", "usage_estimated")
UNFINISHED = ("failed", "cancelled")

# Quotes inside JSON strings are escaped, so generated text is passed on undecoded.
_is_notable = re.compile(rb'"(?:response|message|message_stop|usage|error)"').search


def named_event(payload: Fields) -> bytes:
    return b"event: %b\n%b" % (str(payload.get("type")).encode(), encode_event(payload))


class AgentCodec(Codec):
    """An API with usage fields of its own, whose stream is made of named events."""

    translatable = True
    salted_by = None
    id_prefix: ClassVar[str]
    text_delta: ClassVar[tuple[bytes, re.Pattern[bytes]]]
    """What marks an event as more of a text, and what finds that text in it."""
    envelope: ClassVar[str]
    """The field in which an event carries the whole answer so far."""
    usage_events: ClassVar[tuple[str, ...]]
    last_events: ClassVar[tuple[str, ...]]

    @abstractmethod
    def chat_usage(self, usage: Fields) -> Fields:
        """Its usage under the chat API's names."""

    @abstractmethod
    def own_usage(self, chat_usage: Fields) -> Fields:
        """The reverse, with only the counts that the API requires."""

    @abstractmethod
    def writer(self, fields: Fields) -> Writer:
        """For a chat's answer to this request."""

    @abstractmethod
    def opens_text(self, event: Fields) -> bool:
        """Whether an event is one of those that come before an answer's first text."""

    def editor(self, asked: Asked, edits: Edits) -> AnswerEditor:
        return _AgentEditor(edits, self)


class _AgentEditor(AnswerEditor):
    transcript: Transcript

    def __init__(self, edits: Edits, codec: AgentCodec) -> None:
        super().__init__(edits)
        self._codec, self._conceals = codec, edits.conceal_beyond is not None
        self._usage: Fields = {}
        self._unsent = bytearray()
        self.transcript = Transcript()

    def whole(self, body: bytes) -> bytes:
        answer = msgspec.json.decode(body, type=Fields)
        if answer.get("error") or answer.get("status") in UNFINISHED:
            self.error = workers_error(answer)
            return body
        output = len(str(answer.get("output") or answer.get("content"))) // BYTES_PER_TOKEN
        answer["usage"] = self._final_usage(answer.get("usage"), output)
        self._edit_envelope(answer)
        return msgspec.json.encode(answer)

    def feed(self, read: bytes) -> bytes:
        for event in split_events(self.framer.feed(read)):
            if not (self.closed or self.error):
                self.events += b'"delta"' in event
                decode = _is_notable(event) or self._conceals
                if event := self._rewrite(event) if decode else event:
                    self._unsent += event
                    self._transcribe(event)
        # Engines send the opening events before they read the prompt. A retry must start afresh.
        self.has_output = bool(self.events or self.closed)
        if not self.has_output:
            return b""
        unsent, self._unsent = self._unsent, bytearray()
        return bytes(unsent)

    def _transcribe(self, event: bytes) -> None:
        (mark, pattern), transcript = self._codec.text_delta, self.transcript
        if not transcript.open:
            return
        if mark in event and (found := pattern.search(event)):
            transcript.escaped += found[1] + BETWEEN
            transcript.latest = event
        elif (data := event_data(event)) and b"event: ping" not in event:
            with contextlib.suppress(ApiError):
                if self._codec.opens_text(payload := parse_body(data)):
                    transcript.opening.append(payload)
                    return
            transcript.open = False

    def _rewrite(self, event: bytes) -> bytes:
        try:
            payload = parse_body(event_data(event))
        except ApiError:
            return event
        codec, kind = self._codec, payload.get("type")
        answer = payload.get(codec.envelope)
        if isinstance(answer, dict) and answer.get("status") in UNFINISHED:
            self.error = workers_error(answer)
        elif kind in ("error", "response.failed") or payload.get("error"):
            self.error = workers_error(answer or payload)
        elif kind in codec.last_events and kind not in codec.usage_events and not self.counts:
            self.error = workers_error("its stream ended early")
        if self.error:
            return b""
        self.closed = kind in codec.last_events
        if isinstance(answer, dict):
            self._edit_envelope(answer)
        self._edit_envelope(payload)
        self._count(answer if isinstance(answer, dict) else payload, kind in codec.usage_events)
        return named_event(payload)

    def _edit_envelope(self, answer: Fields) -> None:
        """Drop what tells of others' hits, and sign a response's ids."""
        for name in TELLING_FIELDS if self._conceals else ():
            answer.pop(name, None)
        if sign := self._edits.sign:
            for name in ("id", "previous_response_id"):
                if isinstance(answer.get(name), str):
                    answer[name] = sign(answer[name])
            if isinstance(answer.get("id"), str) and answer.get("store") is not False:
                self.response_id = answer["id"]

    def _count(self, answer: Fields, final: bool) -> None:
        if isinstance(usage := answer.get("usage"), dict):
            self._usage |= present(**usage)  # Later events may give only what has changed.
            answer["usage"] = self._early_usage(self._usage)
        if final:
            answer["usage"] = self._final_usage(self._usage, self.events)

    def _early_usage(self, usage: Fields) -> Fields:
        """Usage before a stream's last count. Where hits are concealed, it tells of none."""
        if not self._conceals:
            return usage
        counted = self._codec.chat_usage(usage)
        prompt, output = counted["prompt_tokens"], counted["completion_tokens"]
        return self._codec.own_usage(chat_counts(prompt, None, output))

    def _final_usage(self, usage: Any, output_estimate: int) -> Fields:
        codec = self._codec
        reported = codec.chat_usage(usage) if usage and isinstance(usage, dict) else None
        counted = self._annotated(reported, output_estimate)
        if reported is None:
            usage = codec.own_usage(counted)
        elif self._conceals:
            # Rebuilt, as other counts give the hit away: Anthropic's input_tokens excludes it.
            details = present(output_tokens_details=usage.get("output_tokens_details"))
            usage = codec.own_usage(counted) | details
        return {**usage, **{name: counted[name] for name in ADDED_FIELDS if name in counted}}
