"""A report, and its runs gathered into rows."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Self

import msgspec

from benchmark.results import Run, Slo, Summary

OURS = "prefix"
Measure = Callable[[Summary], float | None]


@dataclass(frozen=True)
class Row:
    """Runs that differ only in their seed."""

    runs: list[Run]

    @property
    def arm(self) -> Run:
        """For what the runs have in common."""
        return self.runs[0]

    @property
    def is_limit(self) -> bool:
        return self.arm.setup.get("cache") == "unbounded"

    @property
    def name(self) -> str:
        return f"{self.arm.policy}: {self.arm.chosen}" if self.arm.chosen else self.arm.policy

    def values(self, measure: Measure) -> list[float]:
        return [value for run in self.runs if (value := measure(run.summary)) is not None]

    def mean(self, measure: Measure) -> float | None:
        return fmean(values) if (values := self.values(measure)) else None


@dataclass(frozen=True)
class Report:
    kind: str
    """How the figures were come by: "simulated" or "measured"."""
    slo: Slo
    notes: list[str]
    runs: list[Run]
    command: str = ""
    conditions: dict[str, str] = field(default_factory=dict)
    """What all its runs had in common, by name: the workload, the profile, the URLs."""

    @property
    def goal(self) -> str:
        return (
            f"Goodput is requests a second with TTFT within {self.slo.ttft:g} s "
            f"and TPOT within {self.slo.tpot * 1000:g} ms."
        )

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode() + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return msgspec.json.decode(text, type=cls)


def grouped[Item, Key: Hashable](
    items: Iterable[Item], key: Callable[[Item], Key]
) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def rows_by_workload(runs: Sequence[Run]) -> dict[str, list[Row]]:
    arms = grouped(
        runs, lambda r: (r.workload, r.policy, r.load, r.load_unit, frozenset(r.setup.items()))
    )
    return grouped(map(Row, arms.values()), lambda row: row.arm.workload)


def varying_keys(rows: Sequence[Row]) -> list[str]:
    """The keys of `setup` on which these rows disagree."""
    keys = dict.fromkeys(key for row in rows for key in row.arm.setup)
    return [key for key in keys if len({row.arm.setup.get(key) for row in rows}) > 1]


def shared_setup(rows: Sequence[Row]) -> str:
    varying = varying_keys(rows)
    shared = [f"{k} {spell(v)}" for k, v in rows[0].arm.setup.items() if k not in varying]
    least, most = (pick(len(row.runs) for row in rows) for pick in (min, max))
    seeds = f"mean of {most} seeds" if least == most else f"mean of {least} to {most} seeds"
    return ", ".join(shared + [seeds] * (most > 1))


def spell(value: float | str | None) -> str:
    """A number to about three figures, and never with an exponent."""
    if value is None or isinstance(value, str):
        return value or "-"
    return f"{value:,.0f}" if value >= 100 else f"{float(f'{value:.3g}'):f}".rstrip("0").rstrip(".")


def seconds(value: float) -> str:
    return f"{spell(value)} s" if value >= 1 else f"{spell(round(value * 1000, 2))} ms"
