"""Passes on a stream of named events, as the Responses and Messages APIs send them."""

import re

from router.protocol.apis.base import AgentApi, named_event, present
from router.protocol.errors import ApiError
from router.protocol.request import Fields, parse_body
from router.protocol.sse import Framer, event_data, split_events
from router.proxy.answers import early_usage, edit_envelope, final_usage
from router.proxy.exchange import Exchange

# Quotes inside JSON strings are escaped, so generated text is passed on undecoded.
_is_notable = re.compile(rb'"(?:response|message|message_stop|usage|error)"').search


class AgentStream:
    def __init__(self, exchange: Exchange, api: AgentApi) -> None:
        self._exchange, self._api = exchange, api
        self.framer = Framer()
        self.events = 0
        """Of output. Engines send the opening events before they have read the prompt."""
        self.failed = self.closed = False
        self._usage: Fields = {}
        self._unsent = bytearray()

    @property
    def complete(self) -> bool:
        return self.closed

    def feed(self, read: bytes) -> bytes:
        """The bytes to send on: none before the first output, so that a retry starts afresh."""
        for event in split_events(self.framer.feed(read)):
            if not self.closed:
                self.events += b'"delta"' in event
                decode = _is_notable(event) or self._exchange.conceal_beyond is not None
                self._unsent += self._rewrite(event) if decode else event
        return self.close() if self.events or self.closed else b""

    def close(self) -> bytes:
        unsent, self._unsent = self._unsent, bytearray()
        return bytes(unsent)

    def _rewrite(self, event: bytes) -> bytes:
        try:
            payload = parse_body(event_data(event))
        except ApiError:
            return event
        kind = payload.get("type")
        if kind == "error" or payload.get("error"):
            self.failed = self.closed = True
            return self._api.error_event(_workers_error(payload))
        self.failed, self.closed = kind == "response.failed", kind in self._api.last_events
        answer = payload.get(self._api.envelope)
        if isinstance(answer, dict):
            edit_envelope(self._exchange, answer)
        edit_envelope(self._exchange, payload)
        self._count(answer if isinstance(answer, dict) else payload, kind in self._api.usage_events)
        return named_event(payload)

    def _count(self, answer: Fields, final: bool) -> None:
        if isinstance(usage := answer.get("usage"), dict):
            self._usage |= present(**usage)  # Later events may give only what has changed.
            answer["usage"] = early_usage(self._exchange, self._api, self._usage)
        if final:
            answer["usage"] = final_usage(self._exchange, self._api, self._usage, self.events)


def _workers_error(payload: Fields) -> ApiError:
    cause = payload["error"] if isinstance(payload.get("error"), dict) else payload
    message = cause.get("message") or cause.get("error")
    return ApiError(502, f"The worker failed: {message}", code="worker_failed")
