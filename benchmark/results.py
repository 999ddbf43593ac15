"""What happened to each request, and the figures that sum a run up."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(slots=True)
class Record:
    """Times are seconds from the start of the run."""

    turn: int
    due: float
    """When it should have been sent. Latencies count from here, so no waiting is hidden."""
    sent: float = 0.0
    first_token: float | None = None
    ended: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    output_tokens: int = 0
    worker: str = ""
    failure: str | None = "unfinished"
    """The cause, or None once it has succeeded."""
    gaps: Sequence[float] = ()
    """Between the chunks of its stream."""

    @property
    def ttft(self) -> float:
        assert self.first_token is not None
        return self.first_token - self.due

    @property
    def tpot(self) -> float:
        assert self.first_token is not None and self.ended is not None
        return (self.ended - self.first_token) / max(self.output_tokens - 1, 1)


@dataclass(frozen=True)
class Slo:
    ttft: float = 2.0
    tpot: float = 0.1

    def met_by(self, record: Record) -> bool:
        return not record.failure and record.ttft <= self.ttft and record.tpot <= self.tpot


@dataclass(frozen=True)
class Spread:
    mean: float
    median: float
    p90: float
    p99: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Spread | None:
        if not len(values):
            return None
        return cls(float(np.mean(values)), *np.percentile(values, [50, 90, 99]).tolist())


@dataclass(frozen=True)
class Summary:
    """Rates are a second. Latencies are of successes only, so read them beside `failures`."""

    requests: int
    failures: dict[str, int]
    offered_rate: float
    request_rate: float
    output_rate: float
    goodput: float
    attainment: float
    """The share of requests that met the SLO. One that failed or never finished did not."""
    hit_rate: float | None
    hit_rate_by_turn: dict[int, float | None]
    """The last possible turn, `TURNS_SHOWN`, stands for all later ones too."""
    ttft: Spread | None
    cold_ttft: Spread | None
    """Of the requests that found less than half their prompt cached."""
    warm_ttft: Spread | None
    tpot: Spread | None
    chunk_gap: Spread | None
    end_to_end: Spread | None
    client_wait: Spread | None
    ttft_quantiles: list[float]
    """At every percent, from 0 to 100."""
    hit_rate_over_time: list[tuple[float, float | None]]
    requests_by_worker: dict[str, int]


@dataclass(frozen=True)
class Run:
    """One arm of an experiment: a row in a table, and a point in a plot."""

    workload: str
    policy: str
    load: float
    load_unit: str
    seed: int
    summary: Summary
    setup: dict[str, int | float | str] = field(default_factory=dict)
    """What else varied or matters: workers, cache size, view."""
    chosen: str = ""
    """The real policy, where `policy` only says "best baseline"."""


TURNS_SHOWN = 10
TIME_BINS = 30


def summarize(
    records: Sequence[Record], slo: Slo, start: float, end: float, sent_until: float | None = None
) -> Summary:
    """Judge the requests that were due from `start` to `end`.

    Throughput counts what finished in that time instead, so that a backlog which is cleared
    afterwards does not pass for capacity. Where requests ran out at `sent_until`, the time spent
    on their backlog does not lower the rate offered.
    """
    seconds = max(end - start, 1e-9)
    sending = sent_until - start if sent_until and sent_until > start else seconds
    due = [r for r in records if start <= r.due <= end]
    served = [r for r in due if not r.failure]
    finished = [r for r in records if not r.failure and start <= (r.ended or 0) <= end]
    good = sum(map(slo.met_by, served))
    ttfts = [r.ttft for r in served]
    told = [r for r in served if r.cached_tokens is not None and r.prompt_tokens]
    by_turn, by_time = defaultdict(list), defaultdict(list)
    for r in served:
        by_turn[min(r.turn + 1, TURNS_SHOWN)].append(r)
        by_time[min(int((r.due - start) / seconds * TIME_BINS), TIME_BINS - 1)].append(r)
    return Summary(
        requests=len(due),
        failures=dict(Counter(r.failure for r in due if r.failure)),
        offered_rate=len(due) / sending,
        request_rate=len(finished) / seconds,
        output_rate=sum(r.output_tokens for r in finished) / seconds,
        goodput=good / sending,
        attainment=good / max(len(due), 1),
        hit_rate=_hit_rate(served),
        hit_rate_by_turn={turn: _hit_rate(by_turn[turn]) for turn in sorted(by_turn)},
        ttft=Spread.of(ttfts),
        cold_ttft=Spread.of([r.ttft for r in told if not _was_warm(r)]),
        warm_ttft=Spread.of([r.ttft for r in told if _was_warm(r)]),
        tpot=Spread.of([r.tpot for r in served if r.output_tokens > 1]),
        chunk_gap=Spread.of([gap for r in served for gap in r.gaps]),
        end_to_end=Spread.of([(r.ended or 0) - r.due for r in served]),
        client_wait=Spread.of([r.sent - r.due for r in served]),
        ttft_quantiles=np.percentile(ttfts, range(101)).tolist() if ttfts else [],
        hit_rate_over_time=[
            (start + (index + 0.5) * seconds / TIME_BINS, _hit_rate(by_time[index]))
            for index in sorted(by_time)
        ],
        requests_by_worker=dict(sorted(Counter(r.worker for r in served if r.worker).items())),
    )


def _was_warm(record: Record) -> bool:
    return 2 * (record.cached_tokens or 0) >= record.prompt_tokens


def _hit_rate(records: Sequence[Record]) -> float | None:
    told = [r for r in records if r.cached_tokens is not None]
    prompt_tokens = sum(r.prompt_tokens for r in told)
    return sum(r.cached_tokens or 0 for r in told) / prompt_tokens if prompt_tokens else None
