"""How the gateway reads and edits Messages, and counts their tokens."""

import re

import msgspec
from msgspec.structs import replace

from router.apis.agent import AgentCodec, named_event
from router.apis.codec import Asked, Translation
from router.apis.editor import AnswerEditor, Edits
from router.apis.messages import request
from router.apis.messages.answer import MessageWriter
from router.apis.promptless import TokenizerCodec
from router.apis.shapes import JSON_STRING, chat_counts, inner, present
from router.apis.translation import TranslatedCodec
from router.apis.writer import Writer
from router.protocol.errors import ApiError
from router.protocol.request import Fields, parse_body
from router.protocol.usage import reported_cached, whole_number
from router.tokenizer.dialect import Habits

PROMPT_PARTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
VERSION = {"anthropic-version": "2023-06-01"}


class MessagesCodec(AgentCodec):
    """`/v1/messages`."""

    default_headers = VERSION
    envelope = "message"
    id_prefix = "msg"
    usage_events = ("message_delta",)
    last_events = ("message_stop",)
    text_delta = b'"text_delta"', re.compile(rb'"text":\s*' + JSON_STRING)

    def read(self, fields: Fields) -> Asked:
        return replace(super().read(fields), changes=request.without_billing_line(fields))

    def prompt_fields(self, fields: Fields, habits: Habits) -> Fields:
        return request.prompt_fields(fields, habits)

    def translate(self, fields: Fields, habits: Habits) -> Translation:
        return Translation(TranslatedCodec(self, fields), request.as_chat(fields, habits))

    def writer(self, fields: Fields) -> Writer:
        return MessageWriter(fields.get("model"))

    def opens_text(self, event: Fields) -> bool:
        kind = event.get("type")
        return kind == "message_start" or inner(event, "content_block").get("type") == "text"

    def chat_usage(self, usage: Fields) -> Fields:
        return chat_counts(
            sum(whole_number(usage.get(part)) or 0 for part in PROMPT_PARTS),
            whole_number(usage.get("cache_read_input_tokens")),
            whole_number(usage.get("output_tokens")) or 0,
        )

    def own_usage(self, chat_usage: Fields) -> Fields:
        prompt, cached = chat_usage.get("prompt_tokens") or 0, reported_cached(chat_usage)
        return present(
            input_tokens=max(prompt - (cached or 0), 0),
            cache_read_input_tokens=cached,
            cache_creation_input_tokens=None if cached is None else 0,
            output_tokens=chat_usage.get("completion_tokens") or 0,
        )

    def error_body(self, error: ApiError) -> bytes:
        return msgspec.json.encode(_error(error))

    def error_event(self, error: ApiError, latest: bytes) -> bytes:
        return named_event(_error(error))

    def worker_error(self, status: int, body: bytes) -> bytes:
        try:
            fields = parse_body(body)
        except ApiError:
            fields = {}
        if fields.get("type") == "error":
            return body
        message = (inner(fields, "error") or fields).get("message") or body.decode(errors="replace")
        return self.error_body(ApiError(status, str(message)))


class CountTokensCodec(TokenizerCodec):
    """`/v1/messages/count_tokens`, which becomes `/tokenize` where a worker lacks it."""

    default_headers = VERSION
    translatable = True

    def __init__(self) -> None:
        super().__init__(errors=MessagesCodec())

    def read(self, fields: Fields) -> Asked:
        return replace(super().read(fields), changes=request.without_billing_line(fields))

    def translate(self, fields: Fields, habits: Habits) -> Translation:
        return Translation(_TokenizeCodec(self), request.as_chat(fields, habits))


class _TokenizeCodec(TokenizerCodec):
    worker_path = "/tokenize"

    def editor(self, asked: Asked, edits: Edits) -> AnswerEditor:
        return _CountEditor(edits)


class _Tokenized(msgspec.Struct):
    count: int


class _CountEditor(AnswerEditor):
    def whole(self, body: bytes) -> bytes:
        self._annotated(None, 0)
        count = msgspec.json.decode(body, type=_Tokenized).count
        return msgspec.json.encode({"input_tokens": count})


def _error(error: ApiError) -> Fields:
    general = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = ERROR_TYPES.get(error.status, general)
    return {"type": "error", "error": present(type=kind, message=error.message, code=error.code)}
