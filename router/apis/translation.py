"""Serves a Messages or Responses request on a worker that has only chat."""

import secrets

import msgspec

from router.apis.agent import ADDED_FIELDS, AgentCodec, named_event
from router.apis.chat import ChatCodec, Rewriter
from router.apis.codec import Asked
from router.apis.editor import AnswerEditor, Edits
from router.apis.shapes import objects
from router.apis.writer import Ending, Writer
from router.protocol.errors import ApiError
from router.protocol.request import Fields
from router.protocol.sse import event_data, split_events


class TranslatedCodec(ChatCodec):
    """One request's: chat towards the worker, and `own` towards the client."""

    worker_path = "/v1/chat/completions"

    def __init__(self, own: AgentCodec, fields: Fields) -> None:
        """`fields` are the request as the client sent it."""
        self._own, self._fields = own, fields

    def editor(self, asked: Asked, edits: Edits) -> AnswerEditor:
        return _Translator(edits, self._own, self._own.writer(self._fields))

    def error_body(self, error: ApiError) -> bytes:
        return self._own.error_body(error)

    def worker_error(self, status: int, body: bytes) -> bytes:
        return self._own.worker_error(status, body)


class _Translator(Rewriter):
    """Edits a chat's answer as any other, and then writes it in the client's API."""

    def __init__(self, edits: Edits, codec: AgentCodec, writer: Writer) -> None:
        super().__init__(edits, wants_usage=True, choices=1)
        self._codec, self._writer = codec, writer
        self._last_choice: Fields = {}
        self._has_begun = False

    def whole(self, body: bytes) -> bytes:
        answer = msgspec.json.decode(super().whole(body), type=Fields)
        if self.error:
            return body
        self._add(answer, "message")
        return msgspec.json.encode(self._end(answer["usage"]))

    def feed(self, read: bytes) -> bytes:
        return self._translated(super().feed(read))

    def close(self) -> bytes | None:
        return (events := super().close()) and self._translated(events)

    def _translated(self, events: bytes) -> bytes:
        chunk: Fields = {}
        for data in filter(None, map(event_data, split_events(events))):
            if data == b"[DONE]":
                self._end(chunk["usage"])  # The editor has put it just before.
            else:
                self._add(chunk := msgspec.json.decode(data, type=Fields), "delta")
        if not chunk:
            return b""
        written, self._writer.events = self._writer.events, []
        self.transcript.opening += filter(self._codec.opens_text, written)
        if sent := b"".join(map(named_event, written)):
            self.transcript.latest = sent
        return sent

    def _begin(self) -> None:
        self._has_begun, edits = True, self._edits
        if edits.resumption:
            self._writer.resume(edits.resumption)
        else:
            answer_id = f"{self._codec.id_prefix}_{secrets.token_hex(12)}"
            signed = edits.sign(answer_id) if edits.sign else answer_id
            self._writer.begin(signed, edits.prompt_tokens)

    def _add(self, answer: Fields, name: str) -> None:
        if not self._has_begun:
            self._begin()
        for choice in objects(answer.get("choices"))[:1]:
            if isinstance(delta := choice.get(name), dict):
                self._writer.add(delta)
            if choice.get("finish_reason"):
                self._last_choice = choice

    def _end(self, usage: Fields) -> Fields:
        choice = self._last_choice
        if not choice:
            raise ValueError("the answer has no finished choice")
        stop = choice.get("stop_reason") or choice.get("matched_stop")  # vLLM's, and SGLang's.
        added = {name: usage[name] for name in ADDED_FIELDS if name in usage}
        own = self._codec.own_usage(usage) | added
        return self._writer.end(
            Ending(str(choice["finish_reason"]), stop if isinstance(stop, str) else None, own)
        )
