"""A request, as scheduling sees it."""

from typing import NamedTuple

import msgspec

from router.scheduling.target import Target
from router.tokenizer.prompt import Prompt

BACKGROUND = -100
"""The priority of batches: below any that a client can ask for."""


class Job(msgspec.Struct, frozen=True, eq=False):
    """What a request needs from its pool. A retry is a new job, with more workers to `avoid`."""

    prompt: Prompt
    arrived: float
    model: str = ""
    """Only the pool's workers that list this name can take it."""
    max_tokens: int | None = None
    computes: bool = True
    """False for a call that runs no model, such as counting tokens. It never waits."""
    generates: bool = True
    """False for one that keeps nothing in the KV cache, such as an embedding."""
    reads_cache: bool = True
    """False where its hit cannot be foreseen, so that a miss proves nothing."""
    streamed: bool = True
    size: int = 0
    """The bytes that it keeps in memory while it waits."""
    tenant: str = ""
    priority: int = 0
    """Higher goes first."""
    home: Target | None = None
    """The worker that it goes to, unless that has left or failed it."""
    pinned: bool = False
    """Whether no worker but `home` will do."""
    placed: bool = False
    """Whether a proxy in front has sent it to `home` already."""
    unfit: frozenset[Target] = frozenset()
    """Workers that cannot take it, as for its length or its API."""
    avoid: frozenset[Target] = frozenset()
    """Workers that have failed it. They are tried again only if no other is left."""
    prefill_first: bool = False
    """Whether to compute its prompt in a step of its own, for others that wait to share it."""
    answers: bool = True
    """False for the part of a request that a prefill worker does."""
    may_pull: bool = True
    """Whether its worker may fetch its prefix from another."""
    may_split: bool = True
    """Whether one worker may compute its prompt, and another its answer."""


class Counts(NamedTuple):
    """What a worker reported of a request that it ran."""

    prompt: int
    cached: int | None
    output: int
    queue_time: float | None = None
    prefill_time: float | None = None
    estimated: bool = False
    """The worker reported nothing, so these are the gateway's own."""
    pulled: int | None = None
    pull_time: float | None = None
    """The tokens that it fetched from another worker, and how long that took."""
