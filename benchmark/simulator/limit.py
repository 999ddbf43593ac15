"""The most requests a second that a fleet's GPU time allows, whatever the routing."""

import math
from itertools import count, islice
from random import Random
from typing import NamedTuple

from benchmark.simulator.conditions import Setup
from benchmark.simulator.prompts import unfold
from benchmark.workloads.model import Workload
from router.index.tree import PrefixTree
from worker.runners.emulated.timing import Profile

SAMPLE_TURNS = 6000
"""The first third only warms the cache."""


class MeanRequest(NamedTuple):
    """The mean of some requests, in tokens."""

    computed: float
    attention: float
    """Computed tokens, times the tokens before them."""
    output: float
    reads: float
    """Output tokens, times the context that each reads."""
    own_reads: float
    """The same, for the part of the context that no other session shares."""


def mean_request(workload: Workload, cache_tokens: float = math.inf) -> MeanRequest:
    return warm_mean(sample_requests(workload, cache_tokens))


def warm_mean(rows: list[MeanRequest]) -> MeanRequest:
    rows = rows[len(rows) // 3 :]
    return MeanRequest(*(sum(column) / len(rows) for column in zip(*rows, strict=True)))


def sample_requests(workload: Workload, cache_tokens: float = math.inf) -> list[MeanRequest]:
    """With one LRU cache that all workers share, and sessions that run one after another."""
    size, answers, rows = workload.block_size, count(1), list[MeanRequest]()
    tree = PrefixTree(round(min(cache_tokens, 2**50) / size))
    shelf = tree.shelf("all")
    for session in islice(workload.sessions(Random("limit")), SAMPLE_TURNS):
        context, shared = None, None
        for turn in session.turns:
            prompt, context = unfold(turn, context, -next(answers), size)
            tokens, output = prompt.tokens, max(turn.output_tokens, 1)
            hit = min(tree.match(prompt.hashes).get(shelf, 0) * size, tokens - 1)
            tree.confirm(shelf, context.hashes, len(rows))
            shared = hit if shared is None else min(shared, hit)
            new, length = tokens - hit, tokens + output / 2
            reads = (output - 1) * length, output * (length - shared)
            rows.append(MeanRequest(new, new * (tokens + hit) / 2, output, *reads))
        if len(rows) >= SAMPLE_TURNS:
            break
    return rows


def fleet_limit(request: MeanRequest, setup: Setup, tpot: float) -> float:
    """Requests a second, with a step every `tpot` seconds at the slowest."""
    return sum(_limit(request, setup.profile_of(n), tpot) for n in range(setup.workers))


def prefill_share(request: MeanRequest, profile: Profile) -> float:
    """Of the GPU time that a request takes."""
    return _prefill(request, profile) * _limit(request, profile, math.inf)


def _prefill(request: MeanRequest, profile: Profile) -> float:
    return request.computed * profile.prefill_token + request.attention * profile.attention


def _limit(request: MeanRequest, profile: Profile, tpot: float) -> float:
    work = (
        _prefill(request, profile)
        + request.reads * profile.context_token
        + (request.output - 1) * profile.decode_sequence
    )
    # Every step has a fixed cost. The fewest steps are those of the largest batch that fits.
    steps = max(
        request.own_reads / profile.cache_tokens,
        request.output / profile.max_running,
        request.computed / profile.step_tokens,
    )
    paced = 1 - profile.step / tpot if request.output > 2 else 1
    return min(1 / (work + steps * profile.step), max(paced, 0) / work)
