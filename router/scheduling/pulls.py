"""What a pool notes as a request's pull from another worker begins and ends."""

from router.scheduling.job import Counts, Job
from router.scheduling.plan import Pull, Reservation
from router.scheduling.policy import Context, Start
from router.tokenizer.blocks import count_blocks, cut_blocks

FAILED_PULL_COST = 2.0
"""One that brings nothing counts as this many times slower than computing."""


def begin_pull(context: Context, job: Job, start: Start) -> Pull | None:
    """Call it before the prompt is locked in the tree."""
    if start.prefill:
        source, held = start.prefill.target, job.prompt.tokens
    elif start.source:
        source, held = start.source
    else:
        return None
    tokens, prefilled = held - start.hits[start.target], start.prefill is not None
    links, now = context.learned.links, context.clock()
    seconds = links.seconds(source, start.target, tokens, now)
    timed = links.began(source, start.target, seconds, now)
    moves = job.answers and not prefilled and context.tree.outgrows(job.prompt.hashes)
    return Pull(source, tokens, seconds, prefilled, moves, timed)


def end_pull(context: Context, reservation: Reservation, counts: Counts | None) -> None:
    """Learn the link's speed, and forget a prefix that has moved."""
    if not (pull := reservation.pull):
        return
    links, target, now = context.learned.links, reservation.target, context.clock()
    links.ended()
    if counts is None or counts.pull_time is None:
        return
    if counts.pulled == 0 and (counts.cached or 0) < reservation.predicted // 2:
        links.learn(pull.source, target, FAILED_PULL_COST * target.cost.token, now)
    elif pull.timed and counts.pulled and 2 * counts.pulled >= pull.tokens:
        links.learn(pull.source, target, counts.pull_time / counts.pulled, now)
    if pull.moves and counts.pulled and not pull.source.shelf.exact:
        hashes = reservation.job.prompt.hashes
        moved = cut_blocks(hashes, 0, context.tree.match(hashes).get(pull.source.shelf, 0))
        context.tree.remove(pull.source.shelf, moved, count_blocks(moved))
