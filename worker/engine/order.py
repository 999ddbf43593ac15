"""Which prompts a step computes: in order of arrival, or those with least to compute first.

The second, the `prefix` order, keeps a long cold prompt from blocking warm ones, and has requests
with a common prefix compute it once. Two bounds keep the long prompt from starving.
"""

from collections import deque
from itertools import islice
from math import ceil, inf

from router.tokenizer.blocks import hash_at
from worker.kv.sequence import Sequence
from worker.kv.tables import PageTables

LOOK_AHEAD = 64
MOST_OVERTAKEN = 32
"""No request starts after more than this many that came later."""
LONG_STEPS = 4
"""A prompt with more steps than this to go does not fill up one in which another ends."""
OLDEST_SHARE = 0.25
"""Of each step's prompt tokens, the prompt that started first gets at least this much."""


def next_by_prefix(
    waiting: deque[Sequence], prefilling: list[Sequence], tables: PageTables
) -> tuple[Sequence | None, float]:
    """The one with the fewest tokens to compute, and that number.

    One whose next page is being computed or loaded for another waits to share it.
    """
    best, fewest = None, inf
    for sequence in islice(waiting, LOOK_AHEAD):
        reusable = tables.reusable(sequence)
        cached = tables.peek(sequence.hashes, reusable)
        below = min(tables.tiers.peek(sequence.hashes), reusable) if tables.tiers.lower else 0
        new = sequence.length - max(cached, below) * tables.block_size
        overdue = sequence.overtaken >= MOST_OVERTAKEN
        if new < fewest or overdue:
            name = hash_at(sequence.hashes, cached)
            coming = (hash_at(other.hashes, cached) == name for other in prefilling)
            if not (cached < reusable and any(coming)):
                best, fewest = sequence, new
        if overdue:
            break
    return best, fewest


def share_tokens(prefilling: list[Sequence], budget: int, by_prefix: bool) -> dict[Sequence, int]:
    """How many of a step's `budget` each prompt gets. They are given in the order they started."""
    shares, yields_token, long_prompt = {}, False, LONG_STEPS * budget
    if by_prefix and len(prefilling) > 1 and budget > 0:
        oldest = prefilling[0]
        shares[oldest] = min(oldest.remaining, ceil(OLDEST_SHARE * budget))
        budget -= shares[oldest]
        prefilling = sorted(prefilling, key=lambda sequence: sequence.remaining)
    for sequence in prefilling:
        if budget <= 0:
            break
        had = shares.get(sequence, 0)
        if yields_token and by_prefix and sequence.remaining > long_prompt:
            break  # To fill the step would only delay a first token.
        yields_token |= sequence.remaining <= had + budget
        shares[sequence] = min(sequence.remaining, had + budget)
        budget -= shares[sequence] - had
    return shares
