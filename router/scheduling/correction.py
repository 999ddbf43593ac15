"""Corrects the tree by the cached counts that workers report.

Engines evict in LRU order. So a block that is missing shows that everything
older is missing too: after a restart, a flush, or traffic that went round the gateway.
That says nothing of newer blocks, so several misses with no hit between them count as a flush.
"""

from math import nextafter

from router.index.tree import PrefixTree
from router.scheduling.job import Counts
from router.scheduling.plan import Reservation
from router.scheduling.target import Miss

LARGEST_USUAL_BLOCK = 128
MISSES_OF_A_FLUSH = 4


def correct_tree(
    tree: PrefixTree, reservation: Reservation, counts: Counts, block_size: int, now: float
) -> None:
    """Called as a request ends, where no cache events say what its worker evicts."""
    prompt, target, idle = reservation.job.prompt, reservation.target, reservation.lock.idle
    if counts.cached is None or not counts.prompt or not reservation.job.reads_cache:
        return
    slack = target.block_size or LARGEST_USUAL_BLOCK
    if counts.prompt != prompt.tokens:
        slack += prompt.tokens // 4  # The two counts are in different units, so scaling is rough.
    found = counts.cached * prompt.tokens // counts.prompt + slack
    # Blocks that were in use are left out: they may not have been computed yet.
    missing = [used for _, end, used in idle if end * block_size > found]
    misses = target.misses
    if missing:
        misses.append(Miss(missing[-1], reservation.started))
        if len(misses) >= MISSES_OF_A_FLUSH:
            tree.correct(target.shelf, nextafter(min(miss.asked for miss in misses), 0), now)
            misses.clear()
        elif len(misses) > 1:  # One can have a cause of its own, and is not believed.
            tree.correct(target.shelf, sorted(miss.used for miss in misses)[-2], now)
    elif misses and idle and counts.cached:
        *_, oldest_found = idle[0]
        if oldest_found <= max(miss.used for miss in misses):
            misses.clear()
        elif oldest_found < misses[0].asked:  # No flush, but what is older may still be gone.
            misses[:] = [max(misses)]
