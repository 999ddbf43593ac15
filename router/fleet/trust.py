"""Whether a worker computes what the gateway thinks it does, as its real traffic shows.

Cache events name the engine's tokens. Where the gateway's differ, no event ever removes its
prompts from the tree, and following events routes worse than imitating the engine's LRU.
"""

from router.scheduling.job import Counts
from router.scheduling.plan import Reservation

MEMORY = 32
"""In requests."""
LEAST_WRONG = 3
"""Fewer requests than this prove nothing."""
PROBATION = 600.0
"""A doubt ends at the first request that comes this long after the last evidence for it."""
FAR_OFF = 1 / 4

FIX_TOKENS = "set the model's `tokenizer` and `chat_template` in `models` to the engine's"
UNTOKENIZED = "the gateway cannot tokenize many of its prompts, for their media or their template"
OVERPREDICTED = f"it lacks much of what they say it holds: if the model is no hybrid, {FIX_TOKENS}"


def miscounted(theirs: object, ours: int) -> str:
    return (
        f"it counts {theirs} tokens where the gateway counts {ours}, "
        f"so their tokenizers or chat templates differ: {FIX_TOKENS}"
    )


class Doubt:
    """One kind of disagreement. It has a `cause` while it affects too many of the tokens."""

    __slots__ = ("_most", "_requests", "_tokens", "_until", "_wrong", "cause")

    def __init__(self, most: float) -> None:
        self.cause: str | None = None
        self._most, self._until = most, 0.0
        self._tokens = self._wrong = self._requests = 0.0

    def raise_for(self, cause: str, now: float) -> None:
        self.cause, self._until = self.cause or cause, now + PROBATION

    def add(self, tokens: int, wrong: int, cause: str, now: float) -> None:
        keep = 1 - 1 / MEMORY
        self._tokens, self._wrong = keep * self._tokens + tokens, keep * self._wrong + wrong
        self._requests = keep * self._requests + bool(wrong)
        if wrong and self._requests > LEAST_WRONG - 1 and self._wrong > self._most * self._tokens:
            self.raise_for(cause, now)
        elif self.cause and now > self._until:
            self.cause = None


class Trust:
    """One worker's record. Any doubt stops the gateway from following its cache events."""

    def __init__(self) -> None:
        self.counts, self.untokenized, self.hits = Doubt(1 / 8), Doubt(1 / 4), Doubt(1 / 2)
        self.far_off = Doubt(1 / 2)
        """Its counts are so unlike the gateway's that a request's text is the better guide."""

    @property
    def doubt(self) -> str | None:
        return self.counts.cause or self.untokenized.cause or self.hits.cause

    def answered(self, reservation: Reservation, counts: Counts, now: float) -> None:
        """Called with the worker's own counts for a request of one prompt."""
        prompt, target, theirs = reservation.job.prompt, reservation.target, counts.prompt
        error = abs(theirs - prompt.tokens) if prompt.exact else 0
        cause = miscounted(theirs, prompt.tokens) if error else ""
        compared = theirs if prompt.exact else 0
        self.counts.add(compared, theirs if error else 0, cause, now)
        self.far_off.add(compared, theirs if error > FAR_OFF * theirs else 0, cause, now)
        if not self.far_off.cause:
            self.untokenized.add(theirs, theirs - compared, UNTOKENIZED, now)
        predicted = missing = 0
        if target.shelf.exact and counts.cached is not None:
            predicted = reservation.predicted
            missing = max(predicted - counts.cached - (target.block_size or 0), 0)
        self.hits.add(predicted, missing, OVERPREDICTED, now)
