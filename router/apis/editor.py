"""What the gateway reads from an answer and changes in it, under every API."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from router.apis.conceal import conceal
from router.apis.continuation import Resumption, Transcript, as_one_request
from router.protocol.errors import ApiError
from router.protocol.request import Fields
from router.protocol.sse import Framer
from router.protocol.usage import add_cached, estimated_usage, reported_cached, whole_number
from router.scheduling.job import Counts


class Edits(msgspec.Struct, frozen=True):
    """What an editor is told of its attempt."""

    prompt_tokens: int
    predicted: int = 0
    """The hit that the gateway expects, which stands in where the worker reports none."""
    counts_hits: bool = True
    """False where the worker's cached count of 0 means nothing."""
    queued: float = 0.0
    """Seconds from the request's arrival to this attempt."""
    cached_at_most: int | None = None
    """After a prefill step, that step's hit: the rest was computed for this same request."""
    conceal_beyond: int | None = None
    """Where the worker cannot keep tenants apart: the hit that this one's own traffic explains."""
    sign: Callable[[str], str] | None = None
    """Turns the worker's id of a response into the client's."""
    resumption: Resumption | None = None
    """Set if it continues an answer that another worker began."""


class AnswerEditor(ABC):
    """One attempt's answer, on its way to the client.

    An unstreamed one goes through `whole`. A stream goes through `feed`, a network read at a time,
    and through `close` if the worker hangs up first. Each may raise `ValueError` or
    `RecursionError` for an answer that is not JSON.
    """

    transcript: Transcript | None = None
    """Kept where another worker could continue the stream."""
    response_id: str | None = None
    """As the client knows it, if the worker may have stored the answer."""

    def __init__(self, edits: Edits) -> None:
        self._edits = edits
        self.framer = Framer()
        self.events = 0
        """That the engine has computed, with or without output in them."""
        self.has_output = False
        self.error: ApiError | None = None
        """Set if the answer tells of a failure. Nothing from there on is given out."""
        self.closed = False
        """The stream's last event has been given out."""
        self.counts: Counts | None = None
        """The worker's, known once the answer is whole."""
        self.totals: Counts | None = None
        """The request's. They differ where it was resumed."""
        self.cached = 0
        """The `prefix_cached_tokens` that goes with them."""
        self._began: float | None = None

    @abstractmethod
    def whole(self, body: bytes) -> bytes: ...

    def unread(self, body: bytes) -> bytes:
        """In place of `whole`, for an answer that is not JSON and is not meant to be."""
        self._annotated(None, 0)
        return body

    def passes(self, read: bytes) -> bool:
        """In place of `feed`, if `read` is an ordinary event that needs no change."""
        return False

    def feed(self, read: bytes) -> bytes:
        """The bytes to send on. An API that has no streams is not expected to send one."""
        raise ValueError("the answer is a stream")

    def close(self) -> bytes | None:
        """The stream's last bytes, or None if it has ended too early to be called complete."""
        return None

    def set_prompt_tokens(self, tokens: int) -> None:
        """Called before any of the answer, if `Edits` had only an estimate."""
        self._edits = replace(self._edits, prompt_tokens=tokens)

    def output_began(self) -> None:
        self._began = time.monotonic()

    def _annotated(self, usage: Fields | None, output_estimate: int) -> Fields:
        """Take the counts from a `usage` in the chat API's form, and add the gateway's fields."""
        edits = self._edits
        usage = usage or estimated_usage(edits.prompt_tokens, output_estimate)
        cached = reported_cached(usage)
        if cached == 0 and not edits.counts_hits:
            cached = usage["prompt_tokens_details"] = None
        expected = edits.predicted if edits.cached_at_most is None else edits.cached_at_most
        add_cached(usage, min(expected, edits.predicted) / max(edits.prompt_tokens, 1))
        if edits.cached_at_most is not None and cached is not None:
            cached = min(cached, edits.cached_at_most)
            usage["prefix_cached_tokens"] = min(usage["prefix_cached_tokens"], cached)
            usage["prompt_tokens_details"]["cached_tokens"] = cached
        waited = _seconds(usage.get("queue_time"))
        output = whole_number(usage.get("completion_tokens")) or 0
        total = whole_number(usage.get("total_tokens")) or 0  # A rerank may report nothing else.
        self.counts = self.totals = Counts(
            whole_number(usage.get("prompt_tokens")) or max(total - output, 0),
            cached,
            output,
            waited,
            None if waited is None else _seconds(usage.get("prefill_time")),
            "usage_estimated" in usage,
            whole_number(usage.pop("pulled_tokens", None)),
            _seconds(usage.pop("pull_time", None)),
        )
        if waited is not None:
            usage["queue_time"] = round(waited + edits.queued, 6)
        if self._began is not None:
            usage.setdefault("decoding_time", round(time.monotonic() - self._began, 6))
        if edits.resumption:
            as_one_request(usage, edits.resumption)
            self.totals = Counts(usage["prompt_tokens"], cached, usage["completion_tokens"])
        answer = {"usage": usage}
        if edits.conceal_beyond is not None:
            conceal(answer, edits.conceal_beyond)
        self.cached = answer["usage"]["prefix_cached_tokens"]
        return answer["usage"]


def _seconds(value: object) -> float | None:
    return value if isinstance(value, int | float) and 0 <= value < 1e6 else None
