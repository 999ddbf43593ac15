"""A request: as its frontend found it, and once it has been read."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import msgspec

from router.apis.codec import Asked, Codec
from router.apis.continuation import Resumption
from router.fleet.catalog import ServedModel
from router.protocol.request import Fields
from router.scheduling.job import Job
from router.scheduling.pool import Pool
from router.scheduling.target import Target
from router.tenants.response_ids import ResponseIds
from router.tokenizer.prompt import Prompt
from router.tokenizer.remainder import Remainder


class BatchHints(NamedTuple):
    """What a batch has settled about one of its requests."""

    prompt: Prompt | None = None
    home: Target | None = None
    on_prefilled: Callable[[], None] | None = None
    """Where others wait for its prefix: called as soon as a worker has computed that."""
    prefill_hits: dict[str, int] | None = None
    """By worker, over all its tries: what was cached before its first prefill step there."""
    overrides: Mapping[str, object] = MappingProxyType({})
    """Changes to the line's body."""


class Call(msgspec.Struct, frozen=True):
    """What is known of a request before its body."""

    path: str
    id: str
    arrived: float
    trace_headers: dict[str, str] = {}
    priority: bytes = b"0"
    """As the client wrote it."""
    batch: BatchHints | None = None
    headers: dict[str, str] = {}
    """The client's that go on to the worker."""
    content_type: str = ""
    subset: frozenset[str] | None = None
    """The only workers that a proxy in front allows, each as `ip:port` or as a bare address."""


class Request(msgspec.Struct, frozen=True):
    """All that its attempts need to know. Nothing changes it once `Intake` has made it."""

    call: Call
    codec: Codec
    asked: Asked
    body: bytes
    changes: Fields
    """To the body, on its way to any worker."""
    salt: str | None
    """Set where tenants are kept apart."""
    needs_salt: bool
    """Whether only a worker that honours the salt may be sent it."""
    response_ids: ResponseIds | None
    served: ServedModel
    job: Job
    resumption: Resumption | None = None
    remainder: Remainder | None = None
    """Set if the job has only its prompt's opening."""

    @property
    def path(self) -> str:
        """At the worker."""
        return self.codec.worker_path or self.call.path

    @property
    def pool(self) -> Pool:
        return self.served.pool
