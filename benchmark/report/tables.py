"""The cells of a workload's tables, for the terminal and the page alike."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmark.report.model import Measure, Row, seconds, spell, varying_keys
from benchmark.results import TURNS_SHOWN, Summary

Column = tuple[str, Callable[[Row], str]]
STATISTICS = ("mean", "median", "p90", "p99")
LATENCIES = {
    "ttft": "TTFT",
    "cold_ttft": "TTFT, cold",
    "warm_ttft": "TTFT, warm",
    "tpot": "TPOT",
    "chunk_gap": "between chunks",
    "end_to_end": "end to end",
    "client_wait": "wait in the client",
}


class Table(NamedTuple):
    title: str
    head: list[str]
    body: list[list[str]]


def overview(rows: Sequence[Row]) -> Table:
    columns: list[Column] = [
        ("offered/s", _mean(lambda s: s.offered_rate, spell)),
        ("done/s", _mean(lambda s: s.request_rate, spell)),
        ("goodput/s", _goodput),
        ("in SLO", _mean(lambda s: s.attainment if s.requests else None, _percent)),
        ("hits", _mean(lambda s: s.hit_rate, _percent)),
        ("TTFT mean", _latency("ttft", "mean")),
        ("p99", _latency("ttft", "p99")),
        ("TPOT mean", _latency("tpot", "mean")),
        ("tokens/s", _mean(lambda s: s.output_rate, spell)),
    ]
    if any(run.summary.failures for row in rows for run in row.runs):
        columns.insert(4, ("failed", _mean(_failed_share, _percent)))
    return _table("", rows, columns)


def failures(rows: Sequence[Row]) -> Table | None:
    """A line for each cause. Counts are summed over the seeds."""
    labels, body = _labels(rows), []
    for row in rows:
        causes = sum((Counter(run.summary.failures) for run in row.runs), Counter[str]())
        total = sum(run.summary.requests for run in row.runs)
        for cause, count in causes.most_common():
            body.append([*(cell(row) for _, cell in labels), cause, f"{count:,} of {total:,}"])
    head = [*(name for name, _ in labels), "cause", "requests"]
    return Table("Failures", head, body) if body else None


def hits_by_turn(rows: Sequence[Row]) -> Table | None:
    """None where there is no second turn to compare with the first."""
    summaries = [run.summary for row in rows for run in row.runs]
    turns = {t for s in summaries for t, rate in s.hit_rate_by_turn.items() if rate is not None}

    def column(turn: int) -> Column:
        heading = f"{turn}+" if turn == TURNS_SHOWN else str(turn)
        return heading, _mean(lambda s: s.hit_rate_by_turn.get(turn), _percent)

    if len(turns) < 2:
        return None
    return _table("Hit rate by turn", rows, [column(turn) for turn in sorted(turns)])


def latencies(rows: Sequence[Row]) -> Table:
    """A line for each latency that a row has."""
    labels = _labels(rows)
    body = [
        [*(cell(row) for _, cell in labels), name, *(_latency(field, s)(row) for s in STATISTICS)]
        for row in rows
        for field, name in LATENCIES.items()
        if any(getattr(run.summary, field) for run in row.runs)
    ]
    return Table("Latency", [*(name for name, _ in labels), "time", *STATISTICS], body)


def _table(title: str, rows: Sequence[Row], figures: list[Column]) -> Table:
    columns = _labels(rows) + figures
    body = [[cell(row) for _, cell in columns] for row in rows]
    return Table(title, [name for name, _ in columns], body)


def _labels(rows: Sequence[Row]) -> list[Column]:
    def setting(key: str) -> Column:
        return key, lambda row: spell(row.arm.setup.get(key))

    return [
        ("policy", lambda row: row.name),
        *map(setting, varying_keys(rows)),
        ("load", lambda row: f"{spell(row.arm.load)} {row.arm.load_unit}"),
    ]


def _mean(measure: Measure, show: Callable[[float], str]) -> Callable[[Row], str]:
    return lambda row: "-" if (mean := row.mean(measure)) is None else show(mean)


def _latency(field: str, statistic: str) -> Callable[[Row], str]:
    return _mean(lambda s: getattr(getattr(s, field), statistic, None), seconds)


def _percent(share: float) -> str:
    return f"{share:.1%}"


def _goodput(row: Row) -> str:
    """With half the range over the seeds."""
    values = row.values(lambda s: s.goodput)
    spread = f" ±{(max(values) - min(values)) / 2:.2f}" if len(values) > 1 else ""
    return spell(row.mean(lambda s: s.goodput)) + spread


def _failed_share(summary: Summary) -> float | None:
    return sum(summary.failures.values()) / summary.requests if summary.requests else None
