"""Corrects the tree by the cached counts that workers report.

Engines evict what was used longest ago. So a block that is missing shows that everything
older is missing too: after a restart, a flush, or traffic that went round the gateway.
"""

from router.index.tree import PrefixTree
from router.scheduling.job import Counts, Job, Placement

LARGEST_USUAL_BLOCK = 128


def correct_tree(
    tree: PrefixTree, job: Job, placement: Placement, counts: Counts, block_size: int, now: float
) -> None:
    prompt, target = job.prompt, placement.target
    if counts.cached is None or not counts.prompt or not job.reads_cache:
        return
    if target.shelf.spare:  # Its events say exactly what it evicts, if a moment later.
        return
    slack = target.block_size or LARGEST_USUAL_BLOCK
    if counts.prompt != prompt.tokens:
        slack += prompt.tokens // 4  # The two counts are in different units, so scaling is rough.
    found = counts.cached * prompt.tokens // counts.prompt + slack
    # Blocks that were in use are left out: they may not have been computed yet.
    missing = [used for _, end, used in placement.claim.idle if end * block_size > found]
    if not missing:
        if placement.claim.idle and target.suspect_before is not None:
            *_, oldest_found = placement.claim.idle[0]
            if counts.cached and oldest_found <= target.suspect_before:
                target.suspect_before = None
    elif target.suspect_before is None:
        # One miss can have a cause of its own, and believing it could cost the whole view.
        target.suspect_before = missing[-1]
    else:
        tree.correct(target.shelf, min(target.suspect_before, missing[-1]), now)
        target.suspect_before = max(target.suspect_before, missing[-1])
