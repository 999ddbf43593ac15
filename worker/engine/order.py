"""Which waiting request starts next, so that those with a common prefix run together."""

from collections import deque
from itertools import islice

from router.tokenizer.blocks import hash_at
from worker.kv.sequence import Sequence
from worker.kv.tables import PageTables

LOOK_AHEAD = 64
MOST_OVERTAKEN = 32
"""No request starts after more than this many that came later."""


def next_by_prefix(
    waiting: deque[Sequence], prefilling: list[Sequence], tables: PageTables
) -> Sequence | None:
    """The one that can skip most, among those whose next page nobody is computing already."""
    best, most_cached = None, -1
    for sequence in islice(waiting, LOOK_AHEAD):
        reusable = tables.reusable(sequence)
        cached = tables.peek(sequence.hashes, reusable)
        name = hash_at(sequence.hashes, cached)
        coming = cached < reusable and any(hash_at(s.hashes, cached) == name for s in prefilling)
        if cached > most_cached and not coming:
            best, most_cached = sequence, cached
        if sequence.overtaken >= MOST_OVERTAKEN:
            break
    return best
