"""Sums records up by group, and shares each worker's busy time and cost out between the groups."""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC
from operator import attrgetter, sub
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from router.accounting.record import Record
from router.accounting.tally import Tally
from router.accounting.token_times import Timing, token_seconds
from router.columns import COLUMNS

Key = tuple[str | None, ...]
_Worker = tuple[str | None, float | None]
"""A name and an hourly cost: at a new price, it counts as another worker."""


class Figures(NamedTuple):
    """One row of `stats`, as docs/usage.md describes. None is for what records cannot tell."""

    requests: int
    failed: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    hit_rate: float | None
    predicted_hit_rate: float | None
    ttft_p50: float | None
    ttft_p99: float | None
    prefill_saved: float | None
    busy_hours: float
    cost: float | None
    cost_per_million_tokens: float | None
    cost_per_million_cached: float | None
    cost_per_million_uncached: float | None
    cost_per_million_output: float | None


@dataclass(slots=True)
class _Group:
    tally: Tally = field(default_factory=Tally)
    ttfts: array[float] = field(default_factory=lambda: array("d"))
    busy: defaultdict[_Worker, float] = field(default_factory=lambda: defaultdict(float))
    """The seconds that its requests spent on each worker."""
    costs_and_tokens: NDArray[np.float64] = field(default_factory=lambda: np.zeros((2, 3)))
    """Of its cached, uncached and output tokens, in the requests that have a `Timing`."""

    def merge(self, other: _Group) -> None:
        self.tally.add(other.tally)
        self.ttfts += other.ttfts
        self.costs_and_tokens += other.costs_and_tokens
        for worker, seconds in other.busy.items():
            self.busy[worker] += seconds


@dataclass(slots=True)
class _Service:
    """When each of one worker's requests began and ended."""

    starts: array[float] = field(default_factory=lambda: array("d"))
    ends: array[float] = field(default_factory=lambda: array("d"))
    timings: array[float] = field(default_factory=lambda: array("d"))
    groups: list[_Group] = field(default_factory=list)
    """The fields of each `Timing` in a row, and the group that it belongs to."""

    def charge_tokens(self, hourly_cost: float) -> None:
        timings = np.array(self.timings).reshape(-1, len(Timing._fields))
        costs = token_seconds(timings) * hourly_cost / 3600
        for group, both in zip(self.groups, np.stack([costs, timings[:, 3:]], 1), strict=True):
            group.costs_and_tokens += both

    def hours_a_second(self) -> float:
        """Its busy hours, shared out over each second that a request spent on it."""
        starts, ends = sorted(self.starts), sorted(self.ends)
        # Where the nth end comes before start n + 1, all that had begun have ended.
        idle = sum(start - end for start, end in zip(starts[1:], ends, strict=False) if start > end)
        spent = sum(map(sub, ends, starts, strict=False))
        return (ends[-1] - starts[0] - idle) / 3600 / spent if spent else 0.0


class Statistics:
    """Records, summed by the columns and labels in `by`."""

    def __init__(self, records: Iterable[Record], by: Sequence[str]) -> None:
        self._groups: defaultdict[Key, _Group] = defaultdict(_Group)
        self._services: defaultdict[_Worker, _Service] = defaultdict(_Service)
        self.labels: set[str] = set()
        """The name of every label that a worker had."""
        readers = [_reader(name) for name in by]
        for record in records:
            group = self._groups[tuple([read(record) for read in readers])]
            group.tally.count(record)
            if record.ran and record.ttft is not None:
                group.ttfts.append(record.ttft)
            if record.worker:
                self._book(group, record)
        self._rates = {worker: each.hours_a_second() for worker, each in self._services.items()}
        for (_, price), service in self._services.items():
            if price is not None and service.groups:
                service.charge_tokens(price)

    def by_group(self) -> dict[Key, Figures]:
        keys = sorted(self._groups, key=lambda key: [(part is None, part) for part in key])
        return {key: self._figures(self._groups[key]) for key in keys}

    def total(self) -> Figures:
        whole = _Group()
        for group in self._groups.values():
            whole.merge(group)
        return self._figures(whole)

    def _book(self, group: _Group, record: Record) -> None:
        worker = record.worker, record.hourly_cost
        self.labels.update(record.labels)
        service, busy = self._services[worker], max(record.duration - record.held, 0)
        end = record.ended
        service.starts.append(end - busy)
        service.ends.append(end)
        group.busy[worker] += busy
        if record.hourly_cost is not None and (timing := Timing.of(record)):
            service.timings.extend(timing)
            service.groups.append(group)

    def _figures(self, group: _Group) -> Figures:
        hours, costs = 0.0, []
        for worker, busy in group.busy.items():
            share, (_, price) = busy * self._rates[worker], worker
            hours += share
            costs += [] if price is None else [share * price]
        # A sum over only some of the workers would make the group look cheap.
        cost = sum(costs) if costs and len(costs) == len(group.busy) else None
        ttfts, tally = sorted(group.ttfts), group.tally
        tokens = tally.prompt + tally.output
        cached, uncached, output = (
            spent * 1e6 / count if cost is not None and count else None
            for spent, count in group.costs_and_tokens.T.tolist()
        )
        return Figures(
            requests=tally.requests,
            failed=tally.failed,
            prompt_tokens=tally.prompt,
            cached_tokens=tally.cached,
            output_tokens=tally.output,
            hit_rate=tally.hit_rate,
            predicted_hit_rate=tally.predicted_hit_rate,
            ttft_p50=_percentile(ttfts, 0.5),
            ttft_p99=_percentile(ttfts, 0.99),
            prefill_saved=tally.saved or None,
            busy_hours=hours,
            cost=cost,
            cost_per_million_tokens=cost * 1e6 / tokens if cost is not None and tokens else None,
            cost_per_million_cached=cached,
            cost_per_million_uncached=uncached,
            cost_per_million_output=output,
        )


def _reader(name: str) -> Callable[[Record], str | None]:
    if name == "day":
        return lambda record: record.time.astimezone(UTC).date().isoformat()
    if name == "hour":
        return lambda record: record.time.astimezone(UTC).isoformat(timespec="hours")[:13] + ":00Z"
    return attrgetter(name) if name in COLUMNS else lambda record: record.labels.get(name)


def _percentile(ordered: list[float], share: float) -> float | None:
    return ordered[math.ceil(share * len(ordered)) - 1] if ordered else None
