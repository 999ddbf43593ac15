"""The four plots of a workload, each drawn on axes that it is given."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, PercentFormatter

from benchmark.report.model import Row, grouped, seconds, spell
from benchmark.report.style import INK, MUTED, Pens
from benchmark.report.sweep import Line, Sweep

Snapshot = Sequence[tuple[Line, Row]]


def goodput(axes: Axes, sweep: Sweep, pens: Pens) -> None:
    if len(sweep.positions) == 1:
        _goodput_bars(axes, sweep, pens)
        return
    for line in sweep.lines:
        points = sorted(
            (x, *_goodput(row)) for row in line.rows if (x := sweep.position(row)) is not None
        )
        if not points:
            axes.axhline(_goodput(line.rows[0])[0], **pens[line])
            continue
        xs, means, lows, highs = zip(*points, strict=True)
        axes.plot(xs, means, **pens[line])
        if not line.is_limit:
            axes.fill_between(xs, lows, highs, color=pens[line]["color"], alpha=0.14, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(lambda x, _: spell(x))
    top = max(_goodput(row)[2] for line in sweep.lines for row in line.rows)
    axes.set(xlabel=sweep.axis, ylabel="goodput (requests/s)", ylim=(0, 1.06 * top or 1))


def ttft_distribution(axes: Axes, snapshot: Snapshot, pens: Pens, slo: float) -> None:
    for line, row in snapshot:
        if quantiles := [q for run in row.runs if (q := run.summary.ttft_quantiles)]:
            times = np.mean(quantiles, axis=0)
            axes.plot(times, np.linspace(0, 1, len(times)), **pens.curve(line))
    axes.set_xscale("log")
    axes.axvline(slo, color=MUTED, linewidth=1, linestyle=":")
    axes.text(slo, 0.03, " SLO", color=MUTED, transform=axes.get_xaxis_transform())
    low, high = axes.get_xlim()
    axes.set_xlim(min(low, slo / 20), max(high, slo * 2))  # Wide enough for two labelled ticks.
    axes.xaxis.set_major_formatter(lambda x, _: seconds(x))
    axes.xaxis.set_major_locator(LogLocator(numticks=5))
    axes.xaxis.set_minor_locator(NullLocator())
    _shares(axes, "time to first token", "of answered requests")


def hit_rate_over_time(axes: Axes, snapshot: Snapshot, pens: Pens) -> None:
    for line, row in snapshot:
        # Seeds may last differently long, so their bins are matched by rank.
        told = [
            (rank, (time, rate))
            for run in row.runs
            for rank, (time, rate) in enumerate(run.summary.hit_rate_over_time)
            if rate is not None
        ]
        bins = grouped(told, lambda pair: pair[0]).values()
        points = sorted(np.mean([point for _, point in each], axis=0).tolist() for each in bins)
        axes.plot([t for t, _ in points], [r for _, r in points], **pens.curve(line))
    _shares(axes, "seconds", "of prompt tokens")


def load_by_worker(axes: Axes, snapshot: Snapshot, pens: Pens) -> None:
    """A dot for each worker, of the first seed: a mean over seeds would hide an uneven split."""
    arms = [
        (line, row) for line, row in snapshot if any(row.arm.summary.requests_by_worker.values())
    ]
    for place, (line, row) in enumerate(arms):
        counts = np.array(list(row.arm.summary.requests_by_worker.values()))
        shares, color = counts / counts.sum(), pens[line]["color"]
        axes.hlines(place, shares.min(), shares.max(), color=color, alpha=0.3, linewidth=2)
        axes.scatter(
            shares, [place] * len(shares), 38, color, alpha=0.75, edgecolors="white", clip_on=False
        )
    _names(axes, [line for line, _ in arms])
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.set(xlabel="each worker's share of requests", xlim=(0, axes.get_xlim()[1] * 1.05))


def _goodput_bars(axes: Axes, sweep: Sweep, pens: Pens) -> None:
    for place, line in enumerate(sweep.lines):
        mean, low, high = _goodput(line.rows[0])
        color, dashes = pens[line]["color"], "--" if line.is_limit else "-"
        axes.barh(place, mean, 0.38, color=color, ec=color, ls=dashes, fill=not line.is_limit)
        axes.hlines(place, low, high, color=INK, linewidth=1)
        axes.text(high, place, f"  {spell(mean)}", va="center")
    _names(axes, sweep.lines)
    axes.margins(x=0.16)
    axes.set(xlabel="goodput (requests/s)", xlim=(0, None))


def _goodput(row: Row) -> tuple[float, float, float]:
    values = row.values(lambda s: s.goodput)
    return fmean(values), min(values), max(values)


def _names(axes: Axes, lines: Sequence[Line]) -> None:
    axes.set_yticks([])
    for place, line in enumerate(lines):  # Above its row, where a long one takes no room from it.
        axes.text(
            0.01,
            place - 0.22,
            line.label,
            transform=axes.get_yaxis_transform(),
            va="bottom",
            clip_on=True,
        )
    axes.set_ylim(max(len(lines), 3) - 0.6, -0.8)


def _shares(axes: Axes, across: str, upward: str) -> None:
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel=across, ylabel=upward, ylim=(0, 1.02))
