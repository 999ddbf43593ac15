"""One request's progress through the scheduler."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from worker.cache import PageRun


@dataclass(eq=False, slots=True)
class Sequence:
    """Counts and hashes only: whoever runs the model keeps the tokens, in a subclass."""

    prompt_tokens: int
    max_tokens: int
    hashes: bytes
    """Packed hashes of the whole blocks known so far. Extend it as tokens are generated."""

    cached_tokens: int | None = None
    """Prompt tokens that were skipped. Set when the sequence first starts."""
    pages: list[int] = field(default_factory=list)
    """The page table: block `i` lives in page `pages[i]`."""

    # The scheduler's own. While a sequence decodes, these counts stand as of step `since`.
    generated: int = 0
    computed: int = 0
    since: int = 0
    anchor: PageRun | None = None
    """The end of the cached prefix that this sequence has locked."""
    overtaken: int = 0
    """How many later requests have started before it."""

    # Under a sliding window, blocks are locked one by one.
    held: dict[int, PageRun] = field(default_factory=dict)
    unshared: list[int] = field(default_factory=list)
    """The blocks whose pages are still private, in order."""

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.generated
