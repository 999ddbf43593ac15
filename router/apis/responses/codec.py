"""How the gateway reads and edits Responses."""

import re

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from router.apis.agent import AgentCodec, named_event
from router.apis.codec import Asked, Translation
from router.apis.responses import request
from router.apis.responses.answer import ResponseWriter, next_sequence_number
from router.apis.shapes import JSON_STRING, chat_counts, inner
from router.apis.translation import TranslatedCodec
from router.apis.writer import Writer
from router.protocol.errors import ApiError
from router.protocol.request import Fields
from router.protocol.usage import reported_cached, whole_number
from router.tokenizer.dialect import Habits


class ResponsesCodec(AgentCodec):
    """`/v1/responses`."""

    stores_responses = True
    envelope = "response"
    id_prefix = "resp"
    usage_events = last_events = ("response.completed", "response.incomplete")
    text_delta = b'"response.output_text.delta"', re.compile(rb'"delta":\s*' + JSON_STRING)

    def read(self, fields: Fields) -> Asked:
        if fields.get("background"):
            message = "Background responses are not supported: use `stream` instead."
            raise ApiError(400, message, param="background")
        preamble = msgspec.json.encode([fields.get("instructions"), fields.get("tools")])
        asked = replace(super().read(fields), preamble=xxh3_64_intdigest(preamble))
        if previous := fields.get("previous_response_id"):  # Only its worker knows how it starts.
            return replace(asked, reads_cache=False, previous_response=previous)
        return asked

    def prompt_fields(self, fields: Fields, habits: Habits) -> Fields:
        return request.prompt_fields(fields)

    def translate(self, fields: Fields, habits: Habits) -> Translation:
        return Translation(TranslatedCodec(self, fields), request.as_chat(fields))

    def writer(self, fields: Fields) -> Writer:
        return ResponseWriter(fields)

    def opens_text(self, event: Fields) -> bool:
        match event:
            case {"type": "response.created" | "response.in_progress"}:
                return True
            case {"type": "response.output_item.added", "item": {"type": "message"}}:
                return True
            case {"type": "response.content_part.added", "part": {"type": "output_text"}}:
                return True
        return False

    def chat_usage(self, usage: Fields) -> Fields:
        return chat_counts(
            whole_number(usage.get("input_tokens")) or 0,
            reported_cached({"prompt_tokens_details": usage.get("input_tokens_details")}),
            whole_number(usage.get("output_tokens")) or 0,
        )

    def own_usage(self, chat_usage: Fields) -> Fields:
        prompt = whole_number(chat_usage.get("prompt_tokens")) or 0
        output = whole_number(chat_usage.get("completion_tokens")) or 0
        cached = reported_cached(chat_usage) or 0
        reasoning = inner(chat_usage, "completion_tokens_details").get("reasoning_tokens") or 0
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + output,
        }

    def error_event(self, error: ApiError, latest: bytes) -> bytes:
        # The API's event is flat, but OpenAI's clients raise only on a field named `error`.
        nested, number = error.payload(), next_sequence_number(latest)
        return named_event(nested["error"] | nested | {"type": "error", "sequence_number": number})
