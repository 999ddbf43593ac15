"""Why the part of a prompt that its worker computes was not cached there.

Several causes can meet in one prompt. The one that counts is the one at the middle of that part.
"""

from router.scheduling.job import Job
from router.scheduling.plan import CacheMiss
from router.scheduling.policy import Context
from router.tokenizer.blocks import count_blocks
from router.tokenizer.prompt import Prompt

NEW = CacheMiss("new")
EVICTED = CacheMiss("evicted")


def explain_miss(context: Context, job: Job, cached: int) -> CacheMiss:
    """Called as a request starts on a worker that has `cached` tokens, before the tree has it."""
    hashes, size = job.prompt.hashes, context.block_size
    node, depth = context.tree.root.follow(hashes)
    if 2 * depth * size > cached + job.prompt.tokens:
        now, holders = context.clock(), node.holders
        well = (t for t in context.targets if t.backoff_until <= now and t not in job.avoid)
        return CacheMiss("holder_busy" if any(t.shelf in holders for t in well) else "holder_down")
    if was_evicted(context, job, cached, depth):
        return EVICTED
    if 0 < depth < count_blocks(hashes) and (depth < node.end or node.children):
        return CacheMiss("diverged", depth * size)
    return NEW


def was_evicted(context: Context, job: Job, cached: int, skip: int) -> bool:
    """Whether an earlier prompt had the part to compute, beyond the first `skip` blocks."""
    # A retry would find its own first attempt.
    return not job.avoid and was_seen(context, job.prompt, cached, skip)


def was_seen(context: Context, prompt: Prompt, cached: int, skip: int) -> bool:
    """Whether any prompt lately agreed with this one to the middle of its uncached part."""
    middle = (cached + prompt.tokens) // 2 // context.block_size
    return context.learned.reuse.was_seen(prompt.hashes, middle, skip)
