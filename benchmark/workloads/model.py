"""What a workload is: sessions, each a series of turns that wait for one another."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple


class WorkloadError(Exception):
    """A workload cannot be made. The message names the cause, and any file and line."""


class Part(NamedTuple):
    """A stretch of prompt. Parts with the same `key` have the same content."""

    role: str
    key: int
    tokens: int
    text: str | None = None
    """Left out by generated workloads: the load client then makes up `tokens` tokens."""
    video: Callable[[], str] | None = None
    """Gives the URL of a video that stands in place of text."""


class Traced(NamedTuple):
    """A whole prompt that is known only by its blocks."""

    tokens: int
    hashes: bytes
    """Packed, chained, and of whole blocks only."""
    answer: bytes = b""
    """The blocks that its answer begins with, where a later prompt shows them."""


class Turn(NamedTuple):
    prompt: Sequence[Part] | Traced
    """Parts follow the session's earlier parts and answers. A traced prompt stands alone."""
    output_tokens: int
    think: float = 0.0
    """Seconds between the previous answer and this turn."""


class Session(NamedTuple):
    turns: Sequence[Turn]
    start: float | None = None
    """In a timed trace: seconds from the start, were requests to come at one a second."""


@dataclass(frozen=True)
class Workload:
    name: str
    sessions: Callable[[Random], Iterator[Session]]
    mean_turns: float = 1.0
    block_size: int = 64
    count: int | None = None
    """How many sessions there are, or None if they never run out."""
    default_load: Load | None = None


@dataclass(frozen=True)
class Load:
    """How hard a workload is driven. At least one of `rate` and `concurrency` is given."""

    rate: float | None = None
    """Requests a second, whatever the answers do. Sessions start at the rate that gives this."""
    concurrency: int | None = None
    """Alone: how many users, each of whom waits for an answer. With `rate`: a cap in the client."""
    shape: str = "steady"
    """How `rate`, which is then the peak, changes over the run."""

    def __str__(self) -> str:
        return f"{self.rate:.3g}/s" if self.rate else f"{self.concurrency} users"

    @property
    def level(self) -> float:
        return self.rate or self.concurrency or 0

    @property
    def unit(self) -> str:
        return "requests/s" if self.rate else "users"

    @property
    def conditions(self) -> dict[str, int | float | str]:
        """What tells it from another load of the same level."""
        cap = {"concurrency": self.concurrency} if self.rate and self.concurrency else {}
        return {**cap, **({} if self.shape == "steady" else {"shape": self.shape})}

    def times(self, factor: float) -> Load:
        if self.rate:
            return Load(self.rate * factor, self.concurrency, self.shape)
        return Load(None, max(round(self.level * factor), 1))
