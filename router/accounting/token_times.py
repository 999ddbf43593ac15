"""Shares one worker's busy time out between cached, uncached and output tokens.

While any request awaits its first token, the worker is taken to prefill, and otherwise to decode.
Each moment is shared evenly by the requests in that phase.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from router.accounting.record import Record

Column = NDArray[np.float64]
FIRST_TOKEN_STEPS = 1.5
"""A first token takes a step of its own, after half of the one that was running."""
QUICK_STEP = 10
"""The percentile of its requests' TPOT that stands for a step with no prefill in it."""
LEAST_VARIETY = 0.05
"""Below this, the prompts are too alike to tell what their cached part adds."""


class Timing(NamedTuple):
    """One request, with its moments in Unix time."""

    sent: float
    first_token: float
    ended: float
    cached: int
    uncached: int
    output: int

    @classmethod
    def of(cls, record: Record) -> Timing | None:
        """None unless its record tells where its prefill ended, and what was cached."""
        sent = record.held if record.sent is None else record.sent
        first = record.ttft or (record.prefill_time and sent + record.prefill_time)
        if not first or record.outcome != "ok" or record.cached_tokens is None or first < sent:
            return None
        start, cached = record.time.timestamp(), record.cached_tokens
        end, uncached = record.ended, max(record.prompt_tokens - cached, 0)
        sent, first = min(start + sent, end), min(start + first, end)
        return cls(sent, first, end, cached, uncached, record.output_tokens)


def token_seconds(timings: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each row of `Timing`: the seconds of its cached, uncached and output tokens."""
    sent, first, ended, cached, uncached, output = timings.T
    moments = np.unique(timings[:, :3])
    at_sent, at_first, at_end = (np.searchsorted(moments, each) for each in (sent, first, ended))

    def open_between(begins: NDArray[np.intp], ends: NDArray[np.intp]) -> NDArray[np.intp]:
        begun, over = (np.bincount(each, minlength=len(moments)) for each in (begins, ends))
        return np.cumsum(begun - over)[:-1]

    def share_so_far(lengths: Column, sharers: NDArray[np.intp]) -> Column:
        return np.concatenate([[0], np.cumsum(lengths / np.maximum(sharers, 1))])

    prefilling, lengths = open_between(at_sent, at_first), np.diff(moments)
    by_prefill = share_so_far(lengths, prefilling)
    by_decode = share_so_far(lengths * (prefilling == 0), open_between(at_first, at_end))
    prefill = by_prefill[at_first] - by_prefill[at_sent]
    tpots = (ended - first)[output > 1] / (output[output > 1] - 1)
    step = np.percentile(tpots, QUICK_STEP) if len(tpots) else 0
    own = np.maximum(prefill - FIRST_TOKEN_STEPS * step, 0)
    for_cached = np.minimum(_cached_price(cached, uncached, own) * cached, own)
    decode = by_decode[at_end] - by_decode[at_first]
    return np.column_stack([for_cached, own - for_cached, decode + prefill - own])


def _cached_price(cached: Column, uncached: Column, seconds: Column) -> float:
    """What a cached token adds to a prefill, by least squares."""
    if not (cached.any() and uncached.any()):
        return 0.0
    scales = np.linalg.norm([cached, uncached], axis=1)
    columns = np.column_stack([cached, uncached]) / scales
    prices, _, rank, _ = np.linalg.lstsq(columns, seconds, LEAST_VARIETY)
    return float(prices[0] / scales[0]) if rank == 2 and min(prices) > 0 else 0.0
