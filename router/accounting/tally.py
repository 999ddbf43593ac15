"""The sums of some records, for the live page and for `prefixgate stats`."""

import msgspec

from router.accounting.record import Record


class Tally(msgspec.Struct, array_like=True):
    """Requests and their tokens. It travels through Redis, so new fields go last."""

    requests: int = 0
    failed: int = 0
    prompt: int = 0
    cached: int = 0
    """As workers reported it: never an estimate."""
    output: int = 0
    saved: float = 0.0
    predicted: int = 0
    unreported: int = 0
    """The part of `prompt` whose workers gave no cached count."""

    @property
    def hit_rate(self) -> float | None:
        reported = self.prompt - self.unreported
        return self.cached / reported if reported else None

    @property
    def predicted_hit_rate(self) -> float | None:
        return self.predicted / self.prompt if self.prompt else None

    def count(self, record: Record) -> None:
        self.requests += 1
        self.failed += record.failed
        if not record.ran:
            return
        self.prompt += record.prompt_tokens
        self.predicted += record.predicted_tokens
        self.output += record.output_tokens
        self.saved += record.prefill_saved
        if record.cached_tokens is None:
            self.unreported += record.prompt_tokens
        else:
            self.cached += record.cached_tokens

    def add(self, other: Tally) -> None:
        self.requests += other.requests
        self.failed += other.failed
        self.prompt += other.prompt
        self.cached += other.cached
        self.output += other.output
        self.saved += other.saved
        self.predicted += other.predicted
        self.unreported += other.unreported
