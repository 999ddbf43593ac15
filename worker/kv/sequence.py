"""One request's progress through the scheduler."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from worker.kv.cache import PageRun


@dataclass(eq=False, slots=True)
class Sequence:
    """A prompt and its answer, as counts, hashes and pages. The engine's subclass adds tokens."""

    prompt_tokens: int
    max_tokens: int
    hashes: bytes
    """Packed hashes of the whole blocks known so far. Extend it as tokens are generated."""

    cached_tokens: int | None = None
    """Prompt tokens that were skipped. Set when the sequence first starts."""
    pages: list[int] = field(default_factory=list)
    """The page table: block `i` lives in page `pages[i]`.

    It only grows: any other change makes a new list, as a runner may be reading this one."""

    # The scheduler's own. While a sequence decodes, these counts stand as of step `since`.
    generated: int = 0
    computed: int = 0
    since: int = 0
    anchor: PageRun | None = None
    """The end of the cached prefix that this sequence has locked."""
    overtaken: int = 0
    """How many later requests have started before it."""

    # Under a sliding window, blocks are locked one by one.
    locked: dict[int, PageRun] = field(default_factory=dict)
    unshared: list[int] = field(default_factory=list)
    """The blocks whose pages are still private, in order."""

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.generated

    @property
    def remaining(self) -> int:
        """The tokens that it has yet to prefill."""
        return self.length - self.computed
