"""Corrects the tree by the cached counts that workers report.

Engines evict in LRU order. So a block that is missing shows that everything
older is missing too: after a restart, a flush, or traffic that went round the gateway.
"""

from router.index.tree import PrefixTree
from router.scheduling.job import Counts
from router.scheduling.plan import Reservation

LARGEST_USUAL_BLOCK = 128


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
    if not missing:
        if idle and target.suspect_before is not None:
            *_, oldest_found = idle[0]
            if counts.cached and oldest_found <= target.suspect_before:
                target.suspect_before = None
    elif target.suspect_before is None:
        # One miss can have a cause of its own, and believing it could cost the whole view.
        target.suspect_before = missing[-1]
    else:
        tree.correct(target.shelf, min(target.suspect_before, missing[-1]), now)
        target.suspect_before = max(target.suspect_before, missing[-1])
