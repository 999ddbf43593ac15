"""What sets one API apart from another on the one request path."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import msgspec

from router.apis.editor import AnswerEditor, Edits
from router.protocol.bounds import text_bytes
from router.protocol.errors import ApiError
from router.protocol.request import Fields
from router.protocol.sse import encode_event
from router.protocol.usage import BYTES_PER_TOKEN, whole_number
from router.tokenizer.dialect import Habits

CACHE_SKIPPING_FIELDS = ("prompt_logprobs", "echo", "truncate_prompt_tokens")


class Asked(msgspec.Struct, frozen=True):
    """What the gateway reads from a request, apart from its prompt."""

    streamed: bool = False
    max_tokens: int | None = None
    reads_cache: bool = False
    """Whether the engine will reuse the prefix that the gateway sees."""
    changes: Fields = {}
    """To the body, on its way to any worker."""
    wants_usage: bool = False
    choices: int = 1
    further_tokens: int = 0
    """A guess at its prompts after the first, which is the only one that is read."""
    previous_response: object = None
    """The id of a stored response that its prompt goes on from."""
    preamble: int = 0
    """A digest of what such a prompt must repeat, or else start differently."""


class Translation(NamedTuple):
    """A request in another API, with the codec that answers it in its own."""

    codec: Codec
    fields: Fields


class Codec(ABC):
    """Reads one API's requests, edits its answers, and writes errors as its clients expect."""

    templated: ClassVar[bool] = True
    """Whether the prompt goes through the chat template."""
    universal: ClassVar[bool] = False
    """Whether every worker serves it. If not, a 404 may mean that this one does not."""
    translatable: ClassVar[bool] = False
    """Whether `translate` can put it to a worker that does not."""
    worker_path: ClassVar[str | None] = None
    """Where it goes, if that is not where the client sent it."""
    default_headers: ClassVar[dict[str, str]] = {}
    salted_by: ClassVar[tuple[str, ...] | None] = ("vllm",)
    """The engines known to honour `cache_salt` here. None for all that have salts."""
    stores_responses: ClassVar[bool] = False
    """Whether an answer has an id that a later request may continue from."""
    computes: ClassVar[bool] = True
    generates: ClassVar[bool] = True
    """These two are as in a `Job`."""
    takes_form: ClassVar[bool] = False
    """Whether its body is a multipart form, and not JSON."""
    in_batches: ClassVar[bool] = True
    one_token: ClassVar[Fields | None] = None
    """The changes that make a request stop after its prefill, where the API has any."""

    def read(self, fields: Fields) -> Asked:
        """Raises only for what the gateway cannot serve. The rest is for the worker to check."""
        limit = fields.get("max_completion_tokens") or fields.get("max_tokens")
        return Asked(
            streamed=bool(fields.get("stream")),
            max_tokens=whole_number(limit or fields.get("max_output_tokens")),
            # Asking for zero logprobs is still asking.
            reads_cache=self.generates
            and all(fields.get(n) is None or fields[n] is False for n in CACHE_SKIPPING_FIELDS),
        )

    @abstractmethod
    def prompt_fields(self, fields: Fields, habits: Habits) -> Fields | None:
        """The request as the prompt reader takes it, or None if it has no prefix to route by."""

    def guess_tokens(self, body: bytes) -> int:
        """For a request that has no `prompt_fields`."""
        return text_bytes(body) // BYTES_PER_TOKEN if self.computes else 0

    @abstractmethod
    def editor(self, asked: Asked, edits: Edits) -> AnswerEditor:
        """For one attempt's answer."""

    def translate(self, fields: Fields, habits: Habits) -> Translation:
        """Raises for a part of the request that has no other form."""
        raise NotImplementedError

    def is_salted_by(self, engine: str) -> bool:
        """Whether an engine that has salts honours them here."""
        return self.salted_by is None or engine in self.salted_by

    def error_body(self, error: ApiError) -> bytes:
        return error.body()

    def error_event(self, error: ApiError, latest: bytes) -> bytes:
        """The event that ends a stream after its `latest`, and makes the API's clients raise."""
        return encode_event(error.payload())

    def worker_error(self, status: int, body: bytes) -> bytes:
        """A worker's own error, as this API's clients can read it."""
        return body
